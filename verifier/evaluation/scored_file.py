"""A scored file, read one roll-out at a time."""

import re
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from verifier.data.columns import Columns
from verifier.data.io.csv_file import literal_list
from verifier.data.labels import UNFINISHED
from verifier.data.reasoning import REASONING_FIELDS, opens_reasoning
from verifier.data.rows.layouts import Group
from verifier.data.rows.messages import Content, check_parallel
from verifier.data.transcript import Transcript
from verifier.evaluation.first_errors import first_under
from verifier.evaluation.labelled_rows import Labels, find_column
from verifier.evaluation.turns import count_turns, is_reply, written_characters
from verifier.runtime.errors import UserError, located

_SCORES = ("value", "truncated", "token_values", "token_texts", "token_mask", "step_values", "turn_values")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class Tokens(NamedTuple):
    values: np.ndarray
    written: np.ndarray
    """True at each token that the policy wrote."""
    texts: list[str] | None


@dataclass(frozen=True)
class ScoredRollOut:
    place: str
    problem: object
    """Equal for the roll-outs of one problem."""
    transcript: Transcript
    prompt: Content
    """As text, where a row has that beside the ids."""
    label: float | None
    """None if it is yet to be graded, and NaN if the file has a null for it."""
    gold: Any
    value: float | None
    truncated: bool
    tokens: Tokens | None
    step_values: list[float | None] | None
    """None for a step that was truncated away."""
    turn_values: list[float | None] | None
    """Likewise, for each reply of the policy."""
    first_error: int | None
    """As labelled. None if that is not known."""
    text: str | None
    """The last reply. For token ids it is known if `verifier collect` wrote it beside them, or from their texts."""

    @property
    def completion(self) -> Content:
        return self.transcript.completion

    @property
    def finished(self) -> bool:
        return self.transcript.finished and self.label != UNFINISHED

    def predicted_error(self, threshold: float) -> int | None:
        """None unless every step has a value."""
        values = [value for value in self.step_values or () if value is not None]
        return first_under(values, threshold) if values and values == self.step_values else None

    @property
    def is_trace(self) -> bool:
        """The policy replied several times, or called a tool."""
        calls = isinstance(self.completion, list) and any(message.get("tool_calls") for message in self.completion)
        return calls or count_turns(self.completion, self.transcript.mask) > 1

    @property
    def opened(self) -> bool:
        """The prompt has begun the reasoning, and `text` goes on with it."""
        if isinstance(self.completion, list) and (
            len(self.completion) > 1 or self.completion[0].keys() & REASONING_FIELDS
        ):
            return False
        if isinstance(self.prompt, list):
            return self.prompt[-1]["role"] == "assistant" and opens_reasoning(self.prompt[-1]["content"])
        return isinstance(self.prompt, str) and opens_reasoning(self.prompt)

    @property
    def lengths(self) -> dict[str, int]:
        """Of all that the policy wrote, in each unit in which that is known. Token values cover only what was kept."""
        if isinstance(self.completion, np.ndarray):
            mask = self.transcript.mask
            lengths = {"tokens": len(self.completion) if mask is None else int(mask.sum())}
        else:
            lengths = {"characters": written_characters(self.completion)}
        if self.tokens and not self.truncated:
            lengths["tokens"] = int(self.tokens.written.sum())
        return lengths


def read_scored(
    rows: Iterable[tuple[Group, Labels]], columns: Columns, any_scale: bool, needed: Iterable[str] = ("value",)
) -> Iterator[tuple[Group, ScoredRollOut]]:
    """Each roll-out, with its row. `any_scale`: the scores need not be from 0 to 1."""
    for group, labels in rows:
        with located(group.place):
            if missing := [name for name in needed if not find_column(name, group.row)]:
                raise UserError(
                    f"there is no column {missing[0]!r} among {', '.join(map(repr, group.row))}: "
                    "run `verifier score` on this file first, or pass --model-path to `verifier evaluate`"
                )
            yield from ((group, item) for item in _read_row(group, labels, columns, any_scale))


