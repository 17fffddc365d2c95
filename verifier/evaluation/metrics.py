"""How well values predict outcomes. Scores are log-odds, or anything else that rises with the value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from verifier.evaluation.pairs import Pairs

CALIBRATION_BINS = 10
_CHUNK = 1 << 20  # Work on tokens goes in chunks, so that no fp64 copy of them all is made.


def auroc(scores: np.ndarray, targets: np.ndarray) -> float | None:
    """Of the pairs whose targets differ, the fraction ordered rightly, ties counting half. None if there is none."""
    if not _varies(targets):
        return None
    positives, negatives = scores[targets == targets.max()], scores[targets == targets.min()]
    if len(positives) + len(negatives) < len(scores):  # Two classes need less time and memory than fractions do.
        return Pairs(scores, targets).auroc(np.ones(len(scores), np.uint8))
    positives.sort()
    negatives.sort()
    twice_won = sum(
        int(np.searchsorted(negatives, positives[chunk], side).sum())
        for chunk in _chunks(len(positives))
        for side in ("left", "right")
    )
    return twice_won / (2 * len(positives) * len(negatives))


def by_problem(problems: np.ndarray) -> list[np.ndarray]:
    """The indices of each problem's roll-outs."""
    order = np.argsort(problems, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(problems[order])) + 1)


def aurocs_within(scores: np.ndarray, targets: np.ndarray, problems: np.ndarray) -> list[float]:
    """One AUROC for each problem whose targets differ."""
    found = (auroc(scores[members], targets[members]) for members in by_problem(problems))
    return [value for value in found if value is not None]


def mse_ratio(values: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None) -> float | None:
    """E(y - v)² / Var(y) for probabilities v: 0 if perfect, 1 for the best constant. None if the targets are equal."""
    targets = np.asarray(targets, np.float64)
    if not _varies(targets if weights is None else targets[weights > 0]):
        return None
    variance = np.average(np.square(targets - np.average(targets, weights=weights)), weights=weights)
    return float(np.average(np.square(targets - values), weights=weights) / variance)


def sigmoid(scores: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -scores.astype(np.float64)))


def logit(values: np.ndarray) -> np.ndarray:
    values = np.clip(values, 1e-300, np.nextafter(1, 0))
    return np.log(values) - np.log1p(-values)


def spearman(a: np.ndarray, b: np.ndarray) -> float | None:
    """The correlation of ranks. None if either side is constant."""
    if not np.ptp(a) or not np.ptp(b):
        return None
    ranks = [np.searchsorted(np.sort(x), x, "left") + np.searchsorted(np.sort(x), x, "right") for x in (a, b)]
    return float(np.corrcoef(np.array(ranks, float))[0, 1])


def calibration_bin(values: np.ndarray | float) -> np.ndarray:
    return np.minimum(np.multiply(values, CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)


def calibration_sums(values: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """[3, bins]: in equal bins of the value, the count, the sum of values and the sum of targets."""
    bins = calibration_bin(values)
    return np.array([np.bincount(bins, weights, CALIBRATION_BINS) for weights in (None, values, targets)])


def summarize(scores: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Metrics for log-odds against targets in [0, 1]. One that is undefined is left out.

    A target of 0.25 is a quarter of a success and three quarters of a failure, in accuracy, precision and recall.
    """
    count, predicted = len(scores), scores > 0
    hits, actual, claimed = (float(x.sum(dtype=np.float64)) for x in (targets[predicted], targets, predicted))
    calibration, squared_error, squared_target = np.zeros((3, CALIBRATION_BINS)), 0.0, 0.0
    for chunk in _chunks(count):
        values, wanted = sigmoid(scores[chunk]), targets[chunk].astype(np.float64)
        calibration += calibration_sums(values, wanted)
        squared_error += float(np.square(values - wanted).sum())
        squared_target += float(np.square(wanted).sum())
    _, mean_value, mean_target = calibration.sum(1) / count
    target_variance = squared_target / count - mean_target**2
    error_variance = squared_error / count - (mean_value - mean_target) ** 2
    metrics = {
        "auroc": auroc(scores, targets),
        "accuracy": 1 - (actual + claimed - 2 * hits) / count,
        "precision": hits / claimed if claimed else None,
        "recall": hits / actual if actual else None,
        "f1": 2 * hits / (actual + claimed) if actual + claimed else None,
        "brier": squared_error / count,
        "explained_variance": 1 - error_variance / target_variance if target_variance > 1e-12 else None,
        "calibration_error": np.abs(calibration[1] - calibration[2]).sum() / count,
    }
    return {name: float(value) for name, value in metrics.items() if value is not None}


def fit_temperature(scores: Sequence[np.ndarray], targets: np.ndarray) -> float | None:
    """The divisor of the log-odds, from 0.1 to 10, with the least cross-entropy.

    Each roll-out counts alike, as in training: by 64 evenly spaced tokens. None with only one outcome, or where the
    values part the outcomes so well that sharper is always better, which would round them all to 0 and 1.
    """
    if not np.ptp(targets):
        return None
    odds = np.stack([row[np.linspace(0, len(row) - 1, 64).round().astype(int)] for row in scores])
    low, high = 0.1, 10.0
    for _ in range(24):  # The loss is convex in 1 / temperature, so its slope changes sign once.
        middle = (low * high) ** 0.5
        too_sure = (odds * (sigmoid(odds / middle) - targets[:, None])).sum() > 0
        low, high = (middle, high) if too_sure else (low, middle)
    return low if low > 0.1 else None


@dataclass(frozen=True)
class Bucket:
    """The tokens from `start` up to `stop`, counted from each roll-out's first."""

    start: int
    stop: int
    tokens: int
    metrics: dict[str, float]


def bucket_edges(lengths: Sequence[int], starts: Sequence[int] = ()) -> list[int]:
    """Edges that cover the longest roll-out. By default they double, from about an eighth of the median length."""
    longest = max(lengths)
    if not starts:
        width = 1 << max(0, int(np.median(lengths)).bit_length() - 3)
        starts = [width << i for i in range((longest - 1).bit_length() + 1)]
    edges = sorted({0, *starts})
    beyond = [edge for edge in edges if edge >= longest]
    return [edge for edge in edges if edge < longest] + [beyond[0] if beyond else longest]


def by_position(scores: Sequence[np.ndarray], targets: np.ndarray, starts: Sequence[int] = ()) -> list[Bucket]:
    """Metrics for each bucket whose targets differ, from each roll-out's token scores and its target."""
    buckets = []
    for start, stop in pairwise(bucket_edges([len(row) for row in scores], starts)):
        inside = [row[start:stop] for row in scores]
        counts = [len(row) for row in inside]
        metrics = summarize(np.concatenate(inside), np.repeat(targets, counts))
        if "auroc" in metrics:
            buckets.append(Bucket(start, stop, sum(counts), metrics))
    return buckets


def _varies(targets: np.ndarray) -> bool:
    return len(targets) > 0 and targets.min() != targets.max()


def _chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, count, _CHUNK))
