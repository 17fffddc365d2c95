"""The mean label of a choice among N of one problem's roll-outs, averaged over the subsets of size N.

Ties are split evenly.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations, islice
from math import comb
from typing import NamedTuple

import numpy as np

from verifier.grading.answer_groups import NO_ANSWER

MAX_SUBSETS = 13_000
"""Votes have no closed form. Up to this many subsets, which covers 16 roll-outs, all are counted; else a sample."""
RESAMPLES = 1_000
_SAMPLED_SUBSETS = 2_000
_CHUNK = 1 << 19  # subsets x roll-outs at a time


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    problems: int


def best_of_n(scores: np.ndarray, targets: np.ndarray, n: int) -> float:
    """Exact: a score is the subset's highest if the subset lies within those at or below it, and not below."""
    _, level, counts = np.unique(scores, return_inverse=True, return_counts=True)
    subsets = comb(len(scores), n)
    within = [comb(count, n) / subsets for count in [0, *np.cumsum(counts).tolist()]]
    return float(np.diff(within) @ (np.bincount(level, targets) / counts))


def vote(answers: np.ndarray, weights: np.ndarray, targets: np.ndarray, n: int) -> float:
    """The answer with the most weight wins. A roll-out with no answer abstains; if all do, one is picked at random."""
    names, ballots = np.unique(answers, return_inverse=True)
    accuracies = []
    for members in _subsets(len(answers), n):  # [subsets, n]
        cells = (ballots[members] + len(names) * np.arange(len(members))[:, None]).ravel()
        voters, tally, right = (  # [subsets, answers]
            np.bincount(cells, x, len(members) * len(names)).reshape(len(members), -1)[:, names != NO_ANSWER]
            for x in (None, weights[members].ravel(), targets[members].ravel())
        )
        winners = (voters > 0) & (tally >= tally.max(1, keepdims=True, initial=0) * (1 - 1e-12))
        won = (winners * right / np.maximum(voters, 1)).sum(1) / np.maximum(winners.sum(1), 1)
        accuracies.append(np.where(winners.any(1), won, targets[members].mean(1)))
    return float(np.concatenate(accuracies).mean())


def estimate(per_problem: Sequence[float], bounds: tuple[float, float] = (0, 1)) -> Estimate:
    """The mean, with a 95% interval over problems. `bounds` are the least and the most that a problem could give."""
    levels, counts = np.unique(np.round(per_problem, 6), return_counts=True)
    total = len(per_problem)
    means = np.random.default_rng(0).multinomial(total, counts / total, size=RESAMPLES) @ levels / total
    mean = round(float(np.mean(per_problem)), 12)
    return Estimate(mean, *interval(mean, means, total, bounds), total)


def interval(mean: float, resampled: np.ndarray, problems: int, bounds: tuple[float, float]) -> tuple[float, float]:
    """The bootstrap's 95% interval, widened for the kinds of problem that the sample may have missed.

    A bootstrap draws only what was seen, so 6 of 6 would look certain. But a sample of n misses a kind of problem
    that makes up q = 1 - 0.025^(1/n) of them one time in 40, and that kind may lie at either bound.
    """
    unseen = 1 - 0.025 ** (1 / problems)
    ends = [*np.quantile(resampled, [0.025, 0.975]).tolist(), *(mean + unseen * (x - mean) for x in bounds)]
    return min(mean, *ends), max(mean, *ends)


def usual_size(group_sizes: Sequence[int]) -> int:
    """The largest N that more than half of the problems have."""
    return sorted(group_sizes)[(len(group_sizes) - 1) // 2]


def sizes_to_try(group_sizes: Sequence[int]) -> list[int]:
    """Each N up to 8, the powers of two, the usual group and the largest."""
    largest = max(group_sizes)
    sizes = {*range(1, 9), *(2**i for i in range(largest.bit_length())), usual_size(group_sizes), largest}
    return sorted(n for n in sizes if n <= largest)


def _subsets(total: int, n: int) -> Iterator[np.ndarray]:
    """In chunks of [subsets, n]. Small groups come up for problem after problem, so theirs are kept."""
    return iter(_kept_subsets(total, n)) if total <= 256 else _make_subsets(total, n)


@lru_cache(maxsize=64)
def _kept_subsets(total: int, n: int) -> list[np.ndarray]:
    return list(_make_subsets(total, n))


def _make_subsets(total: int, n: int) -> Iterator[np.ndarray]:
    step = max(1, _CHUNK // total)
    if comb(total, n) <= MAX_SUBSETS:
        every = combinations(range(total), n)
        while chunk := list(islice(every, step)):
            yield np.array(chunk)
    else:
        rng = np.random.default_rng(0)
        for start in range(0, _SAMPLED_SUBSETS, step):
            yield rng.random((min(step, _SAMPLED_SUBSETS - start), total)).argpartition(n - 1)[:, :n].copy()