def _read_row(group: Group, labels: Labels, columns: Columns, any_scale: bool) -> Iterator[ScoredRollOut]:
    place, row = group.place, group.row
    answer_key = columns.require("answer", row) if columns.answer_key else columns.find("answer", row)
    has_prompt_text = isinstance(row.get("prompt"), str)
    after_roll_in = len({len(item.prompt) for item in group.transcripts}) > 1
    replies = _cells(group, "completions") if group.collected_in else [None] * len(labels)
    for item, (label, first_error), text, value, truncated, values, texts, mask, steps, turns in zip(
        group.transcripts, labels, replies, *(_cells(group, name) for name in _SCORES), strict=True
    ):
        truncated, turn_count = str(truncated).lower() == "true", count_turns(item.completion, item.mask)
        tokens = None
        if values is not None:
            values = _scores(values, "token_values", any_scale)
            written = _written(len(values), mask, None if truncated else item.mask)
            tokens = Tokens(values, written, texts if texts and len(texts) == len(values) else None)
        yield ScoredRollOut(
            place,
            problem=place if group.is_preference else group.problem or place,
            transcript=item,
            prompt=row["prompt"] if has_prompt_text and isinstance(item.prompt, np.ndarray) else item.prompt,
            label=label,
            gold=row[answer_key] if answer_key else None,
            value=None if value is None else _scores([value], "value", any_scale).item(),
            truncated=truncated,
            tokens=tokens,
            step_values=_one_for_each("step", steps, len(item.step_ends), any_scale) if columns.steps else None,
            turn_values=_one_for_each("turn", turns, turn_count, any_scale) if turn_count else None,
            first_error=first_error,
            text=_last_reply(item.completion, None if truncated or after_roll_in else tokens) if text is None else text,
        )


def _cells(group: Group, name: str) -> list[Any]:
    """The column's cell for each roll-out: None if the cell is empty, or there is no such column."""
    cell = group.row[key] if (key := find_column(name, group.row)) else None
    if isinstance(cell, str):  # as a spreadsheet saves it
        cell = literal_list(cell) or cell.strip() or None
    if cell is None:
        return [None] * len(group.transcripts)
    cells = cell if isinstance(cell, list) and not group.flat else [cell]
    check_parallel(name, cells, len(group.transcripts))
    return cells


def _last_reply(completion: Content, tokens: Tokens | None) -> str | None:
    if isinstance(completion, np.ndarray):
        return "".join(tokens.texts) if tokens and tokens.texts else None
    if isinstance(completion, str):
        return completion
    return next((message["content"] for message in reversed(completion) if is_reply(message)), "")


def _written(count: int, token_mask: Any, input_mask: np.ndarray | None) -> np.ndarray:
    if token_mask is None:
        token_mask = [1] * count if input_mask is None else input_mask[:count].tolist()
    if not isinstance(token_mask, list) or len(token_mask) != count or any(x not in (0, 1) for x in token_mask):
        raise UserError(f"a roll-out has {count} token values, and its token_mask must have a 0 or a 1 for each")
    return np.array(token_mask, bool)


def _one_for_each(part: str, cell: Any, count: int, any_scale: bool) -> list[float | None] | None:
    if cell is None:
        return None
    name = f"{part}_values"
    if not isinstance(cell, list) or len(cell) != count:
        raise UserError(f"a roll-out has {count} {part}s, and column {name!r} must have an entry for each")
    known = [value for value in cell if value is not None]
    values = iter(_scores(known, name, any_scale).tolist() if known else ())
    return [None if value is None else next(values) for value in cell]


def _scores(cell: Any, name: str, any_scale: bool) -> np.ndarray:
    if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], str) and _DECIMAL_COMMA.fullmatch(cell[0]):
        if any_scale and _THOUSANDS.fullmatch(cell[0]):
            raise UserError(f"column {name!r} has {cell[0]!r}, which may hold a decimal comma or not: use a point")
        cell = [cell[0].replace(",", ".")]
    try:
        values = np.array(cell, np.float64)
    except (TypeError, ValueError, OverflowError):
        values = np.empty(0)
    valid = np.isfinite(values) if any_scale else (values >= 0) & (values <= 1)
    if values.ndim != 1 or not len(values) or not valid.all():
        wanted = "finite numbers" if any_scale else "numbers from 0 to 1"
        raise UserError(f"column {name!r} must hold {wanted}, and has {reprlib.repr(cell)}")
    return values
