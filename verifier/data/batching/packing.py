"""Sequences as one prefix tree: no padding, and a prefix that several share stands once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Packed(NamedTuple):
    tokens: np.ndarray
    """In depth-first order."""
    positions: np.ndarray
    """Each token's depth."""
    ends: np.ndarray
    """Where each token's subtree ends."""
    paths: list[np.ndarray]
    """For each sequence, in the order given, the index of each of its tokens."""


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


def prefix_order(sequences: Sequence[np.ndarray]) -> list[int]:
    """An order in which the sequences that share any prefix stand together. They must have one dtype."""
    return sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes())


def pack(sequences: Sequence[np.ndarray], share: bool = True) -> Packed:
    """Without `share`, each sequence is a tree of its own."""
    sequences = [np.asarray(sequence, np.int64) for sequence in sequences]
    previous = path = np.empty(0, np.int64)
    tokens, positions, paths = [], [], [path] * len(sequences)
    ends = np.empty(sum(map(len, sequences)), np.int64)
    size = 0
    for i in prefix_order(sequences):
        shared = common_prefix(previous, sequences[i]) if share else 0
        previous, new = sequences[i], sequences[i][shared:]
        ends[path[shared:]] = size  # No later sequence passes through these.
        path = paths[i] = np.concatenate([path[:shared], np.arange(size, size + len(new))])
        tokens.append(new)
        positions.append(np.arange(shared, len(previous)))
        size += len(new)
    ends[path] = size
    return Packed(np.concatenate(tokens), np.concatenate(positions), ends[:size], paths)
