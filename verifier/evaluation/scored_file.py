"""A scored file, read one roll-out at a time."""

import math
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from verifier.data.columns import Columns
from verifier.data.csv_file import CsvRow, spelt_list
from verifier.data.layouts import check_parallel, read_group, read_labels, typed_row
from verifier.data.limits import check_size
from verifier.data.messages import Content
from verifier.data.readers import Row
from verifier.data.sources import Source
from verifier.evaluation.graders import check_gold
from verifier.evaluation.replies import opens_reasoning
from verifier.runtime.errors import UserError, located

_REASONING = {"reasoning_content", "reasoning", "thinking"}


@dataclass(frozen=True)
class ScoredRollOut:
    place: str
    problem: object
    """Equal for the roll-outs of one problem."""
    prompt: Content
    completion: Content
    finished: bool
    after_roll_in: bool
    """Part of its reasoning is in the roll-in, and not in `completion`."""
    label: float | None
    """None if it is yet to be graded, and NaN if the file has a null for it."""
    gold: Any
    value: float | None
    truncated: bool
    token_values: np.ndarray | None
    token_texts: list[str] | None

    @property
    def text(self) -> str | None:
        if isinstance(self.completion, np.ndarray):
            return (
                "".join(self.token_texts) if self.token_texts and not (self.truncated or self.after_roll_in) else None
            )
        if isinstance(self.completion, str):
            return self.completion
        return next((m["content"] for m in reversed(self.completion) if m["role"] == "assistant"), "")

    @property
    def opened(self) -> bool:
        """The prompt has begun the reasoning, and `text` goes on with it."""
        if isinstance(self.completion, list) and (len(self.completion) > 1 or _REASONING & self.completion[0].keys()):
            return False
        if isinstance(self.prompt, list):
            return self.prompt[-1]["role"] == "assistant" and opens_reasoning(self.prompt[-1]["content"])
        return isinstance(self.prompt, str) and opens_reasoning(self.prompt)

    @property
    def length(self) -> tuple[int, str]:
        if self.token_values is not None:
            return len(self.token_values), "tokens"
        if isinstance(self.completion, np.ndarray):
            return len(self.completion), "tokens"
        return len(as_text(self.completion)), "characters"


def as_text(content: Content) -> str:
    if isinstance(content, np.ndarray):
        return f"({len(content):,} token ids)"
    return content if isinstance(content, str) else "\n\n".join(message["content"] for message in content)


def read_scored(source: Source, columns: Columns) -> Iterator[ScoredRollOut]:
    for place, row in source.rows():
        with located(place):
            roll_outs = _read_row(place, typed_row(row, columns), columns, from_csv=isinstance(row, CsvRow))
        yield from roll_outs


def check_outcomes(source: Source, columns: Columns) -> None:
    """Find faults in the labels before any time is spent on scoring."""
    for place, row in source.rows():
        with located(place):
            row = typed_row(row, columns)
            _labels(row, columns, len(read_group(row, columns).completions))


def _labels(row: Row, columns: Columns, count: int) -> list[Any]:
    """A row may do without labels if it has a gold answer to grade by."""
    if not columns.label_key and not columns.find("label", row) and (answer_key := columns.find("answer", row)):
        check_gold(row[answer_key])
        return [None] * count
    key = columns.require("label", row)
    if _is_null(cell := row[key]):
        return [math.nan] * count
    if not isinstance(cell, list):
        return read_labels(row, key, count)
    labels = read_labels({key: [0 if _is_null(label) else label for label in cell]}, key, count)
    return [math.nan if _is_null(given) else label for given, label in zip(cell, labels, strict=True)]


def _is_null(cell: Any) -> bool:
    return cell is None or cell == "" or (isinstance(cell, float) and math.isnan(cell))


def _read_row(place: str, row: Row, columns: Columns, from_csv: bool) -> list[ScoredRollOut]:
    group = read_group(row, columns)
    count = len(group.completions)
    check_size("", *group.completions)
    answer_key = columns.require("answer", row) if columns.answer_key else columns.find("answer", row)
    labels = _labels(row, columns, count)
    if "value" not in row:
        raise UserError(f"no 'value' among the columns {', '.join(map(repr, row))}: pass --model-path to score them")

    def cells(name: str) -> list[Any]:
        cell = row.get(name)
        if from_csv and cell is not None:
            cell = spelt_list(cell) or cell.strip() or None
        found = [cell] * count if cell is None or group.flat else cell if isinstance(cell, list) else [cell]
        check_parallel(name, found, count)
        return found

    shown = isinstance(row.get("prompt"), str)  # Collected rows have the text beside the ids.
    after_roll_in = len({len(roll_in) for roll_in in group.prompts}) > 1
    return [
        ScoredRollOut(
            place,
            group.problem or place,
            prompt=row["prompt"] if shown and isinstance(prompt, np.ndarray) else prompt,
            completion=completion,
            finished=finished,
            after_roll_in=after_roll_in,
            label=label,
            gold=row[answer_key] if answer_key else None,
            value=None if value is None else _probabilities([value], "value").item(),
            truncated=str(truncated).lower() == "true",
            token_values=None if values is None else _probabilities(values, "token_values"),
            token_texts=texts if values and texts and len(texts) == len(values) else None,
        )
        for (prompt, completion, finished, *_), label, value, truncated, values, texts in zip(
            group.transcripts, labels, *map(cells, ("value", "truncated", "token_values", "token_texts")), strict=True
        )
    ]


def _probabilities(cell: Any, name: str) -> np.ndarray:
    try:
        values = np.array(cell, np.float64)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not len(values) or not ((values >= 0) & (values <= 1)).all():
        raise UserError(f"column {name!r} must hold numbers from 0 to 1, and has {reprlib.repr(cell)}")
    return values
