"""The accuracy of choosing among N of one problem's roll-outs, averaged over the subsets of size N.

Ties are split evenly.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from math import comb
from typing import NamedTuple

import numpy as np

NO_ANSWER = -1
MAX_SUBSETS = 13_000
"""Votes have no closed form. Up to this many subsets, which covers 16 roll-outs, all are counted; else a sample."""
_SAMPLED_SUBSETS = 2_000


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    problems: int


def best_of_n(scores: np.ndarray, correct: np.ndarray, n: int) -> float:
    """Exact: a score is the subset's highest if the subset lies within those at or below it, and not below."""
    _, level, counts = np.unique(scores, return_inverse=True, return_counts=True)
    within = [comb(count, n) / comb(len(scores), n) for count in [0, *np.cumsum(counts).tolist()]]
    return float(np.diff(within) @ (np.bincount(level, correct) / counts))


def pass_at_n(correct: np.ndarray, n: int) -> float:
    return 1 - comb(len(correct) - int(correct.sum()), n) / comb(len(correct), n)


def vote(answers: np.ndarray, weights: np.ndarray, correct: np.ndarray, n: int) -> float:
    """The answer with the most weight wins. A roll-out with no answer abstains; if all do, one is picked at random."""
    subsets = _subsets(len(answers), n)  # [subsets, roll-outs] of 0 and 1
    gives = answers[:, None] == np.unique(answers[answers != NO_ANSWER])  # [roll-outs, answers]
    voters, tally, right = (subsets @ (gives * x[:, None]) for x in (np.ones(len(answers)), weights, correct))
    winners = (voters > 0) & (tally >= tally.max(1, keepdims=True, initial=0) * (1 - 1e-12))
    won = (winners * right / np.maximum(voters, 1)).sum(1) / np.maximum(winners.sum(1), 1)
    return float(np.where(winners.any(1), won, subsets @ correct / n).mean())


def estimate(per_problem: Sequence[float]) -> Estimate:
    """The mean, with a 95% bootstrap interval over problems."""
    figures, counts = np.unique(np.round(per_problem, 6), return_counts=True)
    total = len(per_problem)
    means = np.random.default_rng(0).multinomial(total, counts / total, size=1000) @ figures / total
    mean = round(float(np.mean(per_problem)), 12)
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return Estimate(mean, min(low, mean), max(high, mean), total)


def sizes_to_try(group_sizes: Sequence[int]) -> list[int]:
    """Each N up to 8, the powers of two, and the largest group."""
    largest = max(group_sizes)
    return sorted({n for n in (*range(1, 9), *(2**i for i in range(largest.bit_length())), largest) if n <= largest})


@lru_cache(maxsize=64)
def _subsets(total: int, n: int) -> np.ndarray:
    if comb(total, n) <= MAX_SUBSETS:
        members = np.array(list(combinations(range(total), n)))
    else:
        members = np.random.default_rng(0).random((_SAMPLED_SUBSETS, total)).argsort(1)[:, :n]
    subsets = np.zeros((len(members), total))
    np.put_along_axis(subsets, members, 1, axis=1)
    return subsets
