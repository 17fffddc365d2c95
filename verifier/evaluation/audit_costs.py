"""What a verifier is worth to an audited reward, from its `mse_ratio` alone. After arXiv 2506.07949.

A roll-out is judged with probability p and earns v + (y - v) / p; otherwise it earns v. With no verifier, v is the
mean label, whose `mse_ratio` is 1.
"""

import math
from typing import NamedTuple

AUDIT_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 20, 1 / 50, 1 / 200)
JUDGE_COSTS = (1, 3, 10, 30, 100, 1000)


class AtShare(NamedTuple):
    share: float
    variance: float
    variance_without: float
    calls_saved: float
    """The fraction, against an audit with no verifier that has the same variance. Negative if it needs more."""


class AtCost(NamedTuple):
    judge_cost: float
    """Of one judgement, in roll-outs."""
    best_share: float
    total_cost: float
    """Of roll-outs and judgements, as a fraction of what judging all costs for a mean reward that is as precise."""


def reward_variance(mse_ratio: float, share: float) -> float:
    """As a multiple of the label's variance."""
    return 1 + (1 / share - 1) * mse_ratio if mse_ratio else 1


def at_share(mse_ratio: float, share: float) -> AtShare:
    variance = reward_variance(mse_ratio, share)
    share_without = 1 / variance
    return AtShare(share, variance, reward_variance(1, share), 1 - share / share_without)


def at_cost(mse_ratio: float, judge_cost: float) -> AtCost:
    share = min(1, math.sqrt(mse_ratio / (1 - mse_ratio) / judge_cost)) if mse_ratio < 1 else 1
    cost_of_each = 1 + share * judge_cost
    return AtCost(judge_cost, share, cost_of_each * reward_variance(mse_ratio, share) / (1 + judge_cost))
