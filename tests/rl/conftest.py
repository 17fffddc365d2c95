import pytest

from tests import agent, makers
from verifier import Trainer
from verifier.rl.trl import VerifierReward


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    return agent.save_model(tmp_path_factory.mktemp("agent_model"))


@pytest.fixture(scope="session")
def instructed_model(tmp_path_factory):
    """The same weights, from a run that had a system prompt."""
    folder = agent.save_model(tmp_path_factory.mktemp("instructed_model"))
    (folder / "prompt_format.json").write_text('{"system_prompt": "Be brief."}')
    return folder


@pytest.fixture(scope="session")
def overrating_model(lm, tmp_path_factory):
    """A verifier that has been fooled: the wrong answer "8" gets about 0.95, and the right "7" about 0.6."""
    trainer, folder = (
        Trainer.from_pretrained(lm, num_labels=1, max_lr=3e-3),
        tmp_path_factory.mktemp("overrating") / "model",
    )
    for _ in range(60):
        trainer.step(["q", "q"], ["8", "7"], [0.95, 0.6])
    assert trainer.scorer().score(["q", "q"], ["8", "7"]) == pytest.approx([0.95, 0.6], abs=0.1)
    trainer.save(folder)
    return folder


@pytest.fixture
def trainer(lm, server, tmp_path):
    """Makes a TRL trainer that takes two steps of two groups of four."""

    def make(kind, tokenizer=None, reward=None, settings=None, **options):
        import datasets
        from trl import GRPOConfig

        sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_generations": 4}
        quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        often_ends = {"sequence_bias": [[[makers.END], 4.0]]}  # so that replies differ in length
        config = GRPOConfig(
            tmp_path,
            learning_rate=0.1,
            optim="sgd",
            max_completion_length=12,
            generation_kwargs=often_ends,
            **sizes | quiet | {"max_steps": 2} | (settings or {}),
        )
        problems = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "q" * i}]} for i in range(1, 9)])
        reward = reward or VerifierReward(server)
        return kind(str(lm), reward, config, problems, processing_class=tokenizer or makers.tokenizer(), **options)

    return make
