"""Dealing a batch to ranks by cost, and a rank's hand to micro-batches by size, from the index alone.

Every rank works out the same deal, and reads only its own tokens. An item is a row of roll-outs that must
stay together: one, or a pair.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from verifier.data.roll_outs import RollOuts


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


def deal(data: RollOuts, items: np.ndarray, ranks: int, budget: Budget) -> list[list[np.ndarray]]:
    """For each rank, its micro-batches: arrays of rows of `items`."""
    ordered = sorted(items.tolist(), key=min)
    pieces = _cut(data, ordered, budget, max_cost=np.inf)
    hands = _balance(pieces, ranks)
    # Smaller pieces balance better but share less: cut further only where the busiest rank gains.
    share = sum(piece.cost for piece in pieces) / ranks
    for max_cost in (share, share / 2, share / 4):
        if _busiest(hands) > 1.02 * share:
            hands = min(hands, _balance(_cut(data, ordered, budget, max_cost), ranks), key=_busiest)
    return [_fill(hand, budget) for hand in hands]


def _cut(data: RollOuts, ordered: list[list[int]], budget: Budget, max_cost: float) -> list[Piece]:
    def grown(piece: Piece, item: list[int]) -> Piece:
        tokens, cost, members = piece.tokens, piece.cost, [*piece.items[-1]] if piece.items else []
        for roll_out, length in zip(item, data.lengths(np.array(item)).tolist(), strict=True):
            shared = max((data.shared(*sorted((other, roll_out))) for other in members), default=0)
            tokens += length - shared
            cost += length - shared + budget.pair_cost * (length**2 - shared**2) / 2
            members.append(roll_out)
        return Piece([*piece.items, item], tokens, cost)

    pieces: list[Piece] = []
    for item in ordered:
        alone = grown(Piece([], 0, 0.0), item)
        if pieces:
            joined = grown(pieces[-1], item)
            shares = joined.tokens < pieces[-1].tokens + alone.tokens
            if shares and joined.cost <= max_cost and _fits(joined.tokens, len(joined.items) * len(item), budget):
                pieces[-1] = joined
                continue
        pieces.append(alone)
    return pieces


def _fits(tokens: int, roll_outs: int, budget: Budget) -> bool:
    return tokens <= budget.tokens and roll_outs <= (budget.roll_outs or roll_outs)


def _busiest(hands: list[list[Piece]]) -> float:
    return max(sum(piece.cost for piece in hand) for hand in hands)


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


def _fill(hand: list[Piece], budget: Budget) -> list[np.ndarray]:
    """First fit, largest first."""
    batches: list[list[list[int]]] = []
    sizes: list[int] = []
    for piece in sorted(hand, key=lambda piece: -piece.tokens):
        for i, batch in enumerate(batches):
            if _fits(sizes[i] + piece.tokens, (len(batch) + len(piece.items)) * len(batch[0]), budget):
                batch += piece.items
                sizes[i] += piece.tokens
                break
        else:
            batches.append(list(piece.items))
            sizes.append(piece.tokens)
    return [np.array(batch) for batch in batches]
