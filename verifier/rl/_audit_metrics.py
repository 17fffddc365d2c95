"""How good the verifier is on the latest judged roll-outs, with 95% intervals."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from verifier.evaluation.metrics import auroc

_ESTIMATES = {
    "true_accuracy": "The mean label of the latest judged roll-outs.",
    "overestimate": "Their mean value less their mean label.",
    "auroc": "Of their values against their labels.",
    "mse_ratio": "Their values' mean squared error over their labels' variance. At 1 a constant does as well.",
}
METRICS = {
    "judged": "Roll-outs that the judge has labelled.",
    "failures": "Roll-outs on which the judge gave no verdict.",
    "window": "How many of the latest judged roll-outs the estimates are of.",
    **_ESTIMATES,
    **{f"{name}_{end}": f"The {end} end of {name}'s 95% interval." for name in _ESTIMATES for end in ("low", "high")},
}
MIN_FOR_MSE_RATIO = 20
MIN_OF_EACH_FOR_AUROC = 10
_Z = 1.96

Estimate = tuple[float, float, float]
"""With the low and the high end of its interval."""


def window_metrics(judged: Sequence[tuple[float, float]]) -> dict[str, float]:
    """From (value, label) pairs. A metric for which they are too few is left out."""
    values, labels = zip(*judged, strict=True)
    are_chances = 0 <= min(labels) <= max(labels) <= 1
    estimates = {
        "true_accuracy": _proportion(fmean(labels), len(labels)) if are_chances else _mean(labels),
        "overestimate": _mean([v - y for v, y in judged]),
        "auroc": _auroc(values, labels),
        "mse_ratio": _mse_ratio(values, labels),
    }
    metrics: dict[str, float] = {"window": len(judged)}
    for name, estimate in estimates.items():
        if estimate:
            metrics[name], metrics[f"{name}_low"], metrics[f"{name}_high"] = estimate
    return {name: number for name, number in metrics.items() if math.isfinite(number)}


def _mean(samples: Sequence[float]) -> Estimate:
    mean, count = fmean(samples), len(samples)
    standard_error = math.dist(samples, [mean] * count) / math.sqrt(count * (count - 1)) if count > 1 else math.inf
    return mean, mean - _Z * standard_error, mean + _Z * standard_error


def _proportion(mean: float, count: int) -> Estimate:
    """Wilson's interval, which keeps its width at 0 and at 1."""
    centre = (mean * count + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(mean * (1 - mean) * count + _Z**2 / 4) / (count + _Z**2)
    return mean, max(0, centre - half), min(1, centre + half)


def _auroc(values: Sequence[float], labels: Sequence[float]) -> Estimate | None:
    """Its variance is at most that of a proportion over the rarer class."""
    right = np.array(labels) >= 0.5
    rarer = int(min(right.sum(), (~right).sum()))
    area = auroc(np.array(values), right) if rarer >= MIN_OF_EACH_FOR_AUROC else None
    return None if area is None else _proportion(area, rarer)


def _mse_ratio(values: Sequence[float], labels: Sequence[float]) -> Estimate | None:
    """E(y - v)² / Var(y). The interval is the delta method's for a ratio of means."""
    if len(labels) < MIN_FOR_MSE_RATIO or min(labels) == max(labels):
        return None
    mean = fmean(labels)
    errors = [(y - v) ** 2 for v, y in zip(values, labels, strict=True)]
    deviations = [(y - mean) ** 2 for y in labels]
    variance = fmean(deviations)
    ratio = fmean(errors) / variance
    _, low, high = _mean([(e - ratio * d) / variance for e, d in zip(errors, deviations, strict=True)])
    return ratio, max(0, ratio + low), ratio + high
