"""A packed prefix tree as the model sees it, and the index arithmetic that each attention kernel needs."""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

TILE = 128
"""Neighbouring segments that fit in this many tokens share one masked call, as a call has a fixed cost."""


class Block(NamedTuple):
    """A rectangle of the attention matrix. Without `causal` or a `mask`, each query sees each key."""

    queries: slice
    keys: slice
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

    A segment is a run of tokens in which each is the child of the one before.
    """

    def __init__(self, tokens: np.ndarray, positions: np.ndarray, ends: np.ndarray, device: torch.device) -> None:
        self.tokens, self.positions, self.ends, self.device = tokens, positions, ends, device

    def __len__(self) -> int:
        return len(self.tokens)

    def to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        # From pinned memory the copy does not wait for the kernels that are already queued.
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)

    def visible(self, start: int, stop: int) -> Tensor:
        """[query, key]: who attends to whom among the tokens from `start` to `stop`."""
        index = torch.arange(start, stop, device=self.device)
        return (index <= index[:, None]) & (index[:, None] < self.to_device(self.ends[start:stop]))

    @cached_property
    def segments(self) -> list[tuple[int, int]]:
        starts = np.flatnonzero(np.diff(self.positions) != 1) + 1
        return list(pairwise([0, *starts.tolist(), len(self)]))

    @cached_property
    def blocks(self) -> list[Block]:
        """Rectangles that cover every visible pair once. Those on the diagonal come first."""
        tiles: list[Block] = []
        for start, stop in self.segments:
            if tiles and stop - tiles[-1].keys.start <= TILE:
                span = slice(tiles.pop().keys.start, stop)
                tiles.append(Block(span, span))
            else:
                tiles.append(Block(slice(start, stop), slice(start, stop), causal=True))

        diagonal, below = [], []
        for tile in tiles:
            start, stop = tile.keys.start, tile.keys.stop
            diagonal.append(tile if tile.causal else tile._replace(mask=self.visible(start, stop)))
            # Subtrees are contiguous, so keys with the same end are seen by one slice of the later queries.
            cuts = np.flatnonzero(np.diff(self.ends[start:stop])) + start + 1
            for first, last in pairwise([start, *cuts.tolist(), stop]):
                if self.ends[first] > stop:
                    below.append(Block(slice(stop, int(self.ends[first])), slice(first, last)))
        return diagonal + below

    @cached_property
    def varlen(self) -> Varlen:
        paths = [np.empty(0, np.int64)]
        for start, stop in self.segments:
            paths.append(np.concatenate([paths[-1][: self.positions[start]], np.arange(start, stop)]))
        query_counts = [0] + [stop - start for start, stop in self.segments]
        key_counts = [len(path) for path in paths]
        return Varlen(
            self.to_device(np.concatenate(paths)),
            self.to_device(np.cumsum(query_counts, dtype=np.int32)),
            self.to_device(np.cumsum(key_counts, dtype=np.int32)),
            max(query_counts),
            max(key_counts),
        )
