"""Adapters against the stacks' own classes, which `make test-stacks` installs."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from openai.types.chat.chat_completion import Choice

from tests import makers
from verifier import Scorer
from verifier.rl.arbor import VerifierBatches
from verifier.rl.art import VerifierHook

PROMPT = [{"role": "user", "content": "q"}]


@pytest.fixture
def expected(value_model):
    """The value of the reply "ab" when it has ended, and when it was cut off."""
    return Scorer.from_pretrained(value_model).score(["q"] * 2, ["ab"] * 2, finished=[True, False])


@pytest.mark.stacks
def test_openrlhfs_executor_gets_its_reward(server, expected, bare_import):
    executor = bare_import("openrlhf.utils.agent").SingleTurnAgentExecutor(f"{server}/get_reward")
    tokenizer, sampling = makers.tokenizer(), SimpleNamespace(max_tokens=8, logprobs=None)

    class Engine:
        async def generate(self, *_, **__):
            return SimpleNamespace(
                outputs=[SimpleNamespace(token_ids=tokenizer.encode("ab<end>"), finish_reason="stop")]
            )

    output = asyncio.run(executor.execute("<s><user>q<end>\n<assistant>", "4", sampling, 100, tokenizer, Engine()))
    assert output["reward"] == pytest.approx(expected[:1], abs=1e-5)


@pytest.mark.stacks
def test_verl_loads_the_manager_and_scores_its_data(server, expected, bare_import):
    from omegaconf import OmegaConf
    from verl import DataProto
    from verl.utils.import_utils import load_extern_object

    bare_import("verl.experimental.reward_loop.reward_manager.base")
    kind = load_extern_object("pkg://verifier.rl.verl", "VerifierRewardManager")
    tokenizer = makers.tokenizer(special=["<pad>", *makers.SPECIAL])
    responses = torch.tensor([tokenizer.encode("ab<end><end>")] * 2)
    masks, prompts = torch.tensor([[0, 1, 1, 1, 1, 0], [0, 1, 1, 1, 0, 0]]), np.empty(2, object)
    prompts[:] = [PROMPT, PROMPT]
    data = DataProto.from_dict({"responses": responses, "attention_mask": masks}, {"raw_prompt": prompts})

    async def run():
        config = OmegaConf.create({"reward": {"reward_kwargs": {"verifier": server}}})
        manager = kind(config=config, tokenizer=tokenizer, compute_score=None, reward_router_address=None)
        return [(await manager.run_single(data[i : i + 1]))["reward_score"] for i in range(2)]

    assert asyncio.run(run()) == pytest.approx(expected, abs=1e-5)


@pytest.mark.stacks
def test_arbors_schema_takes_the_batch(server, expected, bare_import):
    batch = VerifierBatches(server)(PROMPT, ["ab", {"role": "assistant", "content": "ab"}], finished=[True, False])
    request = bare_import("arbor.server.api.schemas").GRPOStepRequest(job_id="j", model="m", batch_id=0, batch=batch)
    assert [item["reward"] for item in request.batch] == pytest.approx(expected, abs=1e-5)
    assert request.batch[0] | {"reward": 0} == {
        "messages": PROMPT,
        "completion": {"role": "assistant", "content": "ab"},
        "reward": 0,
    }


def test_the_art_hook_sets_each_reward(server, expected):
    """ART needs Python 3.12, so its trajectory is a stand-in here, around OpenAI's real Choice."""
    reply = {"role": "assistant", "content": "ab"}
    trajectories = [
        SimpleNamespace(
            messages=lambda: [*PROMPT, reply],
            messages_and_choices=[*PROMPT, Choice(finish_reason=reason, index=0, message=reply)],
        )
        for reason in ("stop", "length")
    ]
    group = asyncio.run(VerifierHook(server)(SimpleNamespace(trajectories=trajectories)))
    assert [trajectory.reward for trajectory in group.trajectories] == pytest.approx(expected, abs=1e-5)
