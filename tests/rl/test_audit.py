"""Audits, through the adapters and the real server."""

import asyncio
import multiprocessing
import pickle
import re
import shutil
import subprocess
import sys
import warnings
from functools import cache, partial
from statistics import mode
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score, roc_auc_score
from tensordict import TensorDict
from torchrl.data.llm import History
from torchrl.envs.llm import ChatEnv
from transformers import TrainerState
from trl import GRPOTrainer

from tests import makers
from tests.rl.servers import serve_with_workers
from verifier import Scorer
from verifier.grading import grader_pool
from verifier.rl import slime
from verifier.rl.arbor import VerifierBatches
from verifier.rl.art import VerifierHook
from verifier.rl.torchrl import VerifierTransform
from verifier.rl.trl import DenseGRPOTrainer, VerifierReward

ASK = [{"role": "user", "content": "q"}]
PROMPT = "<s><user>q<end>\n<assistant>"


@pytest.fixture(scope="module")
def scorer(value_model):
    """Its values are near a third, so it is wrong about replies that are nearly always right or wrong."""
    return remembering(Scorer.from_pretrained(value_model))


def remembering(scorer):
    """It scores each distinct roll-out once, as thousands here are equal."""
    details = scorer._details
    known = cache(lambda key, extras: details([pickle.loads(key)], extras)[0])
    scorer._details = lambda items, extras: [known(pickle.dumps(item), extras) for item in items]
    return scorer


def judge(completions, answer, **_):
    return [float(reply == gold) for reply, gold in zip(completions, answer, strict=True)]


async def async_judge(**columns):
    await asyncio.sleep(0)
    return judge(**columns)


def roll_outs(count, accuracy):
    right = np.arange(count) < accuracy * count
    return {"prompts": ["q"] * count, "completions": np.where(right, "7", "8").tolist(), "answer": ["7"] * count}


