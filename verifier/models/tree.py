"""A packed prefix tree as the model sees it, and the index arithmetic that each attention kernel needs."""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

TILE = 128
"""Neighbouring segments that fit in this many tokens share one masked call, as a call has a fixed cost."""


class KVCache(Protocol):
    def update(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """From a layer's keys and values at the active tokens, to those of the whole tree."""


class Block(NamedTuple):
    """A rectangle of the attention matrix. Without `causal` or a `mask`, each query sees each key."""

    queries: slice
    keys: slice
    diagonal: bool = False
    causal: bool = False
    mask: Tensor | None = None


class Varlen(NamedTuple):
    """Each segment as one sequence of a varlen kernel, whose keys are its ancestors and then itself."""

    key_index: Tensor
    cu_queries: Tensor
    cu_keys: Tensor
    max_queries: int
    max_keys: int


class Tree:
    """Tokens in depth-first order. Token j's subtree is [j, ends[j]), so i attends to j if j <= i < ends[j].

    Every token is a key. `active` marks those that are queries too: all, less any that are cached or unread.
    """

    def __init__(
        self,
        tokens: np.ndarray,
        positions: np.ndarray,
        ends: np.ndarray,
        device: torch.device,
        active: np.ndarray | None = None,
        cache: KVCache | None = None,
    ) -> None:
        self.tokens, self.positions, self.ends, self.device = tokens, positions, ends, device
        self.active = np.ones(len(tokens), bool) if active is None else active
        self.cache = cache
        self.rows = np.concatenate([[0], np.cumsum(self.active)])
        """For each token, how many queries come before it."""

    def __len__(self) -> int:
        return len(self.tokens)

    def to_device(self, array: np.ndarray | Tensor) -> Tensor:
        tensor = torch.as_tensor(array)
        # From pinned memory the copy does not wait for the kernels that are already queued.
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)

    def narrowed(self, queries: np.ndarray) -> "Tree":
        """The same keys, with only these tokens active."""
        active = np.zeros(len(self), bool)
        active[queries] = True
        return Tree(self.tokens, self.positions, self.ends, self.device, active, self.cache)

    def visible(self, start: int, stop: int) -> Tensor:
        """[query, key]: who attends to whom among the tokens from `start` to `stop`."""
        keys = torch.arange(start, stop, device=self.device)
        queries = self.to_device(start + np.flatnonzero(self.active[start:stop]))[:, None]
        return (keys <= queries) & (queries < self.to_device(self.ends[start:stop]))

    @cached_property
    def segments(self) -> list[tuple[int, int]]:
        """Runs of tokens in which each is the child of the one before, and all are active or none is."""
        starts = np.flatnonzero((np.diff(self.positions) != 1) | np.diff(self.active)) + 1
        return list(pairwise([0, *starts.tolist(), len(self)]))

    @cached_property
    def blocks(self) -> list[Block]:
        """Rectangles that cover every visible pair once. Those on the diagonal come first."""
        tiles: list[tuple[int, int, bool]] = []
        for start, stop in self.segments:
            joins = bool(tiles) and stop - tiles[-1][0] <= TILE
            tiles.append((tiles.pop()[0] if joins else start, stop, not joins))

        diagonal, below = [], []
        for start, stop, one_segment in tiles:
            mask = None if one_segment else self.visible(start, stop)
            diagonal.append(Block(self._queries(start, stop), slice(start, stop), True, one_segment, mask))
            # Subtrees are contiguous, so keys with the same end are seen by one slice of the later queries.
            cuts = np.flatnonzero(np.diff(self.ends[start:stop])) + start + 1
            for first, last in pairwise([start, *cuts.tolist(), stop]):
                if self.ends[first] > stop:
                    below.append(Block(self._queries(stop, self.ends[first]), slice(first, last)))
        return [block for block in diagonal + below if block.queries.stop > block.queries.start]

    @cached_property
    def varlen(self) -> Varlen:
        path, paths, query_counts = np.empty(0, np.int64), [], [0]
        for start, stop in self.segments:
            path = np.concatenate([path[: self.positions[start]], np.arange(start, stop)])
            if self.active[start]:
                paths.append(path)
                query_counts.append(stop - start)
        key_counts = [0, *map(len, paths)]
        return Varlen(
            self.to_device(np.concatenate(paths)),
            self.to_device(np.cumsum(query_counts, dtype=np.int32)),
            self.to_device(np.cumsum(key_counts, dtype=np.int32)),
            max(query_counts),
            max(key_counts),
        )

    def _queries(self, start: int, stop: int) -> slice:
        return slice(int(self.rows[start]), int(self.rows[stop]))
