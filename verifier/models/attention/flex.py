"""Tree attention by FlexAttention, which gathers nothing and skips the tiles in which no query sees a key."""

from collections.abc import Callable
from functools import cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from verifier.models.tree import Tree

TILE = 128
_masks: WeakKeyDictionary[Tree, dict[int | None, BlockMask]] = WeakKeyDictionary()


def flex_tree_attention(q: Tensor, k: Tensor, v: Tensor, tree: Tree, scale: float, window: int | None = None) -> Tensor:
    masks = _masks.setdefault(tree, {})  # All layers share them.
    if window not in masks:
        masks[window] = block_mask(tree, window)
    operands = [F.pad(x, _padding(x.shape[2], before=(0, 0))).contiguous() for x in (q, k, v)]
    with torch._dynamo.config.patch(recompile_limit=64):  # Head shapes, autocast and grad modes each take a graph.
        out = _compiled()(*operands, block_mask=masks[window], scale=scale, enable_gqa=True)
    return out[:, :, : q.shape[2]]


def block_mask(tree: Tree, window: int | None) -> BlockMask:
    """From each tile's extremes, so that no array of tokens by tokens is made."""
    queries = np.flatnonzero(tree.active)
    queries = np.pad(queries, _padding(len(queries)), "edge")
    ends, depths = (np.pad(x, _padding(len(tree))) for x in (tree.ends, tree.positions))  # Nobody sees an end of 0.
    floors = depths[queries] - window if window else np.full(len(queries), -1)

    # Query i sees key j if j <= i, i < ends[j] and floors[i] < depths[j]. Each is `left < right` with these sides:
    some, every = np.ones((2, len(queries) // TILE, len(ends) // TILE), bool)
    for left, right in ((-queries - 1, -np.arange(len(ends))), (queries, ends), (floors, depths)):
        left, right = left.reshape(-1, 1, TILE), right.reshape(1, -1, TILE)
        some &= left.min(2) < right.max(2)
        every &= left.max(2) < right.min(2)

    def on_device(array: np.ndarray) -> Tensor:
        return tree.to_device(array.astype(np.int32))

    def listed(tiles: np.ndarray) -> tuple[Tensor, Tensor]:
        return on_device(tiles.sum(1))[None, None], on_device(np.argsort(~tiles, axis=1, kind="stable"))[None, None]

    token, end, depth, floor = map(on_device, (queries, ends, depths, floors))

    def visible(_batch: Tensor, _head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return (key <= token[row]) & (token[row] < end[key]) & (floor[row] < depth[key])

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), BLOCK_SIZE=TILE, mask_mod=visible)


def _padding(length: int, before: tuple[int, ...] = ()) -> tuple[int, ...]:
    """To whole tiles, and at least two, since a size of one would be compiled for separately."""
    return *before, 0, max(-length % TILE, 2 * TILE - length)


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