@pytest.mark.filterwarnings("ignore:the verifier's mse_ratio")
@pytest.mark.parametrize("given", [judge, async_judge, "exact", "math"])
def test_the_mean_reward_converges_to_the_true_one_through_trls_adapter(scorer, given):
    reward, batch, logged = (
        VerifierReward(scorer, judge=given, audit_share=1 / 8, audit_seed=0),
        roll_outs(1000, 0.9),
        {},
    )
    values = np.array(scorer.score(batch["prompts"], batch["completions"]))
    rewards = np.array([reward(**batch, log_metric=logged.__setitem__) for _ in range(8)])
    assert abs(values.mean() - 0.9) > 0.4
    assert rewards.mean() == pytest.approx(0.9, abs=0.06)  # three standard errors
    audited, labels = ~np.isclose(rewards, values), np.array(judge(**batch))
    assert audited.mean() == pytest.approx(1 / 8, abs=0.012)
    assert rewards[audited] == pytest.approx(np.tile(values + 8 * (labels - values), (8, 1))[audited], abs=1e-5)
    assert len({row.tobytes() for row in audited}) == 8  # Each visit draws anew.

    window = max(128, audited[-1].sum())
    v, y = (np.tile(x, (8, 1))[audited][-window:] for x in (values, labels))
    expected = {
        "judged": audited.sum(),
        "true_accuracy": y.mean(),
        "overestimate": (v - y).mean(),
        "auroc": roc_auc_score(y, v),
        "mse_ratio": 1 - r2_score(y, v),
        "window": window,
        "share": 1 / 8,
    }
    assert {name: logged[f"audit/{name}"] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_draws_repeat_only_with_a_seed_and_follow_the_rank_and_not_the_text(scorer, monkeypatch):
    def drawn(accuracy, **seed):
        seen = []
        reward = VerifierReward(scorer, judge=lambda row, **_: seen.extend(row) or [0] * len(row), **seed)
        reward(**roll_outs(200, accuracy), row=list(range(200)))
        return seen

    assert drawn(0) != drawn(0)
    first = drawn(0, audit_seed=5)
    assert drawn(1, audit_seed=5) == first != drawn(0, audit_seed=6)
    monkeypatch.setenv("RANK", "1")
    assert drawn(0, audit_seed=5) != first


def test_adapters_that_are_made_anew_audit_their_share_with_one_pool_of_graders(scorer):
    def audited():
        batch = VerifierBatches(scorer, judge="exact")(ASK, ["7"] * 8, answer="7")
        return sum(item["reward"] > 1 for item in batch)

    VerifierBatches(scorer, judge="exact", audit_share=1)(ASK, ["7"], answer="7")
    processes = len(multiprocessing.active_children())
    assert 20 < sum(audited() for _ in range(60)) < 110  # 60 are expected, with a deviation of 7
    assert len(multiprocessing.active_children()) <= processes + 8


def test_each_row_is_graded_by_the_first_gold_column_that_it_has(scorer):
    golds = {"answer": ["12", None, np.nan, "", 0], "solution": ["9", r"Three fives: \boxed{15}", "6", "1", "2"]}
    reward, replies = VerifierReward(scorer, judge="math", audit_share=1), ["12", "15", "7", "1", "0"]
    assert reward(["q"] * 5, [rf"\boxed{{{x}}}" for x in replies], **golds) == pytest.approx([1, 1, 0, 1, 1])
    with pytest.raises(ValueError, match="empty or NaN"):
        reward(["q"], ["7"], answer=[None], solution=[""])


@pytest.mark.parametrize("kind", [tuple, np.array, torch.tensor])
def test_a_column_of_any_kind_is_cut_to_the_audited_rows(scorer, kind):
    def checking(completions, number, name, **_):
        assert name == "x" * 40
        return [int(reply) == cell for reply, cell in zip(completions, number, strict=True)]

    reward = VerifierReward(scorer, judge=checking, audit_share=0.5, audit_seed=0)
    rewards = reward(["q"] * 40, list(map(str, range(40))), number=kind(range(40)), name="x" * 40)
    assert min(rewards) > 0 and max(rewards) > 1


def test_a_reply_that_runs_our_grader_out_of_time_is_wrong_and_counted_and_gets_no_label(scorer, monkeypatch, tmp_path):
    grader = grader_pool.Grader("math", 1, fork=True)
    monkeypatch.setattr(grader_pool, "_shared_grader", lambda *_: grader)
    path, logged = tmp_path / "audited.jsonl", {}
    with grader.workers, pytest.warns(UserWarning, match="no verdict on 1"):
        reward = VerifierReward(scorer, judge="math", audit_share=1, audit_path=path)
        rewards = reward(["q"], [r"\boxed{8^{8^{8^{8^{8}}}}}"], answer=["7"], log_metric=logged.__setitem__)
    assert (rewards, logged["audit/failures"], path.read_text()) == (pytest.approx([0]), 1, "")


@pytest.mark.parametrize("whose", ["the policy's", "the verifier's"])
def test_reasoning_that_the_template_opens_must_close(value_model, tmp_path, whose):
    template = makers.TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}"
    replies = [{"content": r"\boxed{7}"}, {"content": r"8?</think>\boxed{7}"}]
    replies = [[{"role": "assistant", **reply}] for reply in [*replies, {"content": "7", "reasoning_content": "8?"}]]
    if whose == "the policy's":
        policy = makers.tokenizer(template, [*makers.SPECIAL, "</think>"])
        ids = [policy.encode(f"{text}<end>") for text in (r"\boxed{7}", r"8?</think>\boxed{7}", "8?</think>7")]
        replies[1][0]["content"] = policy.decode(ids[1], skip_special_tokens=True)  # as TRL does
        reward = VerifierReward(value_model, policy, judge="math", audit_share=1)
        rewards = reward([ASK] * 3, replies, ids, answer=["7"] * 3)
    else:
        makers.tokenizer(template).save_pretrained(shutil.copytree(value_model, tmp_path / "model"))
        batch = VerifierBatches(tmp_path / "model", judge="math", audit_share=1)(ASK, replies, answer="7")
        rewards = [item["reward"] for item in batch]
    assert rewards == pytest.approx([0, 1, 1])


