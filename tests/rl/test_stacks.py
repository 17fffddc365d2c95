"""Adapters against the stacks' own classes, which `make test-stacks` installs."""

import asyncio
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests import agent, launch, makers
from verifier import Client, Scorer, Trainer
from verifier.rl.arbor import VerifierBatches

ROOT = Path(__file__).parents[2]
ART_PYTHON = ROOT / ".venv/art/bin/python"
needs_art = pytest.mark.skipif(
    not (ROOT / ".venv/art/installed").exists(), reason="needs Python 3.12, in the environment of make test-stacks"
)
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


def test_arbors_batches_are_scored_with_tools_and_template_options(agent_model):
    (item,) = VerifierBatches(agent_model, tools=agent.TOOLS, chat_template_kwargs=agent.NO_THINKING)(
        agent.ASK, ["Five."]
    )
    assert item["reward"] == pytest.approx(agent.value(agent_model, tools=agent.TOOLS, **agent.NO_THINKING), abs=1e-5)


@pytest.mark.stacks
@pytest.mark.parametrize("layout", ["trainer", "agent loop"])
@pytest.mark.parametrize("instructed", [False, True])
def test_verls_ids_are_scored_as_they_are(agent_model, instructed_model, bare_import, instructed, layout):
    from omegaconf import OmegaConf
    from verl import DataProto

    bare_import("verl.experimental.reward_loop.reward_manager.base")
    from verifier.rl.verl import VerifierRewardManager

    model, reply = instructed_model if instructed else agent_model, "<a>6<|im_end|><|im_start|>user\n5<|im_end|>Five"
    if layout == "trainer":  # What follows the last reply changes nothing.
        reply = reply.replace("Five", "\n<|im_start|>assistant\nFive<|im_end|>")
    after = "\n<|im_start|>user\nOK<|im_end|>\n<|im_start|>assistant\n" * (layout == "trainer")
    prompt, response = agent.prompt_ids(tools=agent.TOOLS), agent.tokenizer().encode(reply + after)
    ones, columns = [1] * (len(prompt) + len(response)), {"raw_prompt": np.array([agent.ASK], object)}
    if layout == "trainer":
        rows = {"prompts": [9, 9, *prompt], "responses": [*response, 9], "attention_mask": [0, 0, *ones, 0]}
    else:
        rows = {"prompts": [*prompt, 9, 9], "responses": [*response, 9], "attention_mask": [*ones, 0, 0, 0]}
        columns |= {"prompt_len": np.array([len(prompt)]), "response_len": np.array([len(response)])}
    data = DataProto.from_dict({name: torch.tensor([row]) for name, row in rows.items()}, columns)

    async def run():
        config = OmegaConf.create({"reward": {"reward_kwargs": {"verifier": str(model)}}})
        return await VerifierRewardManager(config, agent.tokenizer()).run_single(data)

    seen = (
        {"messages": [{"role": "system", "content": "Be brief."}, *agent.ASK]} if instructed else {"tools": agent.TOOLS}
    )
    assert asyncio.run(run())["reward_score"] == pytest.approx(agent.value(model, reply, **seen), abs=1e-5)


@pytest.fixture(scope="module")
def art_rewards(agent_model):
    job, url = launch.serve(model_path=agent_model)

    def run(cases):
        command, environment = (
            [ART_PYTHON, ROOT / "tests/rl/art_groups.py", url],
            os.environ | {"PYTHONPATH": str(ROOT)},
        )
        done = subprocess.run(
            command, input=json.dumps(cases), env=environment, stdout=subprocess.PIPE, text=True, check=True
        )
        return json.loads(done.stdout)

    yield run
    job.kill()


@pytest.mark.stacks
@needs_art
def test_arts_trajectories_say_whether_they_were_cut_off(art_rewards, agent_model):
    forms, chat = ("as_choices", "as_exchange", "as_anthropic"), agent.ASK + agent.REPLY
    cases = [(form, {"messages": chat, "reason": reason}) for form in forms for reason in ("stop", "length")]
    assert art_rewards(cases) == pytest.approx(
        [agent.chat_value(agent_model), agent.chat_value(agent_model, finished=False)] * 3, abs=1e-5
    )


@pytest.mark.stacks
@needs_art
def test_arts_trajectories_keep_reasoning_tools_and_template_options(art_rewards, agent_model):
    call = {"id": "1", "type": "function", "function": {"name": "roll", "arguments": '{"sides": 6}'}}
    chat = [
        *agent.ASK,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "5"},
        {"role": "assistant", "content": "Five.", "reasoning": "It fell on 5."},
    ]
    cases = [(form, {"messages": chat, "tools": agent.TOOLS}) for form in ("as_choices", "as_exchange")]
    cases.append(("as_exchange", {"messages": agent.ASK + agent.REPLY, "chat_template_kwargs": agent.NO_THINKING}))
    expected = [agent.chat_value(agent_model, chat[1:], tools=agent.TOOLS)] * 2 + [
        agent.value(agent_model, **agent.NO_THINKING)
    ]
    assert art_rewards(cases) == pytest.approx(expected, abs=1e-5)


