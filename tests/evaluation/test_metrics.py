import tracemalloc

import numpy as np
import pytest
from sklearn import calibration
from sklearn import metrics as sk

from verifier.evaluation import metrics
from verifier.evaluation.pairs import Pairs


def pairwise_auroc(scores, labels):
    scores, labels = np.ravel(scores), np.ravel(labels)
    return np.mean((np.sign(scores[:, None] - scores)[labels[:, None] > labels] + 1) / 2)


@pytest.mark.parametrize("scores", [[0.1, 0.2, 0.3, 0.4], [20, 21, 22, 23]])
def test_auroc_depends_on_order_alone(scores):
    assert metrics.summarize(np.float32(scores), np.float32([0, 0, 1, 1]))["auroc"] == 1.0


@pytest.mark.parametrize("seed", range(5))
def test_metrics_agree_with_scikit_learn(seed, monkeypatch):
    monkeypatch.setattr(metrics, "_CHUNK", 700)
    rng = np.random.default_rng(seed)
    truth = rng.random(3000) < 0.4
    scores = (rng.normal(truth, 1.5).round(1) + 0.01).astype(np.float32)  # with many ties
    values = 1 / (1 + np.exp(-scores.astype(float)))
    observed, predicted = calibration.calibration_curve(truth, values, n_bins=10)
    counts = np.histogram(values, 10, (0, 1))[0]
    assert metrics.summarize(scores, truth.astype(np.float32)) == pytest.approx(
        {
            "auroc": sk.roc_auc_score(truth, scores),
            "accuracy": sk.accuracy_score(truth, values > 0.5),
            "precision": sk.precision_score(truth, values > 0.5),
            "recall": sk.recall_score(truth, values > 0.5),
            "f1": sk.f1_score(truth, values > 0.5),
            "brier": sk.brier_score_loss(truth, values),
            "explained_variance": sk.explained_variance_score(truth, values),
            "calibration_error": np.average(abs(observed - predicted), weights=counts[counts > 0]),
        },
        abs=1e-9,
    )


@pytest.mark.parametrize("levels", [2, 3, 9, 256, 10**6])
def test_auroc_on_fractions_is_the_fraction_of_unequal_pairs_in_the_right_order(levels):
    rng = np.random.default_rng(levels)
    targets, counts = rng.permutation(np.arange(600) % levels) / levels, rng.integers(3, size=600)
    scores = rng.normal(targets).round(1)
    assert metrics.auroc(scores, targets) == pytest.approx(pairwise_auroc(scores, targets), abs=1e-12)
    repeated = pairwise_auroc(scores.repeat(counts), targets.repeat(counts))
    assert Pairs(scores, targets).auroc(counts) == pytest.approx(repeated, abs=1e-12)


def test_a_fraction_counts_as_part_of_a_success():
    scores, targets = np.float32([-2, -1, 1, 2]), np.float32([0, 0.25, 0.375, 0.125])
    found = metrics.summarize(scores, targets)
    both = {"y_true": [1] * 4 + [0] * 4, "y_pred": np.tile(scores > 0, 2), "sample_weight": [*targets, *1 - targets]}
    for name in ("accuracy", "precision", "recall", "f1"):
        assert found[name] == pytest.approx(getattr(sk, f"{name}_score")(**both))
    assert metrics.by_position(scores[:, None], targets)[0].metrics["auroc"] == 4 / 6


def test_mse_ratio_is_what_r_squared_leaves_unexplained():
    values, targets = np.random.default_rng(0).random((2, 50))
    for wanted in (targets, targets > 0.5):
        assert metrics.mse_ratio(values, wanted) == pytest.approx(1 - sk.r2_score(wanted, values))
    assert metrics.mse_ratio(values, np.full(50, 0.1)) is None


def test_within_problem_auroc_shows_a_model_that_only_knows_which_problems_are_hard():
    correct, problems = np.array([1, 1, 1, 0, 1, 0, 0, 0, 1, 1], bool), np.repeat([0, 1, 2], [4, 4, 2])
    scores = np.float32([1, 0, 2])[problems]
    assert metrics.auroc(scores, correct) > 0.8
    assert metrics.aurocs_within(scores, correct, problems) == [0.5, 0.5]


def test_a_bucket_that_is_empty_or_has_one_class_is_left_out():
    scores = [np.float32([1, 1, 0, 0, 5, 5]), np.float32([0, 0, 1])]
    buckets = metrics.by_position(scores, np.float32([1, 0]), starts=[2, 4, 8, 16])
    assert [(b.start, b.stop, b.tokens, b.metrics["auroc"]) for b in buckets] == [(0, 2, 4, 1.0), (2, 4, 3, 0.0)]


def test_default_buckets_suit_the_lengths():
    assert metrics.bucket_edges([7, 7, 9]) == [0, 1, 2, 4, 8, 16]
    assert metrics.bucket_edges([3000, 5000, 16384]) == [0, 1024, 2048, 4096, 8192, 16384]


def test_memory_stays_under_fifty_bytes_a_token():
    """That is 2 GB for 40M tokens."""
    rng = np.random.default_rng(0)
    tracemalloc.start()
    scores, targets = list(rng.standard_normal((400, 10_000), np.float32)), np.float32(rng.random(400) < 0.5)
    metrics.summarize(np.concatenate(scores), np.repeat(targets, 10_000))
    metrics.by_position(scores, targets)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * 4e6