def test_a_judge_that_fails_raises_or_is_counted_and_gives_what_a_wrong_answer_gets(scorer):
    batch, logged = roll_outs(4, 0.5), {}
    with pytest.raises(ZeroDivisionError):
        VerifierReward(scorer, judge=lambda **_: 1 / 0, audit_share=1)(**batch)
    with pytest.raises(RuntimeError, match="for each of its 4"):
        VerifierReward(scorer, judge=lambda **_: [1], audit_share=1)(**batch)
    with pytest.raises(ValueError, match="needs gold answers"):
        VerifierReward(scorer, judge="exact", audit_share=1)(["q"], ["7"])
    for wrong in (0, -1):
        reward = VerifierReward(scorer, judge=lambda y=wrong, **_: [None, np.nan, 1, y], audit_share=1)
        with pytest.warns(UserWarning, match="no verdict on 2"):
            rewards = reward(**batch, log_metric=logged.__setitem__)
        assert rewards == pytest.approx([wrong, wrong, 1, wrong], abs=1e-6)
    assert logged["audit/failures"] == 2 and not logged.keys() & {"audit/auroc", "audit/mse_ratio"}
    with pytest.warns(UserWarning, match="no verdict on 1"):  # No wrong answer has shown the judge's scale yet.
        assert VerifierReward(scorer, judge=lambda **_: [1, None, 1, 1], audit_share=1)(**batch)[1] == pytest.approx(-1)


@pytest.mark.parametrize(("accuracy", "warnings"), [(0.05, 1), (0.35, 0)])
def test_an_overestimate_that_is_clear_is_warned_of_once(scorer, recwarn, accuracy, warnings):
    reward = VerifierReward(scorer, judge=judge, audit_share=1)
    for _ in range(4):
        reward(**roll_outs(100, accuracy))
    assert sum("overestimates" in str(warning.message) for warning in recwarn) == warnings


@pytest.mark.parametrize(("right", "warnings"), [("7", 1), ("8", 0)])
def test_a_verifier_that_is_no_better_than_a_constant_is_warned_of_once(overrating_model, recwarn, right, warnings):
    reward = VerifierReward(overrating_model, judge=judge, audit_share=1)
    for _ in range(3):
        reward(**roll_outs(80, 0.5) | {"answer": [right] * 80})
    assert sum("mse_ratio" in str(warning.message) for warning in recwarn) == warnings


def test_the_constant_baseline_is_not_blamed_for_its_errors(recwarn):
    reward = VerifierReward("constant", judge=judge, audit_share=1)
    for _ in range(3):
        reward(**roll_outs(80, 0.5))
    assert not [warning for warning in recwarn if "mse_ratio" in str(warning.message)]


def test_trl_logs_totals_and_judges_all_of_validation_without_writing_it(trainer, server, tmp_path):
    def quarter(completions, **_):
        return [0.25] * len(completions)

    reward = VerifierReward(server, judge=quarter, audit_share=0.5, audit_path=tmp_path / "a.jsonl", audit_seed=0)
    grpo = trainer(GRPOTrainer, reward=reward, settings={"scale_rewards": "none", "logging_steps": 2})
    grpo.train()
    rows, logged = makers.read_jsonl(tmp_path / "a.jsonl"), grpo.state.log_history[0]
    assert {row["step"] for row in rows} == {0, 1}
    assert (logged["audit/judged"], logged["audit/true_accuracy"]) == (len(rows), 0.25)

    grpo.evaluate(grpo.train_dataset.select(range(2)))
    assert (grpo.state.log_history[-1]["eval_reward"], grpo.state.log_history[-1]["eval_reward_std"]) == (0.25, 0)
    assert makers.read_jsonl(tmp_path / "a.jsonl") == rows


@pytest.mark.parametrize("how", ["with log_metric wrapped", "with no log_metric", "with no audit"])
def test_trls_default_scaling_is_turned_off_however_the_reward_is_called(trainer, scorer, how):
    reward = VerifierReward(scorer, judge=None if how == "with no audit" else lambda prompts, **_: [1] * len(prompts))

    def wrapper(log_metric, **columns):
        return reward(**columns, log_metric=partial(log_metric) if how == "with log_metric wrapped" else None)

    grpo = trainer(GRPOTrainer, reward=wrapper, settings={"max_steps": 1})
    with pytest.warns(UserWarning, match='goes on with scale_rewards="none"'):
        grpo.train()
    assert (grpo.args.scale_rewards, grpo.scale_rewards) == ("group", "none")


def test_a_fixed_share_is_refused_where_grpos_settings_are_out_of_reach(scorer):
    call = roll_outs(4, 1) | {"trainer_state": TrainerState(), "log_metric": lambda *_: None}
    fixed = VerifierReward(scorer, judge=judge, audit_share=0.5)
    for _ in range(2):
        with pytest.raises(ValueError, match="cannot see its trainer"):
            fixed(**call)
    with pytest.warns(UserWarning, match=r"cannot see its trainer.*costs verdicts"):
        VerifierReward(scorer, judge=judge)(**call)


