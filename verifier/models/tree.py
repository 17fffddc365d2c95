"""A packed prefix tree as the model sees it, and the index arithmetic that each attention kernel needs."""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from verifier.models.split import Split
from verifier.runtime.hardware import upload
from verifier.runtime.ranks import ALONE, ContextGroup

TILE = 128
"""Neighbouring segments that fit in this many tokens share one masked call, as a call has a fixed cost."""
CHUNK = 64
"""The delta rule's kernels work on this many tokens at a time."""
_NO_TOKENS = np.empty(0, np.int64)


class KVCache(Protocol):
    def update(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """From a layer's keys and values at the active tokens, to those of the whole tree."""


class Block(NamedTuple):
    """A rectangle of the attention matrix. Without `causal` or a `mask`, each query sees each key."""

    queries: slice
    keys: slice | Tensor
    diagonal: bool = False
    causal: bool = False
    mask: Tensor | None = None


class Varlen(NamedTuple):
    """Each branch as one sequence of a varlen kernel, whose keys are its ancestors and then itself."""

    key_index: Tensor | None
    """None where the tree's keys are in that order already."""
    query_places: Tensor | None
    """Where the active tokens stand among the kernel's queries. None where they are all of them."""
    queries: int
    cu_queries: Tensor
    cu_keys: Tensor
    max_queries: int
    max_keys: int

    @property
    def lengths(self) -> tuple[Tensor, Tensor, int, int]:
        """In the order that the kernels take them."""
        return self.cu_queries, self.cu_keys, self.max_queries, self.max_keys


class Chain(NamedTuple):
    """A run of tokens with no fork but perhaps at its end."""

    start: int
    stop: int
    parent: int | None
    """The chain whose last token comes before it."""


class Level(NamedTuple):
    """Runs of tokens that a recurrence does in one call, longest first. Each goes on from one in the level before."""

    bounds: Tensor
    bounds_on_cpu: Tensor
    """Where each run starts among the level's tokens, and where the last one stops."""
    parents: Tensor | None


class Recurrence(NamedTuple):
    levels: list[Level]
    inputs: Tensor
    """The tokens of all levels, end to end."""
    outputs: Tensor
    """For each token, a place that it has among those."""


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
        context: ContextGroup = ALONE,
    ) -> None:
        self.tokens, self.positions, self.ends, self.device = tokens, positions, ends, device
        self.active = np.ones(len(tokens), bool) if active is None else active
        self.cache, self.split = cache, Split(len(tokens), context)
        self.rows = np.concatenate([[0], np.cumsum(self.active)])
        """For each token, how many queries come before it."""
        self._windowed: dict[int, list[Block]] = {}
        self._convolutions: dict[int, tuple[Tensor, Tensor]] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def to_device(self, array: np.ndarray | Tensor) -> Tensor:
        return upload(array, self.device)

    def narrowed(self, queries: np.ndarray) -> "Tree":
        """The same keys, with only these tokens active."""
        active = np.zeros(len(self), bool)
        active[queries] = True
        return Tree(self.tokens, self.positions, self.ends, self.device, active, self.cache)

    def split_over(self, context: ContextGroup) -> "Tree":
        """The same tree, of which each rank runs a part. Lone tokens are added if a rank would have none."""
        if context.size == 1:
            return self
        added = np.arange(len(self), context.size)
        tokens, positions = (np.pad(x, (0, len(added))) for x in (self.tokens, self.positions))
        return Tree(tokens, positions, np.concatenate([self.ends, added + 1]), self.device, context=context)

    def visible(self, start: int, stop: int, window: int | None = None) -> Tensor:
        """[query, key]: who attends to whom among the tokens from `start` to `stop`."""
        keys = torch.arange(start, stop, device=self.device)
        queries = self.to_device(start + np.flatnonzero(self.active[start:stop]))[:, None]
        visible = (keys <= queries) & (queries < self.to_device(self.ends[start:stop]))
        if window:  # A window counts depth along a path, and not packed indices.
            depths = self.to_device(self.positions)
            visible &= depths[keys] > depths[queries] - window
        return visible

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

    def blocks_within(self, window: int | None) -> list[Block]:
        """Under a window, each tile of queries is one masked block over the keys that any of them sees."""
        if not window:
            return self.blocks
        if window not in self._windowed:
            blocks = self._windowed[window] = []
            for start in range(0, len(self), 2 * TILE):
                stop = min(start + 2 * TILE, len(self))
                queries = start + np.flatnonzero(self.active[start:stop])[:, None]
                keys = np.flatnonzero(self.ends[:stop] > start)
                mask = (
                    (keys <= queries)
                    & (queries < self.ends[keys])
                    & (self.positions[keys] > self.positions[queries] - window)
                )
                if (seen := mask.any(0)).any():
                    blocks.append(
                        Block(
                            self._queries(start, stop),
                            self.to_device(keys[seen]),
                            True,
                            mask=self.to_device(mask[:, seen]),
                        )
                    )
        return self._windowed[window]

    @cached_property
    def chains(self) -> list[Chain]:
        starts = np.flatnonzero((np.diff(self.positions) != 1) | (np.diff(self.ends) != 0)) + 1
        chains: list[Chain] = []
        ending_at: dict[int, int] = {}  # In depth-first order, the latest chain to end at a depth is on this path.
        for start, stop in pairwise([0, *starts.tolist(), len(self)]):
            chains.append(Chain(start, stop, ending_at.get(int(self.positions[start]) - 1)))
            ending_at[int(self.positions[stop - 1])] = len(chains) - 1
        return chains

    @cached_property
    def recurrence(self) -> Recurrence:
        """A chain's state is handed to its children in the next level. Below a root, one that is shorter than a chunk
        is run again before each child instead, so that roll-outs which merely begin alike add no level."""
        forks = {chain.parent for chain in self.chains}
        runs: list[list[tuple[np.ndarray, int]]] = []  # by level: the tokens, and the parent in the level before
        handed_on: list[tuple[int, int, np.ndarray]] = []  # by chain: its children's level, parent and first tokens
        for number, chain in enumerate(self.chains):
            level, parent, before = (0, 0, _NO_TOKENS) if chain.parent is None else handed_on[chain.parent]
            tokens = np.concatenate([before, np.arange(chain.start, chain.stop)])
            if level and number in forks and len(tokens) < CHUNK:
                handed_on.append((level, parent, tokens))
                continue
            if level == len(runs):
                runs.append([])
            handed_on.append((level + 1, len(runs[level]), _NO_TOKENS))
            runs[level].append((tokens, parent))

        levels, laid_out, places = list[Level](), list[np.ndarray](), _NO_TOKENS
        for members in runs:
            order = np.argsort([-len(tokens) for tokens, _ in members], kind="stable")
            laid_out += [members[i][0] for i in order]
            bounds = torch.from_numpy(np.cumsum([0, *(len(members[i][0]) for i in order)]))
            parents = self.to_device(places[[members[i][1] for i in order]]) if levels else None
            levels.append(Level(self.to_device(bounds), bounds, parents))
            places = np.argsort(order)
        inputs = np.concatenate(laid_out)
        return Recurrence(levels, self.to_device(inputs), self.to_device(np.unique(inputs, return_index=True)[1]))

    def convolution_index(self, reach: int) -> tuple[Tensor, Tensor]:
        """The chains end to end, each after its `reach` predecessors; and where an unpadded convolution over that
        has each token's output. The index len(self) stands for what comes before a root."""
        if reach not in self._convolutions:
            parts: list[np.ndarray] = []
            for chain in self.chains:
                before = np.full(reach, len(self)) if chain.parent is None else parts[chain.parent]
                parts.append(np.concatenate([before[len(before) - reach :], np.arange(chain.start, chain.stop)]))
            shifts = np.repeat(reach * np.arange(len(parts)), [len(part) - reach for part in parts])
            self._convolutions[reach] = (
                self.to_device(np.concatenate(parts)),
                self.to_device(np.arange(len(self)) + shifts),
            )
        return self._convolutions[reach]

    @cached_property
    def branches(self) -> list[tuple[int, int]]:
        """Runs of tokens in which each is the child of the one before."""
        return list(pairwise([0, *(np.flatnonzero(np.diff(self.positions) != 1) + 1).tolist(), len(self)]))

    @cached_property
    def varlen(self) -> Varlen:
        """A branch's queries run from its first active token to its last, with the gaps filled in.

        A sequence for each active run would gather the ancestors again for each turn of an agent's trace.
        """
        path, paths, spans = np.empty(0, np.int64), [], []
        for start, stop in self.branches:
            path = np.concatenate([path[: self.positions[start]], np.arange(start, stop)])
            if len(active := start + np.flatnonzero(self.active[start:stop])):
                spans.append(np.arange(active[0], active[-1] + 1))
                paths.append(path[: self.positions[active[-1]] + 1])
        keys, real = np.concatenate(paths), self.active[np.concatenate(spans)]
        query_counts, key_counts = [0, *map(len, spans)], [0, *map(len, paths)]
        return Varlen(
            None if np.array_equal(keys, np.arange(len(self))) else self.to_device(keys),
            None if real.all() else self.to_device(np.flatnonzero(real)),
            len(real),
            self.to_device(np.cumsum(query_counts, dtype=np.int32)),
            self.to_device(np.cumsum(key_counts, dtype=np.int32)),
            max(query_counts),
            max(key_counts),
        )

    def _queries(self, start: int, stop: int) -> slice:
        return slice(int(self.rows[start]), int(self.rows[stop]))
