"""The roll-outs that the report shows, each taken apart into turns, steps or tokens, with its largest drop.

One rule keeps the page small: whatever is too long keeps what is nearest to its start, its end and its marks.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from verifier.evaluation.outcomes import Outcomes
from verifier.evaluation.scored_file import ScoredRollOut, Tokens
from verifier.evaluation.turns import Passage, passages_of, runs, split_turns

MAX_ROLL_OUTS, MAX_PARTS, MAX_BLOCKS, MAX_TOKENS = 100, 40, 8, 600
MAX_CHARACTERS = 24_000
"""For one roll-out, divided equally among its texts."""
_OUTCOMES: dict[float, str] = {0: "incorrect", 1: "correct", 2: "unfinished"}


class Drop(NamedTuple):
    before: float
    after: float
    since: int
    at: int


class ShownPart(NamedTuple):
    """A turn or a step."""

    number: int
    value: float | None
    blocks: list[Passage]


class ShownToken(NamedTuple):
    number: int
    text: str
    value: float
    written: bool


@dataclass(frozen=True)
class Excerpt:
    roll_out: ScoredRollOut
    outcome: str
    copies: int
    prompt: list[Passage]
    parts: list[ShownPart]
    """Empty where its tokens hold all that there is to show."""
    part_count: int
    chart: list[str] | None
    """SVG paths, for a trace with a value at each turn."""
    tokens: list[ShownToken]
    turn_drop: Drop | None
    token_drop: Drop | None
    first_errors: dict[str, int]


def choose_excerpts(outcomes: Outcomes, roll_outs: Iterator[ScoredRollOut], probabilities: bool) -> list[Excerpt]:
    """The distinct roll-outs whose values are furthest from their labels, in that order."""
    values = outcomes.values
    if not probabilities:
        values = np.searchsorted(np.sort(values), values) / len(values)
    worst_of_kind: dict[int, int] = {}
    for index in np.argsort(-np.abs(values - outcomes.targets), kind="stable").tolist():
        worst_of_kind.setdefault(outcomes.contents[index], index)
    chosen = {int(outcomes.order[index]): index for index in list(worst_of_kind.values())[:MAX_ROLL_OUTS]}
    copies = Counter(outcomes.contents)
    found = {
        order: _excerpt(item, float(outcomes.labels[index]), copies[outcomes.contents[index]], outcomes.step_threshold)
        for order, item in enumerate(roll_outs)
        if (index := chosen.get(order)) is not None
    }
    return [found[order] for order in chosen]


def _kept(count: int, limit: int, marks: Sequence[int] = ()) -> list[int]:
    """Up to `limit` of `count` positions, in order: those nearest to the first, the last or a mark."""
    distances = np.abs(np.arange(count)[:, None] - np.array([0, count - 1, *marks])).min(1)
    return sorted(np.argsort(distances, kind="stable")[:limit].tolist())


def _excerpt(item: ScoredRollOut, label: float, copies: int, step_threshold: float) -> Excerpt:
    parts = _parts(item)
    values = item.step_values or item.turn_values or [None] * len(parts)
    charted = len(parts) > 1 and item.turn_values is not None and not item.step_values
    turn_drop = _largest_drop(np.array(values, float)) if charted else None
    errors = {"labelled": item.first_error, "predicted": item.predicted_error(step_threshold)}
    first_errors = {kind: step for kind, step in errors.items() if step is not None}

    gold = [] if item.gold is None else [Passage("", f"Gold answer: {item.gold}", False)]
    numbers = _kept(len(parts), MAX_PARTS, [*first_errors.values(), *([turn_drop.at] if turn_drop else [])])
    prompt, *shown = _shortened([passages_of(item.prompt, by_policy=False) + gold, *(parts[i] for i in numbers)])
    tokens, token_drop = _shown_tokens(item.tokens) if item.tokens else ([], None)
    return Excerpt(
        roll_out=item,
        outcome=_OUTCOMES.get(label, f"labelled {label:g}"),
        copies=copies,
        prompt=prompt,
        parts=[ShownPart(i, values[i], blocks) for i, blocks in zip(numbers, shown, strict=True)],
        part_count=len(parts),
        chart=_chart(np.array(values, float), turn_drop) if charted else None,
        tokens=[] if charted and len(tokens) == MAX_TOKENS else tokens,  # A long trace is read by its turns.
        turn_drop=turn_drop,
        token_drop=token_drop,
        first_errors=first_errors,
    )


def _parts(item: ScoredRollOut) -> list[list[Passage]]:
    if item.step_values and isinstance(item.completion, str):
        steps = pairwise([-len("\n\n"), *item.transcript.step_ends])
        return [passages_of(item.completion[before + len("\n\n") : end], True) for before, end in steps]
    texts = item.tokens.texts if item.tokens else None
    if texts and not item.is_trace:
        return []
    return split_turns(item.completion, item.transcript.mask, None if item.truncated else texts)


def _shown_tokens(tokens: Tokens) -> tuple[list[ShownToken], Drop | None]:
    values, written, texts = tokens.values, tokens.written, tokens.texts or ["▮"] * len(tokens.values)
    drop = _largest_drop(np.where(written, values, np.nan))
    numbers = _kept(len(values), MAX_TOKENS, [drop.at] if drop else [])
    limit = MAX_CHARACTERS // len(numbers)
    return [ShownToken(i, _without_middle(texts[i], limit), float(values[i]), written[i]) for i in numbers], drop


def _largest_drop(values: np.ndarray) -> Drop | None:
    """Between neighbours, past any NaN."""
    known = np.flatnonzero(~np.isnan(values))
    changes = np.diff(values[known])
    if changes.min(initial=0) == 0:
        return None
    since, at = known[changes.argmin() :][:2].tolist()
    return Drop(values[since], values[at], since, at)


def _shortened(parts: list[list[Passage]]) -> list[list[Passage]]:
    half = MAX_BLOCKS // 2
    parts = [
        [*blocks[:half], Passage("", f"[… {len(blocks) - MAX_BLOCKS:,} more …]", False), *blocks[-half:]]
        if len(blocks) > MAX_BLOCKS
        else blocks
        for blocks in parts
    ]
    limit = MAX_CHARACTERS // max(1, sum(map(len, parts)))
    return [[Passage(x.label[:30], _without_middle(x.text, limit), x.by_policy) for x in blocks] for blocks in parts]


def _without_middle(text: str, limit: int) -> str:
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]} [… {len(text) - 2 * half:,} characters …] {text[-half:]}"


def _chart(values: np.ndarray, drop: Drop | None) -> list[str]:
    """The values, with a gap where truncation dropped turns, and the largest drop. A value of 1 is at y = 0."""

    def path(turns: Iterable[int]) -> str:
        points = [f"{turn} {round(100 * (1 - values[turn]))}" for turn in turns]
        return f"M{points[0]}L{' '.join(points)}"  # The first comes twice, so that one alone is a dot.

    line = "".join(path(range(start, stop)) for start, stop in runs(~np.isnan(values)))
    return [line, path([drop.since, drop.at])] if drop else [line]
