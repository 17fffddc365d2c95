"""The share that follows the verifier's error, and the metrics under it. No model runs here."""

import asyncio
import json
import warnings

import numpy as np
import pytest
from sklearn.metrics import r2_score, roc_auc_score

from verifier.data.transcript import Transcript
from verifier.rl._audit import Audit, BatchJudge
from verifier.rl._audit_metrics import Verdict, window_metrics
from verifier.rl._batch import RewardBatch
from verifier.rl._reward import Reward

pytestmark = pytest.mark.filterwarnings("ignore:the (verifier|audit's share|judge has)")


def audited(share, seed=0, path=None, judge=lambda truth, **_: truth, warn=warnings.warn):
    """A reward whose verifier reads each roll-out's value off its completion."""
    audit = Audit(BatchJudge(lambda given, rows: judge(**given.columns_at(rows))), share, path, seed, warn)
    return Reward(lambda items: [float(item.completion) for item in items], audit, lambda: None)


def batch(values, labels, step=None):
    return RewardBatch([Transcript("q", str(v)) for v in values], {"truth": list(labels)}, step=step)


def sample(rng, count, accuracy, fooled=0.0):
    """Values and labels. The verifier takes this fraction of the wrong answers for right."""
    labels = 1.0 * (rng.random(count) < accuracy)
    return np.where((labels == 1) | (rng.random(count) < fooled), 0.97, 0.03), labels


@pytest.mark.parametrize("seed", range(3))
def test_the_mean_reward_is_the_true_one_while_the_share_moves(seed):
    rng, errors, shares, naive = np.random.default_rng(seed), [], [], []
    reward = audited((rng.uniform(0.02, 0.1), rng.uniform(0.6, 1)), seed)
    for _ in range(16):  # spells of a good and of a fooled verifier, in calls of any size
        for fooled, calls in [(0, 24), (rng.uniform(0.6, 1), 6)]:
            for _ in range(calls):
                values, labels = sample(rng, rng.integers(1, 400), rng.uniform(0.2, 0.6), fooled)
                shares.append(reward.audit.share)
                errors += list(reward(batch(values, labels)).rewards - labels)
                naive += list(values - labels)
    assert max(shares[60:]) > 3 * min(shares[60:])
    assert abs(np.mean(errors)) < 3 * np.std(errors) / len(errors) ** 0.5 < np.mean(naive) / 4


def test_a_verdict_is_divided_by_the_share_of_its_own_draw():
    async def judge(truth, held, **_):
        await held[0].wait()
        return truth

    async def run():
        reward, events = audited((0.25, 1), judge=judge), [asyncio.Event(), asyncio.Event()]
        slow, quick = (
            RewardBatch([Transcript("q", "1")] * 200, {"truth": [0] * 200, "held": [x] * 200}) for x in events
        )
        drawn, draw = asyncio.Event(), reward.audit.draw
        reward.audit.draw = lambda given: (draw(given), drawn.set())[0]
        waiting = asyncio.create_task(reward.acall(slow))
        await drawn.wait()
        events[1].set()
        await reward.acall(quick)
        assert reward.audit.share == 1
        events[0].set()
        return (await waiting).rewards

    assert set(asyncio.run(run())) == {1, -3}


def test_the_share_rises_with_the_error_says_why_and_falls_again():
    rng, said = np.random.default_rng(0), []
    reward = audited((0.02, 1), warn=said.append)

    def share_after(steps, fooled):
        for _ in range(steps):
            reward(batch(*sample(rng, 128, 0.5, fooled)))
        return reward.metrics("")["share"]

    assert share_after(100, fooled=0) == 0.02 and not said
    assert share_after(50, fooled=1) == 1
    assert sum("share has risen" in text and "squared error" in text for text in said) == 1
    assert share_after(100, fooled=0) == 0.02


