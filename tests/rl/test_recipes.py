"""The scripts that users copy, run small."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers
from tensordict import TensorDict
from torchrl.data import ReplayBuffer
from torchrl.data.llm import History
from torchrl.envs.llm import ChatEnv

from tests import agent, launch, makers
from tests.launch import weights
from verifier import Client, Scorer
from verifier.rl.torchrl import VerifierTransform

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def settings(lm, server, tmp_path):
    data = makers.write_jsonl(tmp_path / "p.jsonl", [{"prompt": f"q{i}", "answer": "1"} for i in range(12)])
    sizes = {"batch_size": 4, "group_size": 4, "max_new_tokens": 5, "lr": 1e-2}
    return {"policy": lm, "verifier": server, "data_path": data, "output_dir": tmp_path / "out", **sizes}


def run(script, monkeypatch, **settings):
    monkeypatch.setattr(sys, "argv", [script, *launch.flags(**settings)])
    runpy.run_path(str(SCRIPTS / script), run_name="__main__")


def test_grpo_logs_accuracy_resumes_and_exports_merged_weights(settings, lm, tmp_path, monkeypatch):
    base = makers.save_lm(tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    settings |= {
        "policy": base,
        "lora_rank": 2,
        "eval_size": 2,
        "eval_every": 1,
        "dense_weight": 0.5,
        "answer_weight": 1,
    }
    run("grpo.py", monkeypatch, **settings, num_steps=2)
    first = (tmp_path / "out/checkpoint-1/adapter_model.safetensors").stat().st_mtime_ns
    for _ in range(2):  # The second time it is finished.
        run("grpo.py", monkeypatch, **settings, num_steps=3)

    out = settings["output_dir"]
    assert sorted(path.name for path in out.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]  # best, newest
    assert (out / "checkpoint-1/adapter_model.safetensors").stat().st_mtime_ns == first
    log = json.loads((out / "checkpoint-3/trainer_state.json").read_text())["log_history"]
    assert [
        line["step"] for line in log if {"eval_rewards/verifier/mean", "eval_rewards/accuracy/mean"} < line.keys()
    ] == [1, 2, 3]
    assert weights(out / "best").keys() == weights(lm).keys()
    assert makers.relative_error(weights(out / "best"), weights(lm)) > 0
    assert "Assistant:" in transformers.AutoTokenizer.from_pretrained(out / "best").chat_template


def test_the_torchrl_transform_rewards_a_real_environments_steps(value_model):
    env = ChatEnv(batch_size=(2,), tokenizer=makers.tokenizer()).append_transform(VerifierTransform(value_model))
    state = env.reset(TensorDict(query=["p", "q"], batch_size=2))
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in ("pa", "qb")]
    state["history"].full = History.from_chats(chats)
    reward = env.step(state)["next", "reward"]
    assert reward.shape == env.reward_spec.shape == (2, 1, 1)
    assert reward.flatten().tolist() == pytest.approx(
        Scorer.from_pretrained(value_model).score(["p", "q"], ["a", "b"]), abs=1e-5
    )


def test_the_torchrl_transform_reads_tool_calls_once_and_sees_a_cut_off_reply(agent_model):
    text = '<tool_call>\n{"name": "roll", "arguments": {"sides": 6}}\n</tool_call>'
    replies = [
        {"content": "", "tool_calls": [agent.CALL]},
        {"content": text, "tool_calls": [agent.CALL["function"]]},  # as torchrl parses it
        {"content": "Five.", "is_complete": False},
    ]
    transform = VerifierTransform(agent_model, tools=agent.TOOLS, chat_template_kwargs=agent.NO_THINKING)
    env = ChatEnv(batch_size=(3,), tokenizer=agent.tokenizer()).append_transform(transform)
    state = env.reset(TensorDict(query=["q"] * 3, batch_size=3))
    state["history"].full = History.from_chats([[*agent.ASK, {"role": "assistant", **reply}] for reply in replies])
    expected = [
        agent.value(agent_model, x, tools=agent.TOOLS, **agent.NO_THINKING)
        for x in [text + "<|im_end|>"] * 2 + ["Five."]
    ]
    assert env.step(state)["next", "reward"].flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_expert_iteration_keeps_the_top_k_and_trains(settings, lm, monkeypatch, capsys):
    given, kept, extend = [], [], ReplayBuffer.extend

    def rewards(self, transcripts):
        given.append(np.random.default_rng(len(given)).permuted([[0.1, 0.35, 0.6, 0.85]] * 3, axis=1).ravel().tolist())
        return given[-1]

    monkeypatch.setattr(Client, "score_transcripts", rewards)
    monkeypatch.setattr(ReplayBuffer, "extend", lambda self, items: kept.extend(items) or extend(self, items))
    run("expert_iteration.py", monkeypatch, **settings, rounds=2, problems_per_round=3, top_k=2)
    assert [item["reward"].item() for item in kept] == pytest.approx([0.85, 0.6] * 6)
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines() if line.startswith("round")] == [
        "6",
        "12",
    ]
    assert makers.relative_error(weights(settings["output_dir"]), weights(lm)) > 0


@pytest.mark.stacks
def test_expert_iteration_collects_on_ray(settings, lm, value_model):
    """Ray probes cloud metadata addresses when it starts, so it runs in a network that has only loopback."""
    if subprocess.run(["unshare", "--net", "ip", "link", "set", "lo", "up"]).returncode:
        pytest.skip("needs the right to make a network namespace")
    words = launch.flags(**settings | {"verifier": value_model}, rounds=2, problems_per_round=3, top_k=1, ray=True)
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    subprocess.run(
        [*alone, sys.executable, SCRIPTS / "expert_iteration.py", *words], check=True, env=environment, timeout=240
    )
    assert makers.relative_error(weights(settings["output_dir"]), weights(lm)) > 0
