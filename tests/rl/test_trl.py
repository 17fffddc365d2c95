import pickle

import datasets
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from transformers.utils import get_json_schema
from trl import GRPOConfig, GRPOTrainer

from tests import agent, makers
from verifier import Scorer
from verifier.rl._dense_grpo import generalized_advantages
from verifier.rl.trl import DenseGRPOTrainer, VerifierReward

OTHER_TOKENS = ["<pad>", *makers.SPECIAL]


@pytest.mark.parametrize("other_tokenizer", [False, True])
@pytest.mark.parametrize("over_http", [False, True])
def test_the_policys_ids_say_which_replies_ended(value_model, server, over_http, other_tokenizer):
    tokenizer = makers.tokenizer(special=OTHER_TOKENS if other_tokenizer else makers.SPECIAL)
    reward = VerifierReward(server if over_http else value_model, tokenizer if other_tokenizer else None)
    replies, ids = [[{"role": "assistant", "content": "ab"}]] * 2, [tokenizer.encode(t) for t in ("ab<end>", "ab")]
    values = pickle.loads(pickle.dumps(reward))(
        prompts=["q"] * 2, completions=replies, completion_ids=ids, answer=[1, 2]
    )
    expected = Scorer.from_pretrained(value_model).score(["q"] * 2, ["ab"] * 2, finished=[True, False])
    assert values == pytest.approx(expected, abs=1e-5)


def test_ids_of_an_unknown_tokenizer_are_warned_about(value_model):
    with pytest.warns(UserWarning, match="tokenizer="):
        VerifierReward(value_model)(["q"], ["ab"], [makers.tokenizer(special=OTHER_TOKENS).encode("ab")])


def test_a_skipped_roll_out_raises_and_is_no_reward_of_zero(value_model):
    with pytest.raises(RuntimeError, match="no value"):
        VerifierReward(Scorer.from_pretrained(value_model, max_length=10, overlong="skip"))(["q"], ["a" * 20])


def test_gae_runs_from_the_step_in_value_to_the_whole_rest():
    values = [0.6, 0.2, 0.9]
    assert generalized_advantages(values, 0.5, 0) == pytest.approx([0.1, -0.4, 0.7])
    assert generalized_advantages(values, 0.5, 1) == pytest.approx([0.4, 0.3, 0.7])
    assert generalized_advantages(values, 0.5, 0.5) == pytest.approx([0.075, -0.05, 0.7])


def test_dense_credit_at_weight_zero_is_plain_grpo(trainer, server):
    def trained(kind, **options):
        (made := trainer(kind, **options)).train()
        return made.model.state_dict()

    plain = trained(GRPOTrainer)
    assert makers.relative_error(trained(DenseGRPOTrainer, verifier=server, dense_weight=0), plain) < 1e-7
    assert makers.relative_error(trained(DenseGRPOTrainer, verifier=server, dense_weight=0.5), plain) > 1e-4


def test_token_advantages_line_up_with_padded_tokens(trainer, value_model):
    dense = trainer(DenseGRPOTrainer, verifier=value_model, gae_lambda=0)
    dense.scale_rewards = "none"
    batch = {"prompt_ids": [[5, 7]] * 3, "prompt_mask": [[0, 1]] * 3, "completion_ids": [[8, 9], [6, 5], [8, 8]]}
    batch = {name: torch.tensor(rows) for name, rows in (batch | {"completion_mask": [[1, 1], [1, 0], [0, 0]]}).items()}
    plain = makers.PaperModel.from_pretrained(value_model)
    (a, b), (c,) = makers.plain_values(plain, [7], [8, 9]), makers.plain_values(plain, [7], [6])
    np.testing.assert_allclose(
        dense._token_advantages(batch), [[(a - c) / 2, b - a], [(c - a) / 2, 0], [0, 0]], atol=1e-5
    )


@pytest.mark.parametrize("other", [{"special": OTHER_TOKENS}, {"split": True}])
def test_dense_credit_refuses_another_tokenizer(trainer, server, other):
    with pytest.raises(ValueError, match="not the value model's"):
        trainer(DenseGRPOTrainer, makers.tokenizer(**other), verifier=server)


def roll(sides: int) -> int:
    """Roll a die.

    Args:
        sides: How many it has.
    """
    return sides


def test_a_trainers_tools_and_template_options_reach_the_verifier(lm, agent_model, tmp_path):
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "chat_template_kwargs": agent.NO_THINKING}
    settings = GRPOConfig(tmp_path, per_device_train_batch_size=2, num_generations=2, max_completion_length=5, **quiet)
    problems, given = datasets.Dataset.from_list([{"prompt": agent.ASK}] * 2), []

    class Recorded(VerifierReward):
        def __call__(self, **arguments):
            given.extend(super().__call__(**arguments))
            return given

    grpo = GRPOTrainer(
        str(lm), Recorded(agent_model), settings, problems, processing_class=agent.tokenizer(), tools=[roll]
    )
    batch = grpo._generate_and_score_completions(list(problems))
    replies = [ids[mask.bool()] for ids, mask in zip(batch["completion_ids"], batch["completion_mask"], strict=True)]
    assert given == pytest.approx(Scorer.from_pretrained(agent_model).score(batch["prompt_ids"], replies), abs=1e-5)


def test_a_pickled_reward_keeps_its_tools_and_template_options(agent_model):
    reward = VerifierReward(agent_model, agent.tokenizer(), tools=[roll], chat_template_kwargs=agent.NO_THINKING)
    values = pickle.loads(pickle.dumps(reward))([agent.ASK], [agent.REPLY], [agent.tokenizer().encode("<a>Five.")])
    expected = agent.value(agent_model, "<a>Five.", tools=[get_json_schema(roll)], **agent.NO_THINKING)
    assert values == pytest.approx([expected], abs=1e-5)


def test_the_verifiers_system_prompt_stands_before_the_policys_ids(instructed_model):
    values = VerifierReward(instructed_model, agent.tokenizer())(
        [agent.ASK], [agent.REPLY], [agent.tokenizer().encode("<a>Five.")]
    )
    expected = agent.value(instructed_model, "<a>Five.", [{"role": "system", "content": "Be brief."}, *agent.ASK])
    assert values == pytest.approx([expected], abs=1e-5)


def test_a_policy_with_tokens_that_the_verifier_lacks_is_read_as_text(agent_model):
    (wider := agent.tokenizer()).add_tokens(["Five"])
    values = VerifierReward(agent_model, wider)([agent.ASK], [agent.REPLY], [wider.encode("Five.<|im_end|>")])
    assert values == pytest.approx([agent.chat_value(agent_model)], abs=1e-5)


def test_a_reply_cut_at_a_lone_sentencepiece_space_has_not_ended(agent_model):
    backend = Tokenizer(models.WordLevel({"</s>": 0, "▁": 1, "▁Five.": 2}, unk_token="</s>"))
    backend.decoder = decoders.Metaspace()
    policy = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    values = VerifierReward(agent_model, policy)([agent.ASK] * 2, [agent.REPLY] * 2, [[2, 0], [2, 1]])
    assert values == pytest.approx(
        [agent.chat_value(agent_model), agent.chat_value(agent_model, finished=False)], abs=1e-5
    )