def test_the_constant_baseline_is_the_mean_label_through_any_adapter():
    options, replies = {"judge": "exact", "audit_share": 0.5, "audit_seed": 0}, ["7"] * 4 + ["8"]
    trl = pickle.loads(pickle.dumps(VerifierReward("constant", makers.tokenizer(), **options)))
    arbor, ids = VerifierBatches("constant", **options), makers.tokenizer()([f"{x}<end>" for x in replies])["input_ids"]
    for call in (
        lambda: trl([ASK] * 400, replies * 80, ids * 80, answer=["7"] * 400),
        lambda: [item["reward"] for item in arbor(ASK, replies * 80, answer="7")],
    ):
        with warnings.catch_warnings(action="ignore"):
            first, second = call(), call()
        assert sorted(set(first)) == [-0.5, 0.5, 1.5] and mode(second) == pytest.approx(0.8, abs=0.08)
    with pytest.raises(ValueError, match="need a judge"):
        VerifierReward("constant")


def test_a_batch_with_enough_audits_is_still_scaled(trainer, server):
    reward = VerifierReward(server, judge=lambda completions, **_: [1] * len(completions), audit_share=0.5)
    settings = {"scale_rewards": "batch", "gradient_accumulation_steps": 4, "max_steps": 1}
    (grpo := trainer(GRPOTrainer, reward=reward, settings=settings)).train()
    assert grpo.scale_rewards == "batch"


def test_under_dense_credit_every_token_carries_the_whole_correction(trainer, server):
    def advantages(reward):
        settings = {"scale_rewards": "none"}
        dense = trainer(DenseGRPOTrainer, reward=reward, settings=settings, verifier=server, dense_weight=1)
        rewards, calculate = [], dense._calculate_rewards
        dense._calculate_rewards = lambda *args: rewards.append(calculate(*args)) or rewards[-1]
        dense.model.train()
        torch.manual_seed(0)
        batch = dense._generate_and_score_completions([{"prompt": ASK}] * 8)
        return batch["advantages"], rewards[0], batch["completion_mask"]

    plain, values, mask = advantages(VerifierReward(server))
    audit = {"judge": lambda completions, **_: [5] * len(completions), "audit_share": 0.5, "audit_seed": 0}
    audited, rewards, _ = advantages(VerifierReward(server, **audit))
    assert rewards.max() > 9 > 1 > rewards.min() and mask[rewards[:, 0] > 9].sum(1).max() > 2
    torch.testing.assert_close(audited - plain, (rewards - values) * mask, atol=1e-4, rtol=0)
    inner = VerifierReward(server, **audit)
    torch.testing.assert_close(advantages(lambda **arguments: inner(**arguments))[0], audited)


@pytest.mark.parametrize("weight", [0, 0.25])
def test_dense_credit_is_scaled_by_the_verifiers_weight(trainer, scorer, weight):
    def advantages(weight, scaling):
        rewards = [VerifierReward(scorer), lambda prompts, **_: [1.0] * len(prompts)]
        settings = {"reward_weights": [weight, 1], "scale_rewards": scaling}
        dense = trainer(DenseGRPOTrainer, reward=rewards, settings=settings, verifier=scorer)
        dense.model.train()
        torch.manual_seed(0)
        return dense._generate_and_score_completions([{"prompt": ASK}] * 8)["advantages"]

    full = advantages(1, "none")
    assert full.abs().max() > 0.01
    torch.testing.assert_close(advantages(weight, "none" if weight else "group"), weight * full, atol=1e-6, rtol=0)


def test_a_split_marks_validation_in_the_other_adapters(scorer, tmp_path):
    options = {"judge": "exact", "audit_share": 0.01, "audit_path": tmp_path / "audited.jsonl"}
    chats = [[*ASK, {"role": "assistant", "content": text}] for text in "78"]
    batch = VerifierBatches(scorer, **options)(ASK, ["7", "8"], answer="7", split="val")
    assert [item["reward"] for item in batch] == [1, 0]

    made = [SimpleNamespace(messages_and_choices=x, metadata={"answer": 7, "split": "test"}, metrics={}) for x in chats]
    asyncio.run(VerifierHook(scorer, **options)(SimpleNamespace(trajectories=made)))
    assert [trajectory.reward for trajectory in made] == [1, 0]

    env = ChatEnv(batch_size=(2,), tokenizer=makers.tokenizer()).append_transform(VerifierTransform(scorer, **options))
    state = env.reset(TensorDict(query=["q", "q"], batch_size=2))
    state["history"].full, state["answer"], state["split"] = History.from_chats(chats), ["7", "7"], ["val", "val"]
    assert env.step(state)["next", "reward"].flatten().tolist() == [1, 0]
    assert not (tmp_path / "audited.jsonl").read_text()


