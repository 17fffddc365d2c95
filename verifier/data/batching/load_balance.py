"""Load balancing: a batch goes to ranks by cost, and a rank's part to micro-batches by size, from the index alone.

Every rank works out the same assignment, and reads only its own tokens. An item is a row of roll-outs that must
stay together: one, or a pair.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from verifier.data.batching.dataset import RollOuts


@dataclass(frozen=True)
class Budget:
    tokens: int
    """Tree tokens in a micro-batch. An item that is longer gets one to itself."""
    roll_outs: int | None = None
    pair_cost: float = 0.0
    """What one query attending to one key costs, where the rest of a token's work costs 1."""
    keys: float = math.inf
    """Those that a GPU's kernel gathers for a micro-batch: each branch of the tree has its ancestors again."""


class Cluster(NamedTuple):
    """Items of one problem that go through the model together."""

    items: list[list[int]]
    tokens: float
    cost: float
    keys: float


def assign(data: RollOuts, items: np.ndarray, ranks: int, budget: Budget) -> list[list[np.ndarray]]:
    """For each rank, its micro-batches: arrays of rows of `items`."""
    ordered = sorted(items.tolist(), key=min)
    alone, added = _sizes(data, ordered, budget.pair_cost)
    clusters = _cut(ordered, alone, added, budget, max_cost=np.inf)
    by_rank = _balance(clusters, ranks)
    # Smaller clusters balance better but share less: cut further only where the busiest rank gains.
    even = sum(cluster.cost for cluster in clusters) / ranks
    for max_cost in (even, even / 2, even / 4):
        if _busiest(by_rank) > 1.02 * even:
            by_rank = min(by_rank, _balance(_cut(ordered, alone, added, budget, max_cost), ranks), key=_busiest)
    return [_fill(rank_clusters, budget) for rank_clusters in by_rank]


def _cut(
    ordered: list[list[int]], alone: np.ndarray, added: np.ndarray, budget: Budget, max_cost: float
) -> list[Cluster]:
    """Runs of items that share a prefix and fit. `alone` and `added` are each item's [tokens, cost, keys]."""
    shared, totals = alone[:, 0] - added[:, 0], np.cumsum(added, axis=0)
    clusters, start = [], 0
    while start < len(ordered):
        sizes = totals[start:] - totals[start] + alone[start]  # of the cluster, by where it ends
        count = 1
        while count < len(sizes) and shared[start + count]:
            tokens, cost, keys = sizes[count]
            if cost > max_cost or not _fits(tokens, keys, (count + 1) * len(ordered[0]), budget):
                links = shared[start + 1 : start + count + 1]  # Cut late, but where about the least is shared.
                count = 1 + int(np.flatnonzero(links <= 1.25 * links.min())[-1])
                break
            count += 1
        clusters.append(Cluster(ordered[start : start + count], *sizes[count - 1].tolist()))
        start += count
    return clusters


def _sizes(data: RollOuts, ordered: list[list[int]], pair_cost: float) -> tuple[np.ndarray, np.ndarray]:
    """[items, 3] twice: each item's tokens, cost and keys by itself, and what it adds to the item before."""

    def shared(roll_out: int, others: list[int]) -> int:
        return max((data.shared(min(other, roll_out), max(other, roll_out)) for other in others), default=0)

    within = np.array([[shared(member, item[:i]) for i, member in enumerate(item)] for item in ordered])
    before = np.array([[shared(member, previous) for member in item] for previous, item in pairwise([[], *ordered])])
    lengths = data.lengths(np.array(ordered))

    def size(known: np.ndarray, keys: np.ndarray) -> np.ndarray:
        cost = lengths - known + pair_cost * (lengths**2 - known**2) / 2
        return np.stack([lengths - known, cost, keys], axis=2).sum(1)

    extends = before == np.roll(lengths, 1, axis=0)  # It goes on where the one before ends, so it is no new branch.
    return size(within, lengths), size(np.maximum(within, before), lengths - before * extends)


def _fits(tokens: float, keys: float, roll_outs: int, budget: Budget) -> bool:
    return tokens <= budget.tokens and keys <= budget.keys and roll_outs <= (budget.roll_outs or roll_outs)


def _busiest(by_rank: list[list[Cluster]]) -> float:
    return max(sum(cluster.cost for cluster in rank_clusters) for rank_clusters in by_rank)


def _balance(clusters: list[Cluster], ranks: int) -> list[list[Cluster]]:
    """Costliest first to the idlest rank; then swaps that relieve the busiest, while any does."""
    costs = np.array([cluster.cost for cluster in clusters])
    owners, loads = np.zeros(len(clusters), int), np.zeros(ranks)
    for cluster in np.argsort(-costs, kind="stable"):
        owners[cluster] = loads.argmin()
        loads[owners[cluster]] += costs[cluster]

    while loads.max() > 1.005 * loads.mean():
        mine = np.flatnonzero(owners == loads.argmax())
        moved = costs[mine, None] - costs  # [mine, any]
        peak = np.maximum(loads.max() - moved, loads[owners] + moved)
        if peak.min() > 0.999 * loads.max():
            break
        row, other = divmod(int(peak.argmin()), len(clusters))
        owners[[mine[row], other]] = owners[[other, mine[row]]]
        loads = np.bincount(owners, costs, ranks).astype(float)
    return [[clusters[i] for i in np.flatnonzero(owners == rank)] for rank in range(ranks)]


def _fill(rank_clusters: list[Cluster], budget: Budget) -> list[np.ndarray]:
    """First fit, largest first."""
    batches: list[Cluster] = []
    for cluster in sorted(rank_clusters, key=lambda cluster: -cluster.tokens):
        for i, batch in enumerate(batches):
            tokens, keys = batch.tokens + cluster.tokens, batch.keys + cluster.keys
            if _fits(tokens, keys, (len(batch.items) + len(cluster.items)) * len(cluster.items[0]), budget):
                batches[i] = Cluster(batch.items + cluster.items, tokens, batch.cost + cluster.cost, keys)
                break
        else:
            batches.append(cluster)
    return [np.array(batch.items) for batch in batches]