def verl_results(verifier, replies, compute_score=None, split="train", **settings):
    """What the manager makes of each reply, whose gold answer is "ab"."""
    from omegaconf import OmegaConf
    from verl import DataProto

    from verifier.rl.verl import VerifierRewardManager

    tokenizer = makers.tokenizer(special=["<pad>", *makers.SPECIAL])
    fields = {"raw_prompt": PROMPT, "reward_model": {"ground_truth": "ab"}, "extra_info": {"split": split}}
    fields = {name: np.array([cell]) for name, cell in (fields | {"global_steps": 3}).items()}

    async def run():
        config = OmegaConf.create({"reward": {"reward_kwargs": {"verifier": verifier, **settings}}})
        manager, results = VerifierRewardManager(config, tokenizer, compute_score), []
        for reply in replies:
            ids = torch.tensor([tokenizer.encode(f"{reply}<end>")])
            data = DataProto.from_dict({"responses": ids, "attention_mask": torch.ones_like(ids)}, fields)
            results.append(await manager.run_single(data))
        return results

    return asyncio.run(run())


@pytest.mark.stacks
@pytest.mark.parametrize("judge", ["exact", "compute_score"])
def test_verl_audits_by_its_ground_truth_and_judges_all_of_validation(server, bare_import, judge, tmp_path):
    bare_import("verl.experimental.reward_loop.reward_manager.base")

    def compute_score(solution_str, ground_truth, **_):
        return {"score": 1 if solution_str == ground_truth else -1, "acc": solution_str == ground_truth}  # as DAPO's

    audit = {"judge": judge, "audit_path": str(tmp_path / "audited.jsonl")}
    right, wrong = verl_results(server, ["ab", "cd"], compute_score, audit_share=1, **audit)
    assert (right["reward_score"], wrong["reward_score"]) == pytest.approx((1, 0))
    assert right["reward_extra_info"].keys() == wrong["reward_extra_info"].keys()
    assert wrong["reward_extra_info"]["audit_true_accuracy"] == 0.5

    validation = verl_results(server, ["ab", "cd"] * 4, compute_score, split="test", **audit)
    assert [result["reward_extra_info"]["acc"] for result in validation] == [1, 0] * 4
    rows = makers.read_jsonl(tmp_path / "audited.jsonl")
    assert [(row["step"], row["label"], row["ground_truth"]) for row in rows] == [(3, 1, "ab"), (3, 0, "ab")]


@pytest.mark.stacks
def test_verls_turns_are_judged_by_the_last_reply_and_written_as_turns(server, bare_import, tmp_path):
    bare_import("verl.experimental.reward_loop.reward_manager.base")
    audit = {"judge": "exact", "audit_share": 1, "audit_path": str(tmp_path / "audited.jsonl")}
    (result,) = verl_results(server, ["x<end>\n<tool>y<end>\n<assistant>ab"], **audit)
    (row,) = makers.read_jsonl(tmp_path / "audited.jsonl")
    assert [tuple(x.values()) for x in row["completion"]] == [("assistant", "x"), ("tool", "y"), ("assistant", "ab")]
    assert Client(server).score([row["prompt"]], [row["completion"]]) == pytest.approx([row["value"]], abs=1e-5)
    assert result["reward_score"] == pytest.approx(1)


@pytest.mark.stacks
def test_a_reply_that_breaks_verls_compute_score_is_wrong(server, bare_import):
    bare_import("verl.experimental.reward_loop.reward_manager.base")
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        (result,) = verl_results(server, ["ab"], lambda **_: 1 / 0, judge="compute_score", audit_share=1)
    assert result["reward_score"] == pytest.approx(-1)


@pytest.mark.stacks
def test_verls_loader_takes_a_linear_head_as_its_critic(lm, tmp_path, monkeypatch):
    """It asks for flash attention, which a CPU has not, so that one argument is changed on the way."""
    from transformers import AutoConfig, AutoModelForTokenClassification
    from verl.utils.model import load_valuehead_model

    trainer = Trainer.from_pretrained(lm, head="linear", max_lr=1e-2)
    for _ in range(5):
        trainer.step([[6]], [[7, 8]], [0.5])
    trainer.save(tmp_path / "critic")
    load = AutoModelForTokenClassification.from_pretrained
    monkeypatch.setattr(
        AutoModelForTokenClassification, "from_pretrained", lambda **x: load(**x | {"attn_implementation": "sdpa"})
    )
    critic = load_valuehead_model(
        tmp_path / "critic", torch.float32, AutoConfig.from_pretrained(tmp_path / "critic"), False
    )
    values = critic(torch.tensor([[6, 7, 8]])).logits[0, 1:, 0].tolist()
    assert min(values) > 0 and values == pytest.approx(trainer.scorer().token_values([[6]], [[7, 8]])[0], abs=1e-5)
