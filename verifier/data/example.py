"""A roll-out as the model reads it, in training and in scoring."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

Truncation = Literal["end", "middle"]


class Span(NamedTuple):
    """The tokens from `start` up to `stop`, which all have this label. In scoring it is NaN."""

    start: int
    stop: int
    label: float = math.nan


class Reads(NamedTuple):
    """The positions at which scoring reads values. None stands for a step or a turn that truncation has dropped."""

    value: int
    steps: list[int | None] | None = None
    turns: list[int | None] | None = None


@dataclass(frozen=True, eq=False)
class Example:
    ids: np.ndarray
    """The roll-in and then the roll-out."""
    start: int
    """Where the roll-out begins."""
    spans: tuple[Span, ...]
    """The tokens that have a label, in order: those that the policy wrote, or each step's last."""
    problem: int = 0
    outcome: float = math.nan
    """The roll-out's label."""
    truncated: bool = False
    stepwise: bool = False
    """Each span is a step's last token."""
    offsets: np.ndarray | None = None
    """[roll-out tokens, 2]: each one's characters in a text completion, where that was asked for."""
    dropped_spans: tuple[int, int] = (0, 0)
    """By truncation: how many before those that are left, and how many after them."""
    reads: Reads = Reads(-1)  # noqa: RUF009

    @classmethod
    def of(cls, ids: np.ndarray, start: int, label: float = math.nan, problem: int = 0) -> "Example":
        """One label for the whole roll-out."""
        return cls(ids, start, (Span(start, len(ids), label),), problem, label)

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

    @property
    def end(self) -> int:
        """Where the policy's last token ends. What follows, such as a tool's answer, bears on no value."""
        return self.spans[-1].stop if self.spans and not self.stepwise else len(self.ids)

    def cut(self, length: int, truncation: Truncation = "end") -> "Example":
        """At most `length` tokens. It counts as truncated only if it loses some that bear on its value."""
        if len(self.ids) <= length:
            return self
        if truncation == "middle" and self.start < length < self.end:
            return self.cut(self.end)._without_middle(length)
        spans = tuple(span._replace(stop=min(span.stop, length)) for span in self.spans if span.start < length)
        return replace(
            self,
            ids=self.ids[:length],
            spans=spans,
            truncated=length < self.end,
            offsets=None if self.offsets is None else self.offsets[: max(0, length - self.start)],
            dropped_spans=(self.dropped_spans[0], len(self.spans) - len(spans)),
        )

    def _without_middle(self, length: int) -> "Example":
        """The roll-in, and as many of the last turns or steps as fit; or the last one's end, if it is too long."""
        earliest = len(self.ids) - (length - self.start)
        boundaries = [span.stop for span in self.spans[:-1]] if self.stepwise else [span.start for span in self.spans]
        resume = next((boundary for boundary in boundaries if boundary >= earliest), earliest)
        gap = resume - self.start
        kept = [span for span in self.spans if span.stop > resume]
        return replace(
            self,
            ids=np.concatenate([self.ids[: self.start], self.ids[resume:]]),
            spans=tuple(Span(max(span.start, resume) - gap, span.stop - gap, span.label) for span in kept),
            truncated=True,
            offsets=None if self.offsets is None else self.offsets[gap:],
            dropped_spans=(self.dropped_spans[0] + len(self.spans) - len(kept), 0),
        )


def spans_of(mask: np.ndarray, start: int, label: float) -> tuple[Span, ...]:
    """The runs of true in the mask of a roll-out that begins at `start`."""
    edges = start + np.flatnonzero(np.diff(np.asarray(mask, bool), prepend=False, append=False))
    return tuple(Span(first, stop, label) for first, stop in edges.reshape(-1, 2).tolist())