@pytest.mark.parametrize("accuracy", [0.01, 0.99, 1])
def test_a_policy_with_nearly_one_outcome_does_not_raise_the_share(accuracy):
    rng, reward = np.random.default_rng(0), audited((0.125, 1))
    for _ in range(50):
        reward(batch([round(accuracy)] * 128, sample(rng, 128, accuracy)[1]))
    assert reward.metrics("")["judged"] < 0.15 * 50 * 128


def test_a_number_is_a_fixed_share_and_a_judge_that_fails_raises_one_that_is_not():
    for share, verdict, expected in [(0.3, 0, 0.3), ((0.3, 0.5), 0, 0.5), ((0.3, 1), None, 1)]:
        reward = audited(share)
        reward(batch([1] * 200, [verdict] * 200))
        assert reward.metrics("")["share"] == expected


@pytest.mark.parametrize("share", [0, 1.5, (0.5, 0.1), (0, 1), (0.1, 0.2, 0.3), (), "1", float("nan")])
def test_a_share_that_is_no_probability_or_range_is_refused(share):
    with pytest.raises(ValueError, match="the least and the most"):
        audited(share)


def test_metrics_weight_each_row_of_the_file_by_its_own_p(tmp_path):
    rng, reward = np.random.default_rng(0), audited((0.1, 1), path=tmp_path / "a.jsonl")
    for count, accuracy in [(4000, 0.5), (900, 0.3), (60, 0.7)]:
        values, labels = sample(rng, count, accuracy, fooled=0.1 if count > 1000 else 0.9)
        reward(batch(values * rng.uniform(0.6, 1, count), labels))
    metrics, rows = reward.metrics(""), list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    v, y, p = np.array([[row[name] for name in ("value", "verdict", "p")] for row in rows[-metrics["window"] :]]).T
    assert p.max() > 1.2 * p.min()
    expected = {
        "true_accuracy": np.average(y, weights=1 / p),
        "overestimate": np.average(v - y, weights=1 / p),
        "auroc": roc_auc_score(y, v, sample_weight=1 / p),
        "mse_ratio": 1 - r2_score(y, v, sample_weight=1 / p),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("before", "steps_are_named"), [(0, False), (60, True)])
def test_true_accuracy_follows_a_policy_that_gets_four_verdicts_a_step(before, steps_are_named):
    """After `before` flat steps, it rises from 0.32 to 0.55 in 24."""
    rng, found = np.random.default_rng(0), []
    for seed in range(20):
        reward = audited(0.125, seed)
        for step, accuracy in enumerate([0.32] * before + list(np.linspace(0.32, 0.55, 24))):
            reward(batch([0.5] * 32, sample(rng, 32, accuracy)[1], step if steps_are_named else None))
        found.append([reward.metrics("")[f"true_accuracy{end}"] for end in ("", "_low", "_high")])
    mean, low, high = np.transpose(found)
    assert mean.mean() > 0.48 and np.mean((low < 0.55) & (high > 0.55)) >= 0.85


@pytest.mark.parametrize("shares", [[0.1], [0.1, 0.4]])
def test_the_intervals_hold_the_truth_about_95_times_in_100(shares):
    rng = np.random.default_rng(0)

    def draw(count):
        chances = rng.random(count)
        return np.minimum(1, chances + 0.1), 1.0 * (rng.random(count) < chances), rng.choice(shares, count)

    v, y, _ = draw(200_000)
    truth = {"true_accuracy": 0.5, "overestimate": 0.095, "auroc": roc_auc_score(y, v), "mse_ratio": 1 - r2_score(y, v)}
    windows = [window_metrics([Verdict(v, y, y, p) for v, y, p in zip(*draw(150), strict=True)]) for _ in range(300)]
    for name, number in truth.items():
        held = np.mean([window[f"{name}_low"] < number < window[f"{name}_high"] for window in windows])
        assert 0.9 < held < (1.01 if name == "auroc" else 0.99)  # AUROC's is a bound.
