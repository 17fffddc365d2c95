"""A roll-out as the model reads it, in training and in scoring."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np


class Span(NamedTuple):
    """The tokens from `start` up to `stop`, which all have this label. In scoring it is NaN."""

    start: int
    stop: int
    label: float = math.nan


@dataclass(frozen=True, eq=False)
class Example:
    ids: np.ndarray
    """The roll-in and then the roll-out."""
    start: int
    """Where the roll-out begins."""
    spans: tuple[Span, ...]
    """The tokens that carry loss, in order."""
    problem: int = 0
    truncated: bool = False

    @classmethod
    def of(cls, ids: np.ndarray, start: int, label: float = math.nan, problem: int = 0) -> "Example":
        """One label for the whole roll-out."""
        return cls(ids, start, (Span(start, len(ids), label),), problem)

    @property
    def labelled(self) -> np.ndarray:
        """The position of each token that carries loss."""
        return np.concatenate([np.arange(span.start, span.stop) for span in self.spans])

    @property
    def labels(self) -> np.ndarray:
        """Parallel to `labelled`."""
        return np.concatenate([np.full(span.stop - span.start, span.label, np.float32) for span in self.spans])

    def cut(self, length: int) -> "Example":
        if len(self.ids) <= length:
            return self
        spans = tuple(span._replace(stop=min(span.stop, length)) for span in self.spans if span.start < length)
        return replace(self, ids=self.ids[:length], spans=spans, truncated=True)
