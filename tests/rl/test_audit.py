"""Audits, through the adapters and the real server."""

import asyncio
import multiprocessing
import pickle
import random
import re
import subprocess
import sys
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from tensordict import TensorDict
from torchrl.data.llm import History
from torchrl.envs.llm import ChatEnv
from trl import GRPOTrainer

from tests import launch, makers
from tests.rl.test_trl import trainer  # noqa: F401
from verifier import Scorer
from verifier.rl import _audit as audit
from verifier.rl.arbor import VerifierBatches
from verifier.rl.art import VerifierHook
from verifier.rl.torchrl import VerifierTransform
from verifier.rl.trl import DenseGRPOTrainer, VerifierReward

PROMPT = "<s><user>q<end>\n<assistant>"


@pytest.fixture(scope="module")
def scorer(value_model):
    """Its values are near a third, so it is wrong about replies that are nearly always right or wrong."""
    return Scorer.from_pretrained(value_model)


def judge(completions, answer, **_):
    return [float(reply == gold) for reply, gold in zip(completions, answer, strict=True)]


async def async_judge(**columns):
    await asyncio.sleep(0)
    return judge(**columns)


def roll_outs(count, accuracy):
    right = np.arange(count) < accuracy * count
    return {"prompts": ["q"] * count, "completions": np.where(right, "7", "8").tolist(), "answer": ["7"] * count}