def test_the_other_adapters_audit_too(scorer):
    options = {"judge": "exact", "audit_share": 1}
    chats = [[*ASK, {"role": "assistant", "content": text}] for text in "78"]
    batch = VerifierBatches(scorer, **options)(ASK, ["7", "8", "7"], finished=[True, True, False], answer="7")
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


def test_the_mean_reward_converges_through_the_server(value_model, scorer):
    job, url = serve_with_workers(model_path=value_model, grader="exact", audit_share=0.25, audit_seed=0)
    try:
        replies = roll_outs(1000, 0.05)["completions"]
        body = {"query": [f"{PROMPT}{x}<end>" for x in replies], "prompts": [PROMPT] * 1000, "labels": ["7"] * 1000}
        answers = [httpx.post(f"{url}/get_reward", json=body, timeout=60).json() for _ in range(3)]
        assert np.mean([x["rewards"] for x in answers]) == pytest.approx(0.05, abs=0.035)  # three standard errors
        assert np.mean([x["scores"] for x in answers]) > 0.25
        metrics = dict(re.findall(r"^verifier_audit_(\w+) (\S+)", httpx.get(f"{url}/metrics").text, re.M))
        assert float(metrics["true_accuracy"]) < 0.1 < 0.2 < float(metrics["overestimate"])
        assert job.output.count("overestimates") == 1
        assert httpx.post(f"{url}/get_reward", json=body | {"labels": None}).status_code == 422
        validation = body | {"labels": [{"ground_truth": "7", "split": "test"}] * 1000}
        assert httpx.post(f"{url}/get_reward", json=validation, timeout=60).json()["rewards"] == [1] * 50 + [0] * 950

        (value,) = scorer.score(["q"], ["7"])
        sample = {"prompt": PROMPT, "response": "7<end>", "label": "7"}
        with httpx.Client() as http:
            rewards = [http.post(f"{url}/slime", json=sample).json() for _ in range(30)]
        assert (min(rewards), max(rewards)) == pytest.approx((value, value + 4 * (1 - value)), abs=1e-4)
    finally:
        job.kill()


def test_the_servers_share_rises_for_the_constant_baseline_and_its_file_keeps_the_gold(value_model, tmp_path):
    audit = {"grader": "exact", "audit_share": (0.25, 0.75), "audit_path": tmp_path / "a.jsonl", "audit_seed": 0}
    job, url = serve_with_workers(model_path=value_model, constant_baseline=True, **audit)
    try:
        body = {"query": [f"{PROMPT}{x}<end>" for x in "78" * 200], "prompts": [PROMPT] * 400, "labels": ["7"] * 400}
        first, _ = (httpx.post(f"{url}/get_reward", json=body, timeout=60).json() for _ in range(2))
        assert set(first["scores"]) == {0.5} and set(first["rewards"]) == {-1.5, 0.5, 2.5}
        assert "verifier_audit_share 0.75" in httpx.get(f"{url}/metrics").text
    finally:
        job.kill()
    assert {(row["p"], row["answer"]) for row in makers.read_jsonl(tmp_path / "a.jsonl")} == {(0.25, "7"), (0.75, "7")}
    assert "share has risen to 75%" in job.output


def test_slimes_hook_turns_its_scaling_off_and_takes_a_sample_or_a_group(server, scorer):
    args = SimpleNamespace(rm_url=f"{server}/slime", grpo_std_normalization=True)
    samples = [SimpleNamespace(prompt=PROMPT, response=f"{x}<end>", label="a") for x in "ab"]
    found = [asyncio.run(slime.reward(args, samples[0])), *asyncio.run(slime.reward(args, samples))]
    assert found == pytest.approx(scorer.score(["q"] * 3, list("aab")), abs=1e-5) and not args.grpo_std_normalization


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
