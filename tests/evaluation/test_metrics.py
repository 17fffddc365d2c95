import tracemalloc

import numpy as np
import pytest
from sklearn import calibration
from sklearn import metrics as sk

from verifier.evaluation import metrics


@pytest.mark.parametrize("scores", [[0.1, 0.2, 0.3, 0.4], [20, 21, 22, 23]])
def test_auroc_depends_on_order_alone(scores):
    assert metrics.summarize(np.float32(scores), np.float32([0, 0, 1, 1]))["auroc"] == 1.0


@pytest.mark.parametrize("seed", range(5))
def test_figures_agree_with_scikit_learn(seed, monkeypatch):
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


def test_within_problem_auroc_shows_a_model_that_only_knows_which_problems_are_hard():
    correct, problems = np.array([1, 1, 1, 0, 1, 0, 0, 0, 1, 1], bool), np.repeat([0, 1, 2], [4, 4, 2])
    scores = np.float32([1, 0, 2])[problems]
    assert metrics.auroc(scores, correct) > 0.8
    assert metrics.aurocs_within(scores, correct, problems) == [0.5, 0.5]


def test_a_bucket_that_is_empty_or_has_one_class_is_left_out():
    scores = [np.float32([1, 1, 0, 0, 5, 5]), np.float32([0, 0, 1])]
    buckets = metrics.by_position(scores, np.float32([1, 0]), starts=[2, 4, 8, 16])
    assert [(b.start, b.stop, b.tokens, b.figures["auroc"]) for b in buckets] == [(0, 2, 4, 1.0), (2, 4, 3, 0.0)]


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
