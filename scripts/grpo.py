"""GRPO with TRL and a verifier as the reward. Run the same command again to resume. Needs the trl extra."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from datasets import load_dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerState
from transformers.trainer_utils import get_last_checkpoint

from verifier.data.reasoning import opens_reasoning
from verifier.grading.grader_pool import shared_grader
from verifier.grading.graders import check_gold
from verifier.rl.trl import DenseGRPOTrainer, VerifierReward  # first, as it says how to install TRL

# isort: split
from trl import GRPOConfig, GRPOTrainer

FALLBACK_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


@dataclass(frozen=True)
class Config:
    policy: str
    verifier: str
    """A value model's path, or the URL of `verifier serve`."""
    data_path: str
    """JSONL problems, with a gold `answer` each."""
    output_dir: Path
    prompt_key: str = "prompt"
    audit_share: tuple[float, ...] = (0.125, 1.0)
    """Of the roll-outs, for the gold answer to correct: a fixed share, or the least and the most. 0 allows hacking."""
    verifier_weight: float = 1.0
    answer_weight: float = 0.0
    """True accuracy is logged even at 0. If it falls while the verifier's reward rises, the reward is being hacked."""
    format_weight: float = 0.0
    """For a reply with one boxed answer."""
    dense_weight: float = 0.0
    """The share of each token's advantage that comes from token values."""
    shuffle_rewards: bool = False
    """A control, which should learn nothing."""
    num_steps: int = 500
    batch_size: int = 64
    """Roll-outs a step on each device."""
    group_size: int = 8
    max_new_tokens: int = 1024
    lr: float = 1e-6
    lora_rank: int = 0
    vllm: bool = False
    """Generate with vLLM, on the training GPUs."""
    eval_size: int = 64
    eval_every: int = 50
    seed: int = 0


def accuracy_reward(tokenizer: Any) -> Any:
    grader = shared_grader("math")

    def accuracy(prompts: list[Any], completion_ids: list[list[int]], answer: list[Any], **_: Any) -> list[float]:
        rendered = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
        replies = tokenizer.batch_decode(completion_ids)  # TRL's own texts may have lost the reasoning's tags.
        labels = grader.grade(list(zip(replies, answer, strict=True)), list(map(opens_reasoning, rendered)))
        return [float(label == 1) for label in labels]  # One that ran out of time is wrong.

    return accuracy


def boxed(completions: list[Any], **_: Any) -> list[float]:
    return [float(reply[-1]["content"].count("\\boxed{") == 1) for reply in completions]


class ShuffledReward(VerifierReward):
    def __call__(self, *args: Any, **kwargs: Any) -> list[float]:
        values = super().__call__(*args, **kwargs)
        return random.sample(values, len(values))


def as_messages(prompt: Any) -> Any:
    """TRL applies the chat template to messages only."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def saved_state(folder: Path) -> TrainerState:
    last = get_last_checkpoint(folder)
    return TrainerState.load_from_json(f"{last}/trainer_state.json") if last else TrainerState()


def main(config: Config) -> None:
    tokenizer = AutoTokenizer.from_pretrained(config.policy)
    tokenizer.chat_template = tokenizer.chat_template or FALLBACK_TEMPLATE
    problems = load_dataset("json", data_files=config.data_path, split="train")
    if not {config.prompt_key, "answer"} <= set(problems.column_names):
        raise SystemExit(f"{config.data_path} has {problems.column_names}, and needs `answer` and the --prompt-key")
    for row, gold in enumerate(problems["answer"], 1):
        try:
            check_gold(gold)
        except ValueError as error:
            raise SystemExit(f"{config.data_path}, row {row}: {error}") from None
    problems = problems.map(lambda row: {"prompt": as_messages(row[config.prompt_key])})
    splits = problems.train_test_split(test_size=config.eval_size, seed=0)

    gpu = torch.cuda.is_available()
    settings = GRPOConfig(
        output_dir=str(config.output_dir),
        reward_weights=[config.verifier_weight, config.answer_weight, config.format_weight],
        scale_rewards="none",  # Scaling would blow up the noise among close values, and undo the audit.
        max_steps=config.num_steps,
        learning_rate=config.lr,
        per_device_train_batch_size=config.batch_size,
        per_device_eval_batch_size=config.batch_size,
        num_generations=config.group_size,
        max_completion_length=config.max_new_tokens,
        use_vllm=config.vllm,
        vllm_mode="colocate",
        eval_strategy="steps",
        eval_steps=config.eval_every,
        save_steps=config.eval_every,
        save_total_limit=2,  # the best and the newest
        load_best_model_at_end=True,
        metric_for_best_model="eval_rewards/accuracy/mean",
        greater_is_better=True,
        model_init_kwargs={"dtype": torch.float32},
        bf16=gpu,
        use_cpu=not gpu,
        gradient_checkpointing=gpu,
        seed=config.seed,
        report_to="none",
    )
    accuracy = accuracy_reward(tokenizer)
    audit: dict[str, Any] = {}
    if any(config.audit_share):
        audit = {"judge": accuracy, "audit_share": config.audit_share, "audit_seed": config.seed}
    reward = (ShuffledReward if config.shuffle_rewards else VerifierReward)(config.verifier, tokenizer, **audit)
    dense = {"verifier": config.verifier, "dense_weight": config.dense_weight} if config.dense_weight else {}
    lora = (
        LoraConfig(r=config.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM") if config.lora_rank else None
    )
    trainer = (DenseGRPOTrainer if dense else GRPOTrainer)(
        model=config.policy,
        reward_funcs=[reward, accuracy, boxed],
        args=settings,
        train_dataset=splits["train"],
        eval_dataset=splits["test"],
        processing_class=tokenizer,
        peft_config=lora,
        **dense,
    )
    if saved_state(config.output_dir).global_step < config.num_steps:  # TRL would take a step past the end.
        trainer.train(resume_from_checkpoint=get_last_checkpoint(config.output_dir))
    if trainer.is_world_process_zero():
        best = saved_state(config.output_dir).best_model_checkpoint or get_last_checkpoint(config.output_dir)
        model = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(best, dtype=torch.float32)
        (model.merge_and_unload() if lora else model).save_pretrained(config.output_dir / "best")
        tokenizer.save_pretrained(config.output_dir / "best")


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
