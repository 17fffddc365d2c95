"""The roll-outs that the report shows, each taken apart into turns, steps or tokens, with its largest drop."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from verifier.evaluation.outcomes import Outcomes
from verifier.evaluation.scored_file import ScoredRollOut
from verifier.evaluation.turns import Block, blocks_of, split_turns

MAX_TRACES, MAX_OTHERS = 500, 100
MAX_TRACE_TOKENS = 500
"""A longer trace with a chart is not shown token by token as well."""
_OUTCOMES: dict[float, str] = {0: "incorrect", 1: "correct", 2: "unfinished"}


class Drop(NamedTuple):
    before: int
    at: int


class Tokens(NamedTuple):
    texts: list[str]
    values: np.ndarray
    written: np.ndarray
    drop: Drop | None

    @property
    def has_unwritten(self) -> bool:
        return not self.written.all()


@dataclass(frozen=True)
class Example:
    place: str
    value: float | None
    outcome: str
    truncated: bool
    is_trace: bool
    prompt: list[Block]
    parts: list[list[Block]]
    """Its steps or its turns. Empty where its tokens hold all that there is to show."""
    part_values: np.ndarray
    """NaN where there is none."""
    stepwise: bool
    charted: bool
    drop: Drop | None
    """Among the parts."""
    first_errors: dict[str, int]
    tokens: Tokens | None


def choose_examples(outcomes: Outcomes, roll_outs: Iterator[ScoredRollOut], probabilities: bool) -> list[Example]:
    """The roll-outs whose values are furthest from their labels, in that order."""
    values = outcomes.values
    if not probabilities:
        values = np.searchsorted(np.sort(values), values) / len(values)
    worst = np.argsort(-np.abs(values - outcomes.targets), kind="stable")[:MAX_TRACES]
    ranks = {order: rank for rank, order in enumerate(outcomes.order[worst].tolist())}
    found = {}
    for order, item in enumerate(roll_outs):
        rank = ranks.get(order)
        if rank is not None and (rank < MAX_OTHERS or item.is_trace):
            found[rank] = _example(item, float(outcomes.labels[worst[rank]]), outcomes.step_threshold)
    return [found[rank] for rank in sorted(found)]


def changes(values: np.ndarray) -> np.ndarray:
    """Each value less the last one before it, past any NaN. 0 where either is missing."""
    known = np.flatnonzero(~np.isnan(values))
    steps = np.zeros(len(values))
    steps[known[1:]] = np.diff(values[known])
    return steps


def _largest_drop(values: np.ndarray) -> Drop | None:
    steps = changes(values)
    if steps.min(initial=0) == 0:
        return None
    at = int(steps.argmin())
    return Drop(int(np.flatnonzero(~np.isnan(values[:at]))[-1]), at)


def _example(item: ScoredRollOut, label: float, step_threshold: float) -> Example:
    if item.step_values and isinstance(item.completion, str):
        starts = [0, *(end + len("\n\n") for end in item.step_ends)]
        parts = [
            blocks_of(item.completion[start:end], True) for start, end in zip(starts, item.step_ends, strict=False)
        ]
    else:
        parts = split_turns(item.completion, item.transcript.mask, None if item.truncated else item.token_texts)
    part_values = np.array(item.step_values or item.turn_values or [None] * len(parts), float)
    charted = len(parts) > 1 and item.turn_values is not None and not item.step_values

    tokens = _tokens(item)
    if tokens and charted and len(tokens.texts) > MAX_TRACE_TOKENS:
        tokens = None
    if tokens and item.token_texts and not (item.step_values or item.is_trace):
        parts = []
    gold = [] if item.gold is None else [Block("", f"Gold answer: {item.gold}", False)]
    first_errors = {"labelled": item.first_error, "predicted": item.predicted_error(step_threshold)}
    return Example(
        place=item.place.rpartition("/")[2],
        value=item.value,
        outcome=_OUTCOMES.get(label, f"labelled {label:g}"),
        truncated=item.truncated,
        is_trace=item.is_trace,
        prompt=blocks_of(item.prompt, by_policy=False) + gold,
        parts=parts,
        part_values=part_values,
        stepwise=bool(item.step_values),
        charted=charted,
        drop=_largest_drop(part_values) if charted else None,
        first_errors={kind: step for kind, step in first_errors.items() if step is not None},
        tokens=tokens,
    )


def _tokens(item: ScoredRollOut) -> Tokens | None:
    if item.token_values is None or item.written is None:
        return None
    drop = _largest_drop(np.where(item.written, item.token_values, np.nan))
    return Tokens(item.token_texts or ["▮"] * len(item.written), item.token_values, item.written, drop)
