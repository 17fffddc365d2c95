"""Keys, values and logits of sequences already scored, so that extending or forking one costs only its new tokens."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from verifier.data.batching.packing import Packed, common_prefix
from verifier.models.tree import Tree
from verifier.models.value_model import ValueModel
from verifier.runtime.hardware import upload

_NODE_OVERHEAD = 1024  # bytes of Python objects


@dataclass(eq=False)
class _Node:
    """A run of tokens, which hangs from some point of its parent's."""

    tokens: np.ndarray
    keys_values: Tensor
    """[layers, 2, tokens, width]"""
    logits: np.ndarray
    """NaN where nobody has read them."""
    parent: "_Node | None" = None
    branch: tuple[int, int] = (0, 0)
    """How many of the parent's tokens come before, and the first token here."""
    children: dict[tuple[int, int], "_Node"] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.keys_values.nbytes + self.tokens.nbytes + self.logits.nbytes + _NODE_OVERHEAD


@dataclass(frozen=True)
class _TreeCache:
    """The KV cache of one pass."""

    keys_values: Tensor
    """[layers, 2, tokens, width], filled in but for `rows`."""
    rows: Tensor

    def update(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        heads, dim = k.shape[1], k.shape[3]  # They may differ by layer.
        keys, values = self.keys_values[layer, :, :, : heads * dim].unflatten(2, (heads, dim))
        keys[self.rows], values[self.rows] = k[0].transpose(0, 1), v[0].transpose(0, 1)
        return keys.transpose(0, 1)[None], values.transpose(0, 1)[None]


class PrefixCache:
    """A trie that holds at most `capacity` bytes, and forgets the leaves that were used longest ago."""

    def __init__(self, model: ValueModel, device: torch.device, capacity: int) -> None:
        self._model, self._device, self._capacity = model, device, capacity
        assert model.backbone.cache_shape
        self._shape = model.backbone.cache_shape
        self._root = _Node(np.empty(0, np.int64), torch.empty(0), np.empty(0))
        self._by_age: OrderedDict[_Node, None] = OrderedDict()
        self.size = 0

    def logits(self, packed: Packed, read: np.ndarray) -> Tensor:
        """What the model gives on this tree at `read`, running it only on what is not remembered."""
        (layers, width), total = self._shape, len(packed.tokens)
        shape = layers, 2, total, width
        keys_values = torch.empty(shape, dtype=self._model.compute_dtype, device=self._device)
        logits = np.full((total, self._model.num_labels), np.nan, np.float32)
        active = ~self._recall(packed, keys_values, logits)
        unknown = np.unique(read[np.isnan(logits[read, 0])])
        active[unknown] = True

        if len(unknown):
            cache = _TreeCache(keys_values, upload(np.flatnonzero(active), self._device))
            tree = Tree(packed.tokens, packed.positions, packed.ends, self._device, active, cache)
            logits[unknown] = self._model(tree, unknown).cpu().numpy()
        self._remember(packed, keys_values, logits)
        return torch.from_numpy(logits[read])

    def clear(self) -> None:
        for node in self._by_age:
            node.parent = None  # With no cycle left, the tensors are freed at once.
        self._root.children.clear()
        self._by_age.clear()
        self.size = 0

    def _walk(self, ids: np.ndarray) -> list[tuple[_Node, slice]]:
        """The nodes along the longest known prefix of `ids`, each with the part of `ids` that it holds."""
        steps, node, depth, used = [], self._root, 0, 0
        while depth < len(ids) and (child := node.children.get((used, int(ids[depth])))):
            node, used = child, common_prefix(child.tokens, ids[depth:])
            steps.append((node, slice(depth, depth + used)))
            depth += used
        return steps

    def _recall(self, packed: Packed, keys_values: Tensor, logits: np.ndarray) -> np.ndarray:
        known, places, parts = np.zeros(len(packed.tokens), bool), [], []
        for path in packed.paths:
            for node, span in self._walk(packed.tokens[path]):
                if len(new := np.flatnonzero(~known[path[span]])):
                    in_node, in_tree = slice(int(new[0]), int(new[-1]) + 1), path[span][new]
                    logits[in_tree], known[in_tree] = node.logits[in_node], True
                    places.append(in_tree)
                    parts.append(node.keys_values[:, :, in_node])
        if parts:
            keys_values.index_copy_(2, upload(np.concatenate(places), self._device), torch.cat(parts, 2))
        return known

    def _remember(self, packed: Packed, keys_values: Tensor, logits: np.ndarray) -> None:
        depth_first = sorted(packed.paths, key=lambda path: path[-1])
        leaves = [self._insert(packed.tokens[path], path, keys_values, logits) for path in depth_first]
        while self.size > self._capacity:
            self._forget_oldest()
        # Those that stay get memory of their own, so that forgetting one frees it.
        if kept := [leaf for leaf in leaves if leaf and leaf in self._by_age]:
            joined = torch.cat([leaf.keys_values for leaf in kept], 2)
            copies = torch.ops.aten.split_with_sizes_copy(joined, [len(leaf.tokens) for leaf in kept], 2)
            for leaf, copy in zip(kept, copies, strict=True):
                leaf.keys_values = copy

    def _insert(self, ids: np.ndarray, path: np.ndarray, keys_values: Tensor, logits: np.ndarray) -> _Node | None:
        """The new leaf, if there is one. With paths in depth-first order, its tokens stand together in the tree."""
        steps, leaf = self._walk(ids), None
        for node, span in steps:
            node.logits[: span.stop - span.start] = logits[path[span]]
        nodes = [node for node, _ in steps]
        parent, span = steps[-1] if steps else (self._root, slice(0, 0))
        if len(rest := path[span.stop :]):
            branch, view = (span.stop - span.start, int(ids[span.stop])), keys_values[:, :, rest[0] : rest[-1] + 1]
            leaf = parent.children[branch] = _Node(ids[span.stop :].copy(), view, logits[rest], parent, branch)
            nodes.append(leaf)
            self.size += leaf.size
        for node in reversed(nodes):  # A parent is then younger than its children, so the oldest is a leaf.
            self._by_age[node] = None
            self._by_age.move_to_end(node)
        return leaf

    def _forget_oldest(self) -> None:
        leaf, _ = self._by_age.popitem(last=False)
        assert leaf.parent and not leaf.children
        del leaf.parent.children[leaf.branch]
        self.size -= leaf.size
