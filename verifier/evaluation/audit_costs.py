"""What a verifier is worth to an audited reward, from its `mse_ratio` alone. After arXiv 2506.07949.

A roll-out is judged with probability p and earns v + (y - v) / p; otherwise it earns v. With no verifier, v is the
mean label, whose `mse_ratio` is 1.
"""

import math

AUDIT_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 20, 1 / 50, 1 / 200)
JUDGE_COSTS = (1, 3, 10, 30, 100, 1000)
"""Of one judgement, in roll-outs."""


def noise(mse_ratio: float, p: float) -> float:
    """The reward's variance, as a multiple of the label's."""
    return 1 + (1 / p - 1) * mse_ratio if mse_ratio else 1


def calls_saved(mse_ratio: float, p: float) -> float:
    """The fraction, against an audit with no verifier that has the same noise. Negative if it needs more."""
    return (1 - p) * (1 - mse_ratio)


def cheapest_audit(mse_ratio: float, judge_cost: float) -> tuple[float, float]:
    """Its p, and its cost as a fraction of what judging all costs for a mean reward that is as precise."""
    p = min(1, math.sqrt(mse_ratio / (1 - mse_ratio) / judge_cost)) if mse_ratio < 1 else 1
    return p, noise(mse_ratio, p) * (1 + p * judge_cost) / (1 + judge_cost)
