"""Load balancing: a batch goes to ranks by cost, and a rank's part to micro-batches by size, from the index alone.

Every rank works out the same assignment, and reads only its own tokens. An item is a row of roll-outs that must
stay together: one, or a pair.
"""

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


class Piece(NamedTuple):
    """Items of one problem that go through the model together."""

    items: list[list[int]]
    tokens: int
    cost: float


def assign(data: RollOuts, items: np.ndarray, ranks: int, budget: Budget) -> list[list[np.ndarray]]:
    """For each rank, its micro-batches: arrays of rows of `items`."""
    ordered = sorted(items.tolist(), key=min)
    alone, added = _sizes(data, ordered, budget.pair_cost)
    pieces = _cut(ordered, alone, added, budget, max_cost=np.inf)
    by_rank = _balance(pieces, ranks)
    # Smaller pieces balance better but share less: cut further only where the busiest rank gains.
    share = sum(piece.cost for piece in pieces) / ranks
    for max_cost in (share, share / 2, share / 4):
        if _busiest(by_rank) > 1.02 * share:
            by_rank = min(by_rank, _balance(_cut(ordered, alone, added, budget, max_cost), ranks), key=_busiest)
    return [_fill(rank_pieces, budget) for rank_pieces in by_rank]


def _cut(
    ordered: list[list[int]], alone: np.ndarray, added: np.ndarray, budget: Budget, max_cost: float
) -> list[Piece]:
    """Runs of items that share a prefix and fit. `alone` and `added` are each item's [tokens, cost]."""
    shared, totals = alone[:, 0] - added[:, 0], np.cumsum(added, axis=0)
    pieces, start = [], 0
    while start < len(ordered):
        sizes = totals[start:] - totals[start] + alone[start]  # of the piece, by where it ends
        count = 1
        while count < len(sizes) and shared[start + count]:
            if sizes[count, 1] > max_cost or not _fits(sizes[count, 0], (count + 1) * len(ordered[0]), budget):
                links = shared[start + 1 : start + count + 1]  # Cut late, but where about the least is shared.
                count = 1 + int(np.flatnonzero(links <= 1.25 * links.min())[-1])
                break
            count += 1
        pieces.append(Piece(ordered[start : start + count], int(sizes[count - 1, 0]), float(sizes[count - 1, 1])))
        start += count
    return pieces


def _sizes(data: RollOuts, ordered: list[list[int]], pair_cost: float) -> tuple[np.ndarray, np.ndarray]:
    """[items, 2] twice: each item's tokens and cost by itself, and what it adds to the item before."""

    def shared(roll_out: int, others: list[int]) -> int:
        return max((data.shared(min(other, roll_out), max(other, roll_out)) for other in others), default=0)

    within = np.array([[shared(member, item[:i]) for i, member in enumerate(item)] for item in ordered])
    before = np.array([[shared(member, previous) for member in item] for previous, item in pairwise([[], *ordered])])
    lengths = data.lengths(np.array(ordered))

    def size(known: np.ndarray) -> np.ndarray:
        return np.stack([lengths - known, lengths - known + pair_cost * (lengths**2 - known**2) / 2], axis=2).sum(1)

    return size(within), size(np.maximum(within, before))


def _fits(tokens: int, roll_outs: int, budget: Budget) -> bool:
    return tokens <= budget.tokens and roll_outs <= (budget.roll_outs or roll_outs)


def _busiest(by_rank: list[list[Piece]]) -> float:
    return max(sum(piece.cost for piece in rank_pieces) for rank_pieces in by_rank)


def _balance(pieces: list[Piece], ranks: int) -> list[list[Piece]]:
    """Costliest first to the idlest rank; then swaps that relieve the busiest, while any does."""
    costs = np.array([piece.cost for piece in pieces])
    owners, loads = np.zeros(len(pieces), int), np.zeros(ranks)
    for piece in np.argsort(-costs, kind="stable"):
        owners[piece] = loads.argmin()
        loads[owners[piece]] += costs[piece]

    while loads.max() > 1.005 * loads.mean():
        mine = np.flatnonzero(owners == loads.argmax())
        moved = costs[mine, None] - costs  # [mine, any]
        peak = np.maximum(loads.max() - moved, loads[owners] + moved)
        if peak.min() > 0.999 * loads.max():
            break
        row, other = divmod(int(peak.argmin()), len(pieces))
        owners[[mine[row], other]] = owners[[other, mine[row]]]
        loads = np.bincount(owners, costs, ranks).astype(float)
    return [[pieces[i] for i in np.flatnonzero(owners == rank)] for rank in range(ranks)]


def _fill(rank_pieces: list[Piece], budget: Budget) -> list[np.ndarray]:
    """First fit, largest first."""
    batches: list[list[list[int]]] = []
    sizes: list[int] = []
    for piece in sorted(rank_pieces, key=lambda piece: -piece.tokens):
        for i, batch in enumerate(batches):
            if _fits(sizes[i] + piece.tokens, (len(batch) + len(piece.items)) * len(batch[0]), budget):
                batch += piece.items
                sizes[i] += piece.tokens
                break
        else:
            batches.append(list(piece.items))
            sizes.append(piece.tokens)
    return [np.array(batch) for batch in batches]
