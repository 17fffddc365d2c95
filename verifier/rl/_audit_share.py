"""How many roll-outs an audit judges. The server's flags import this, so it needs no numpy."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from verifier.runtime.errors import UserError

Share = float | Sequence[float]
"""A fixed probability, or the least and the most between which it follows the verifier's error."""
SHARE = (0.125, 1.0)
MIN_VERDICTS, RECENT_VERDICTS, KEPT_VERDICTS = 20, 96, 512
MIN_VARIANCE = 0.125
"""Else a policy that is nearly always right, or wrong, would make any verifier look useless."""


def share_range(share: Share) -> tuple[float, float]:
    ends = list(share) if isinstance(share, Iterable) else [share]
    if len(ends) not in (1, 2) or isinstance(share, str) or not 0 < ends[0] <= ends[-1] <= 1:
        raise UserError(f"the audit share is a number, or the least and the most, above 0 and at most 1: not {share!r}")
    return float(ends[0]), float(ends[-1])


def error_ratio(values: Sequence[float], labels: Sequence[float]) -> float:
    """E(y - v)² / Var(y), from the latest verdicts. The share is its square.

    A hack grows in any dip of the share, so the error falls only as the mean of them all does. It rises sooner, once
    the recent errors pass that mean by a standard error.
    """
    if len(labels) < MIN_VERDICTS:
        return 0
    errors = [(y - v) ** 2 for v, y in zip(values, labels, strict=True)]
    recent = errors[-RECENT_VERDICTS:]
    error = max(fmean(errors), fmean(recent) - math.sqrt(_variance(recent) / len(recent)))
    return error / max(MIN_VARIANCE, _variance(labels))


def _variance(samples: Sequence[float]) -> float:
    return math.dist(samples, [fmean(samples)] * len(samples)) ** 2 / len(samples)
