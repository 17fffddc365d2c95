"""Several scorings of the same roll-outs, lined up by content."""

import hashlib
import json
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from verifier.evaluation.scored_file import ScoredRollOut
from verifier.runtime.errors import UserError


class RollOutKey(NamedTuple):
    place: str
    problem: object
    content: int
    label: int


@dataclass(frozen=True)
class Side:
    """One file's or model's scores."""

    name: str
    entries: list[RollOutKey]
    values: np.ndarray
    """NaN where there is none."""
    probabilities: bool
    """All of its scores, those of tokens, steps and turns too, are from 0 to 1."""
    truncated: int


def read_side(name: str, roll_outs: Iterable[ScoredRollOut]) -> Side:
    entries, values, probabilities, truncated = [], [], True, 0
    for item in roll_outs:
        text = item.transcript
        content = _digest(text.prompt, text.completion, text.finished, text.tools, text.template_kwargs)
        label = _digest(item.gold) if item.label is None else _digest(float(item.label), item.first_error)
        entries.append(RollOutKey(item.place, item.problem, content, label))
        values.append(math.nan if item.value is None else item.value)
        for cell in (item.value, item.tokens and item.tokens.values, item.step_values, item.turn_values):
            scores = np.array(cell, float)  # None becomes NaN, which is in no range.
            probabilities = probabilities and not ((scores < 0) | (scores > 1)).any()
        truncated += item.truncated
    return Side(name, entries, np.array(values), probabilities, truncated)


def aligned(first: Side, other: Side) -> Side:
    """`other` in the order of `first`. Refused unless they hold the same roll-outs, as often, with the same labels."""
    waiting: defaultdict[tuple[int, int], deque[int]] = defaultdict(deque)
    for index in _by_problem_content(other.entries):
        waiting[other.entries[index].content, other.entries[index].label].append(index)
    partners = np.full(len(first.entries), -1)
    for index in _by_problem_content(first.entries):
        if candidates := waiting[first.entries[index].content, first.entries[index].label]:
            partners[index] = candidates.popleft()

    missing = [first.entries[index] for index in np.flatnonzero(partners < 0)]
    extra = [other.entries[index] for index in sorted(index for left in waiting.values() for index in left)]
    if missing and (twin := next((entry for entry in extra if entry.content == missing[0].content), None)):
        raise UserError(f"{twin.place}: a roll-out's label or gold answer differs from that in {missing[0].place}")
    for unmatched, lacking in ((extra, first), (missing, other)):
        if unmatched:
            raise UserError(
                f"{unmatched[0].place}: a roll-out has no match in {lacking.name} ({len(unmatched):,} in all). "
                "A comparison needs the same roll-outs on every side"
            )
    return replace(other, entries=first.entries, values=other.values[partners])


def shared_roll_outs(roll_outs: Iterable[ScoredRollOut], sides: list[Side]) -> Iterator[ScoredRollOut]:
    """The first side's roll-outs, with no value where any side has none, and no more than their scale can support."""
    lacking = np.isnan([side.values for side in sides]).sum(0) > 0
    for item, left_out in zip(roll_outs, lacking, strict=True):
        kept = replace(item, value=None) if left_out else item
        if not sides[0].probabilities:
            kept = replace(kept, tokens=None, step_values=None, turn_values=None, first_error=None)
        yield kept


def _by_problem_content(entries: list[RollOutKey]) -> list[int]:
    """An order that the rows' order does not change, so that a roll-out found in two problems meets its own copy."""
    totals: Counter[object] = Counter()
    for entry in entries:
        totals[entry.problem] += hash((entry.content, entry.label))
    # A problem that is a row by itself is named by its place, which differs between files.
    keys = [(totals[entry.problem], entry.problem if isinstance(entry.problem, int) else 0) for entry in entries]
    return sorted(range(len(entries)), key=keys.__getitem__)


def _digest(*parts: object) -> int:
    text = json.dumps(parts, sort_keys=True, default=lambda x: x.tolist() if isinstance(x, np.ndarray) else str(x))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest(), "big")
