"""AUROC for any targets, with each roll-out counted any number of times, in O(n log n) and without listing pairs."""

import numpy as np


class Pairs:
    """The pairs whose targets differ. They are sorted once, so that a bootstrap can weigh them again and again."""

    def __init__(self, scores: np.ndarray, targets: np.ndarray) -> None:
        levels = np.unique(targets)
        ranks = np.searchsorted(levels, targets).astype(np.min_scalar_type(len(levels)))
        # Among equal scores the ranks fall, so a rank rises along this order only where the score does too.
        self._order = np.lexsort((len(levels) - ranks, scores))
        self._ranks = ranks[self._order]
        self._new_score = _run_starts(scores[self._order])
        self._new_score_or_target = self._new_score | _run_starts(self._ranks)

    def auroc(self, counts: np.ndarray) -> float | None:
        """The fraction that the scores order rightly, ties counting half. None if there is no pair."""
        counts = counts[self._order]
        by_target = np.bincount(self._ranks, counts)
        pairs = by_target @ (by_target.sum() - by_target) / 2
        if not pairs:
            return None
        tied = _pairs_in_runs(counts, self._new_score) - _pairs_in_runs(counts, self._new_score_or_target)
        return float((_rising_pairs(self._ranks, counts) + tied / 2) / pairs)


def _rising_pairs(ranks: np.ndarray, counts: np.ndarray) -> int:
    """How many pairs have the lower rank first. Each is found at the highest bit in which its ranks differ."""
    total = 0
    for bit in reversed(range(int(ranks.max()).bit_length())):
        high = ((ranks >> bit) & 1).astype(bool)
        low_counts = counts * ~high
        low_before = np.cumsum(low_counts, dtype=np.int64) - low_counts
        # Ranks that agree above this bit are one run, still in their first order. Count from the run's start.
        low_before -= np.maximum.accumulate(low_before * _run_starts(ranks >> (bit + 1)))
        total += int(low_before[high] @ counts[high])
        ranks, counts = (np.concatenate([x[~high], x[high]]) for x in (ranks, counts))
    return total


def _pairs_in_runs(counts: np.ndarray, starts: np.ndarray) -> int:
    sizes = np.add.reduceat(counts, np.flatnonzero(starts), dtype=np.int64)
    return int(sizes @ (sizes - 1)) // 2


def _run_starts(keys: np.ndarray) -> np.ndarray:
    return np.concatenate([[True], keys[1:] != keys[:-1]])
