"""How good the policy and the verifier are now, from the latest verdicts, with 95% intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from verifier.evaluation.pairs import Pairs

_ESTIMATES = {
    "true_accuracy": "The mean label of the latest judged roll-outs.",
    "overestimate": "Their mean value less their mean label.",
    "auroc": "Of their values against their labels.",
    "mse_ratio": "Their values' mean squared error over their labels' variance. At 1 a constant does as well.",
}
METRICS = {
    "share": "The probability with which a roll-out is now judged.",
    "judged": "Roll-outs that the judge has labelled.",
    "failures": "Roll-outs on which the judge gave no verdict.",
    "window": "How many of the latest judged roll-outs the estimates are of.",
    **_ESTIMATES,
    **{f"{name}_{end}": f"The {end} end of {name}'s 95% interval." for name in _ESTIMATES for end in ("low", "high")},
}
MIN_WINDOW, USUAL_WINDOW, RECENT_STEPS = 32, 128, 8
MIN_FOR_MSE_RATIO = 20
MIN_OF_EACH_FOR_AUROC = 10
_Z = 1.96

Estimate = tuple[float, float, float]
"""With the low and the high end of its interval."""


class Verdict(NamedTuple):
    value: float
    given: float
    """By the judge, on its own scale."""
    label: float
    """The same, from 0 to 1."""
    p: float
    step: int | None = None


def present(latest: Sequence[Verdict], newest: int, judged: int) -> Sequence[Verdict]:
    """Those of the `latest` verdicts that speak for the policy as it is now. The last call gave `newest` of them.

    Not every stack names its steps, but a policy changes fastest early on, so they are at most `judged` / 4.
    """
    now = latest[-1].step
    recent = sum(now is None or x.step is None or now - x.step < RECENT_STEPS for x in latest)
    return latest[-max(MIN_WINDOW, newest, min(USUAL_WINDOW, recent, judged // 4)) :]


def window_metrics(verdicts: Sequence[Verdict]) -> dict[str, float]:
    """Each verdict stands for 1 / p roll-outs. A metric for which they are too few is left out."""
    values, labels, weights = np.array([(x.value, x.label, 1 / x.p) for x in verdicts]).T
    weights /= weights.sum()
    estimates = {
        "true_accuracy": _proportion(np.average(labels, weights=weights), _effective_count(weights)),
        "overestimate": _mean(values - labels, weights),
        "auroc": _auroc(values, labels >= 0.5, weights),
        "mse_ratio": _mse_ratio(values, labels, weights),
    }
    metrics: dict[str, float] = {"window": len(verdicts)}
    for name, estimate in estimates.items():
        if estimate:
            metrics[name], metrics[f"{name}_low"], metrics[f"{name}_high"] = map(float, estimate)
    return {name: number for name, number in metrics.items() if math.isfinite(number)}


def _effective_count(weights: np.ndarray) -> float:
    """How many equal weights would give as precise a mean."""
    return weights.sum() ** 2 / (weights @ weights)


def _mean(samples: np.ndarray, weights: np.ndarray) -> Estimate:
    mean, count = weights @ samples, len(samples)
    variance = np.square(weights * (samples - mean)).sum() * count / (count - 1) if count > 1 else math.inf
    return mean, mean - _Z * math.sqrt(variance), mean + _Z * math.sqrt(variance)


def _proportion(mean: float, count: float) -> Estimate:
    """Wilson's interval, which keeps its width at 0 and at 1."""
    centre = (mean * count + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(mean * (1 - mean) * count + _Z**2 / 4) / (count + _Z**2)
    return mean, max(0, centre - half), min(1, centre + half)


def _auroc(values: np.ndarray, right: np.ndarray, weights: np.ndarray) -> Estimate | None:
    """Its variance is at most that of a proportion over the rarer class."""
    if min(right.sum(), (~right).sum()) < MIN_OF_EACH_FOR_AUROC:
        return None
    area = Pairs(values, right).auroc(np.ceil(weights * 2**30).astype(np.int64))  # It takes whole numbers.
    return None if area is None else _proportion(area, min(map(_effective_count, (weights[right], weights[~right]))))


def _mse_ratio(values: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Estimate | None:
    """E(y - v)² / Var(y). The interval is the delta method's for a ratio of means."""
    if len(labels) < MIN_FOR_MSE_RATIO or labels.min() == labels.max():
        return None
    errors, deviations = np.square(labels - values), np.square(labels - weights @ labels)
    variance = weights @ deviations
    ratio = weights @ errors / variance
    _, low, high = _mean((errors - ratio * deviations) / variance, weights)
    return ratio, max(0, ratio + low), ratio + high
