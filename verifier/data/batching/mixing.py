"""Several data sets as one, of which each gets a set fraction of every batch."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache

import numpy as np

from verifier.data.batching.dataset import RollOuts
from verifier.data.batching.sampler import Batches


def mix(sources: Sequence[RollOuts]) -> RollOuts:
    """One source after another, each with rows and problems of its own."""

    def firsts(counts: list[int]) -> np.ndarray:
        return np.cumsum([0, *counts[:-1]])

    offsets = {name: firsts([x.index[name].max() + 1 for x in sources]) for name in ("row", "problem")}
    sizes = [len(source.index["row"]) for source in sources]
    index = {name: np.concatenate([source.index[name] for source in sources]) for name in sources[0].index}
    index |= {name: index[name] + np.repeat(first, sizes) for name, first in offsets.items()}
    selected = np.concatenate([source.selected + first for source, first in zip(sources, firsts(sizes), strict=True)])
    return replace(
        sources[0],
        tables=tuple(table for source in sources for table in source.tables),
        first_rows=tuple(offsets["row"].tolist()),
        index=index,
        selected=selected,
        source_sizes=tuple(map(len, sources)),
    )


class MixedSampler:
    """Each source's own batches make an endless stream, and a step takes the next items of each.

    How many a source has given by a step's end follows from the step's number, so there is still no state.
    """

    def __init__(self, samplers: Sequence[Batches], sizes: Sequence[int], weights: Sequence[float]) -> None:
        """`sizes`: the roll-outs of each source."""
        self._samplers, self._weights = samplers, list(map(Fraction, weights))
        self._first_places = np.cumsum([0, *sizes[:-1]])
        self._batch_of = lru_cache(2 * len(samplers))(lambda source, step: samplers[source].batch(step))
        self._items = len(self._batch_of(0, 1))
        self.steps_per_epoch = sum(x.steps_per_epoch for x, weight in zip(samplers, weights, strict=True) if weight)

    def batch(self, step: int) -> np.ndarray:
        spans = zip(self._given_by(step - 1), self._given_by(step), strict=True)
        return np.concatenate([self._stream(i, start, stop) for i, (start, stop) in enumerate(spans) if stop > start])

    def epochs(self, steps: int) -> list[float]:
        """How many times each source is seen in so many steps."""
        given = zip(self._given_by(steps), self._samplers, strict=True)
        return [items / self._items / sampler.steps_per_epoch for items, sampler in given]

    def _given_by(self, step: int) -> list[int]:
        """Each source takes its fraction of what those before it have left, so no count ever falls."""
        counts, left = [], step * self._items
        for source, weight in enumerate(self._weights):
            counts.append(left * weight // sum(self._weights[source:]) if weight else 0)
            left -= counts[-1]
        return counts

    def _stream(self, source: int, start: int, stop: int) -> np.ndarray:
        first, last = start // self._items, (stop - 1) // self._items
        items = np.concatenate([self._batch_of(source, step + 1) for step in range(first, last + 1)])
        return self._first_places[source] + items[start - first * self._items :][: stop - start]
