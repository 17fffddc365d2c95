"""Context parallelism: a tree's tokens split over ranks, as in DeepSpeed-Ulysses (Jacobs et al., 2023).

A rank holds a run of the tokens. Where tokens meet, in attention or a delta net, the ranks exchange tokens for heads:
each then holds the whole tree for some heads, and runs the same kernel as one process would.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from verifier.runtime.ranks import ContextGroup


def even_slices(count: int, ranks: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise(count * rank // ranks for rank in range(ranks + 1))]


class Heads(NamedTuple):
    """The heads that each rank takes. A key head goes to every rank that has one of its query heads."""

    queries: list[slice]
    keys: list[slice]
    group: int
    """The query heads of one key head."""

    @classmethod
    def deal(cls, heads: int, key_heads: int, ranks: int) -> "Heads":
        queries, group = even_slices(heads, ranks), heads // key_heads
        return cls(queries, [slice(x.start // group, math.ceil(x.stop / group)) for x in queries], group)

    def uses(self, rank: int) -> list[int]:
        """For each of a rank's key heads, how many of its query heads read it."""
        queries = self.queries[rank]
        return np.unique(np.arange(queries.start, queries.stop) // self.group, return_counts=True)[1].tolist()

    def grouped(self, keys: Tensor, rank: int) -> Tensor:
        """Kernels want equal groups. Where a rank's are not, `keys` [tokens, heads, dim] gets a head for each query."""
        uses = self.uses(rank)
        if len(set(uses)) == 1:
            return keys
        return torch.cat([head.expand(-1, count, -1) for head, count in zip(keys.split(1, 1), uses, strict=True)], 1)


@dataclass(frozen=True)
class Split:
    """`tokens` tokens, in even runs over a group. In a group of one, each method returns what it is given."""

    tokens: int
    context: ContextGroup

    @property
    def rows(self) -> slice:
        """This rank's tokens."""
        return even_slices(self.tokens, self.context.size)[self.context.rank]

    def holds(self, tokens: np.ndarray) -> np.ndarray:
        return (self.rows.start <= tokens) & (tokens < self.rows.stop)

    def to_heads(self, x: Tensor, heads: list[slice]) -> Tensor:
        """From [this rank's tokens, heads, ...] to [tokens, this rank's heads, ...]."""
        if self.context.size == 1:
            return x
        parts = [x[:, part] for part in heads]
        shape = parts[self.context.rank].shape[1:]
        sent, received = [part.numel() for part in parts], [count * shape.numel() for count in self._counts]
        flat = _AllToAll.apply(torch.cat([part.flatten() for part in parts]), sent, received, self.context.group)
        return flat.view(self.tokens, *shape)

    def to_tokens(self, x: Tensor, heads: list[slice]) -> Tensor:
        """The inverse of `to_heads`, for `x` [tokens, this rank's heads, dim]."""
        if self.context.size == 1:
            return x
        rows, dim = self._counts[self.context.rank], x.shape[2]
        sent, received = [count * x.shape[1] * dim for count in self._counts], [rows * _size(h) * dim for h in heads]
        flat = _AllToAll.apply(x.flatten(), sent, received, self.context.group)
        return torch.cat([part.view(rows, -1, dim) for part in flat.split(received)], dim=1)

    def sum(self, x: Tensor) -> Tensor:
        """Over the group. Every rank must go on to the same loss, and each takes back the gradient of its own term."""
        return x if self.context.size == 1 else _Sum.apply(x, self.context.group)

    @property
    def _counts(self) -> list[int]:
        return [_size(part) for part in even_slices(self.tokens, self.context.size)]


def _size(part: slice) -> int:
    return part.stop - part.start


class _AllToAll(torch.autograd.Function):
    """Of flat tensors. `sent` and `received` count the numbers that go to each rank, and come from it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        out = x.new_empty(sum(received))
        dist.all_to_all_single(out, x.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        total = x.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