@pytest.mark.parametrize("given", [judge, async_judge, "exact", "math"])
def test_the_mean_reward_converges_to_the_true_one_through_trls_adapter(scorer, given):
    reward, batch, logged = VerifierReward(scorer, judge=given), roll_outs(1000, 0.9), {}
    values = np.array(scorer.score(batch["prompts"], batch["completions"]))
    rewards = np.array([reward(**batch, log_metric=logged.__setitem__) for _ in range(8)])
    assert abs(values.mean() - 0.9) > 0.4
    assert rewards.mean() == pytest.approx(0.9, abs=0.06)  # three standard errors
    audited, labels = ~np.isclose(rewards, values), np.array(judge(**batch))
    assert audited.mean() == pytest.approx(1 / 8, abs=0.012)
    assert rewards[audited] == pytest.approx(np.tile(values + 8 * (labels - values), (8, 1))[audited], abs=1e-5)
    assert len({row.tobytes() for row in audited}) == 8  # Each visit draws anew.

    v, y = (np.tile(x, (8, 1))[audited][-512:] for x in (values, labels))
    expected = {
        "judged": audited.sum(),
        "true_accuracy": y.mean(),
        "overestimate": (v - y).mean(),
        "auroc": roc_auc_score(y, v),
    }
    assert {name: logged[f"audit/{name}"] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_the_draw_is_seeded_and_follows_the_rank_and_not_the_text(value_model, monkeypatch):
    def drawn(accuracy):
        seen = []
        reward = VerifierReward(value_model, judge=lambda row, **_: seen.extend(row) or [0] * len(row))
        reward(**roll_outs(200, accuracy), row=list(range(200)))
        return seen

    first = drawn(0)
    assert drawn(1) == first
    monkeypatch.setenv("RANK", "1")
    assert drawn(0) != first


def test_a_judge_that_fails_raises_or_is_counted_and_gives_no_zero(scorer):
    batch, logged = roll_outs(4, 0.5), {}
    with pytest.raises(ZeroDivisionError):
        VerifierReward(scorer, judge=lambda **_: 1 / 0, audit_share=1)(**batch)
    with pytest.raises(RuntimeError, match="for each of its 4"):
        VerifierReward(scorer, judge=lambda **_: [1], audit_share=1)(**batch)
    with pytest.raises(ValueError, match="needs gold answers"):
        VerifierReward(scorer, judge="exact", audit_share=1)(["q"], ["7"])
    reward = VerifierReward(scorer, judge=lambda **_: [None, np.nan, 1, 0], audit_share=1)
    with pytest.warns(UserWarning, match="no verdict on 2"):
        rewards = reward(**batch, log_metric=logged.__setitem__)
    assert rewards == pytest.approx([*scorer.score(["q"] * 2, ["7"] * 2), 1, 0], abs=1e-6)
    assert logged["audit/failures"] == 2


@pytest.mark.parametrize(("accuracy", "warnings"), [(0.05, 1), (0.35, 0)])
def test_an_overestimate_that_is_clear_is_warned_of_once(scorer, recwarn, accuracy, warnings):
    reward = VerifierReward(scorer, judge=judge, audit_share=1)
    for _ in range(4):
        reward(**roll_outs(100, accuracy))
    assert sum("overestimates" in str(warning.message) for warning in recwarn) == warnings


def test_the_judged_roll_outs_train_the_next_verifier(value_model, lm, tmp_path):
    reward = VerifierReward(value_model, judge=judge, audit_share=0.5, audit_path=tmp_path / "new/audited.jsonl")
    pickle.loads(pickle.dumps(reward))(**roll_outs(40, 0.5))
    rows = makers.read_jsonl(tmp_path / "new/audited.jsonl")
    assert 10 < len(rows) < 30 and all(row["label"] == (row["completion"] == "7") for row in rows)
    flags = {"finished_key": "finished", "eval_every": 0, "num_steps": 1, "output_dir": tmp_path / "run"}
    launch.command("train", model_path=lm, data_path=tmp_path / "new/audited.jsonl", **flags)
    assert (tmp_path / "run/model_1").exists()


def test_trl_is_refused_with_group_scaling_and_logs_the_drift_without(trainer, server):  # noqa: F811
    def made(scaling):
        grpo = trainer(GRPOTrainer)
        grpo.reward_funcs = [
            VerifierReward(server, judge=lambda completions, **_: [0.25] * len(completions), audit_share=0.5)
        ]
        grpo.args.scale_rewards, grpo.args.logging_steps = scaling, 1
        return grpo

    with pytest.raises(ValueError, match='scale_rewards="batch"'):
        made("group").train()
    (grpo := made("batch")).train()
    assert grpo.state.log_history[1]["audit/true_accuracy"] == 0.25


def test_dense_credit_ends_in_the_corrected_reward(trainer, server):  # noqa: F811
    dense = trainer(DenseGRPOTrainer, verifier=server, dense_weight=1, gae_lambda=0)
    dense.reward_funcs = [
        VerifierReward(server, judge=lambda completions, **_: [5] * len(completions), audit_share=0.5)
    ]
    dense.args.scale_rewards = dense.scale_rewards = "none"
    rewards, calculate = [], dense._calculate_rewards
    dense._calculate_rewards = lambda *args: rewards.append(calculate(*args)) or rewards[-1]
    dense.model.train()
    batch = dense._generate_and_score_completions([{"prompt": [{"role": "user", "content": "q"}]}] * 8)
    # The steps in value add up to the return, less the prompt's value, which is the same for all.
    starts = rewards[0][:, 0] - batch["advantages"].sum(1)
    assert rewards[0].max() > 9 > 1 > rewards[0].min() and np.ptp(starts.numpy()) < 1e-4


def test_the_other_adapters_audit_too(scorer):
    options, asked = {"judge": "exact", "audit_share": 1}, [{"role": "user", "content": "q"}]
    chats = [[*asked, {"role": "assistant", "content": text}] for text in "78"]
    batch = VerifierBatches(scorer, **options)(asked, ["7", "8", "7"], finished=[True, True, False], answer="7")
    assert [item["reward"] for item in batch] == pytest.approx([1, 0, 0])

    made = [SimpleNamespace(messages_and_choices=chat, metadata={"answer": "7"}, metrics={}) for chat in chats]
    asyncio.run(VerifierHook(scorer, **options)(SimpleNamespace(trajectories=made)))
    assert [(x.reward, x.metrics["audit_true_accuracy"]) for x in made] == [(pytest.approx(1), 0.5), (0, 0.5)]

    env = ChatEnv(batch_size=(2,), tokenizer=makers.tokenizer()).append_transform(VerifierTransform(scorer, **options))
    state = env.reset(TensorDict(query=["q", "q"], batch_size=2))
    state["history"].full, state["answer"] = History.from_chats(chats), ["7", "9"]
    assert env.step(state)["next", "reward"].flatten().tolist() == pytest.approx([1, 0])


def test_an_audit_needs_no_torch_and_a_script_needs_no_main_guard(server, tmp_path):
    code = f"""import sys
from verifier.rl.trl import VerifierReward
print(VerifierReward({server!r}, judge="math", audit_share=1)(["q"], ["It is 0.5"], answer=["1/2"]))
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    (tmp_path / "script.py").write_text(code)
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True, timeout=120) == "[1.0]\n"


def serve_with_workers(**settings):
    multiprocessing.current_process().daemon = False  # so that it may start the grader's workers
    audit.random = SimpleNamespace(Random=lambda _: random.Random(0))  # The draws would follow the host and the port.
    launch.command("serve", port=0, **settings)


def test_the_mean_reward_converges_through_the_server(value_model, scorer):
    job = launch.Forked(1, serve_with_workers, model_path=value_model, grader="exact", audit_share=0.25)
    try:
        url, replies = launch.url_of(job), roll_outs(1000, 0.05)["completions"]
        body = {"query": [f"{PROMPT}{x}<end>" for x in replies], "prompts": [PROMPT] * 1000, "labels": ["7"] * 1000}
        answers = [httpx.post(f"{url}/get_reward", json=body, timeout=60).json() for _ in range(6)]
        assert np.mean([x["rewards"] for x in answers]) == pytest.approx(0.05, abs=0.03)  # three standard errors
        assert np.mean([x["scores"] for x in answers]) > 0.25
        metrics = dict(re.findall(r"^verifier_audit_(\w+) (\S+)", httpx.get(f"{url}/metrics").text, re.M))
        assert float(metrics["true_accuracy"]) < 0.1 < 0.2 < float(metrics["overestimate"])
        assert job.output.count("overestimates") == 1
        assert httpx.post(f"{url}/get_reward", json=body | {"labels": None}).status_code == 422

        (value,) = scorer.score(["q"], ["7"])
        sample = {"prompt": PROMPT, "response": "7<end>", "label": "7"}
        with httpx.Client() as http:
            rewards = [http.post(f"{url}/slime", json=sample).json() for _ in range(30)]
        assert (min(rewards), max(rewards)) == pytest.approx((value, value + 4 * (1 - value)), abs=1e-4)
    finally:
        job.kill()


def test_slimes_route_answers_with_a_bare_number(server, scorer):
    ended, cut = scorer.score(["q"] * 2, ["a"] * 2, finished=[True, False])
    chat = [{"role": "user", "content": "q"}]
    for prompt, response, value in [
        (PROMPT, "a<end>", ended),
        (PROMPT, "a", cut),
        ("q", "a", ended),
        (chat, "a<end>", ended),
    ]:
        answer = httpx.post(f"{server}/slime", json={"prompt": prompt, "response": response, "label": None})
        assert answer.json() == pytest.approx(value, abs=1e-5)
