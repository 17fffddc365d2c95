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
    """The tokens that have a label, in order: those that the policy wrote, or each step's last."""
    problem: int = 0
    truncated: bool = False
    stepwise: bool = False
    """Each span is a step's last token."""
    offsets: np.ndarray | None = None
    """[roll-out tokens, 2]: each one's characters in a text completion, where that was asked for."""

    @classmethod
    def of(cls, ids: np.ndarray, start: int, label: float = math.nan, problem: int = 0) -> "Example":
        """One label for the whole roll-out."""
        return cls(ids, start, (Span(start, len(ids), label),), problem)

    @property
    def is_plain(self) -> bool:
        """One label is on the whole roll-out."""
        return not self.stepwise and [span[:2] for span in self.spans] == [(self.start, len(self.ids))]

    @property
    def labelled(self) -> np.ndarray:
        """The position of each token that carries loss."""
        return np.concatenate([np.arange(0), *(np.arange(span.start, span.stop) for span in self.spans)])

    @property
    def labels(self) -> np.ndarray:
        """Parallel to `labelled`."""
        return np.concatenate([np.full(span.stop - span.start, span.label, np.float32) for span in self.spans])

    @property
    def written(self) -> np.ndarray:
        """The position of each token of the roll-out that the policy wrote, as opposed to a tool or the template."""
        return np.arange(self.start, len(self.ids)) if self.stepwise else self.labelled

    def cut(self, length: int) -> "Example":
        if len(self.ids) <= length:
            return self
        spans = tuple(span._replace(stop=min(span.stop, length)) for span in self.spans if span.start < length)
        offsets = None if self.offsets is None else self.offsets[: max(0, length - self.start)]
        return replace(self, ids=self.ids[:length], spans=spans, truncated=True, offsets=offsets)


def spans_of(mask: np.ndarray, start: int, label: float) -> tuple[Span, ...]:
    """The runs of true in the mask of a roll-out that begins at `start`."""
    edges = start + np.flatnonzero(np.diff(np.asarray(mask, bool), prepend=False, append=False))
    return tuple(Span(first, stop, label) for first, stop in edges.reshape(-1, 2).tolist())
