"""A scored file, read one roll-out at a time."""

import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from verifier.data.columns import Columns
from verifier.data.io.csv_file import literal_list
from verifier.data.io.sources import Source
from verifier.data.reasoning import REASONING_FIELDS, opens_reasoning
from verifier.data.rows.layouts import Group
from verifier.data.rows.messages import Content, check_parallel
from verifier.data.transcript import Transcript
from verifier.evaluation.first_errors import first_under
from verifier.evaluation.labelled_rows import Labels, find_column, labelled_rows
from verifier.evaluation.turns import count_turns, is_reply, runs, written_characters
from verifier.runtime.errors import UserError, located

_SCORES = ("value", "truncated", "token_values", "token_texts", "token_mask", "step_values", "turn_values")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class ScoredRollOut:
    place: str
    problem: object
    """Equal for the roll-outs of one problem."""
    transcript: Transcript
    """As it was scored."""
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
    written: np.ndarray | None
    """True at each token that the policy wrote, where the tokens are known."""
    step_ends: tuple[int, ...]
    step_values: list[float | None] | None
    """None for a step that was truncated away."""
    turn_values: list[float | None] | None
    """Likewise, for each reply of the policy."""
    first_error: int | None
    """As labelled. None if that is not known."""
    decoded: str | None = None
    """For token ids, the whole reply as text, which `verifier collect` writes beside them."""

    def predicted_error(self, threshold: float) -> int | None:
        """None unless every step has a value."""
        values = [value for value in self.step_values or () if value is not None]
        return first_under(values, threshold) if values and len(values) == len(self.step_ends) else None

    @property
    def text(self) -> str | None:
        if self.decoded is not None:
            return self.decoded
        if isinstance(self.completion, np.ndarray):
            return (
                "".join(self.token_texts) if self.token_texts and not (self.truncated or self.after_roll_in) else None
            )
        if isinstance(self.completion, str):
            return self.completion
        return next((m["content"] for m in reversed(self.completion) if is_reply(m)), "")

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
        if self.written is not None and not self.truncated:
            lengths["tokens"] = int(self.written.sum())
        return lengths


def read_scored(
    source: Source, columns: Columns, first_error_key: str | None, any_scale: bool = False
) -> Iterator[ScoredRollOut]:
    for group, labels in labelled_rows(source, columns, first_error_key):
        with located(group.place):
            roll_outs = read_row(group, labels, columns, first_error_key, any_scale)
        yield from roll_outs


def read_row(
    group: Group, labels: Labels, columns: Columns, first_error_key: str | None, any_scale: bool
) -> list[ScoredRollOut]:
    place, row, count = group.place, group.row, len(group.transcripts)
    answer_key = columns.require("answer", row) if columns.answer_key else columns.find("answer", row)
    for name in ("value", "step_values") if first_error_key and not any_scale else ("value",):
        if not find_column(name, row):
            raise UserError(
                f"no {name!r} among the columns {', '.join(map(repr, row))}: pass --model-path to score them"
            )

    def cells(name: str) -> list[Any]:
        cell = row[key] if (key := find_column(name, row)) else None
        if isinstance(cell, str):  # as a spreadsheet saves it
            cell = literal_list(cell) or cell.strip() or None
        found = [cell] * count if cell is None or group.flat else cell if isinstance(cell, list) else [cell]
        check_parallel(name, found, count)
        return found

    shown = isinstance(row.get("prompt"), str)  # Collected rows have the text beside the ids.
    after_roll_in = len({len(item.prompt) for item in group.transcripts}) > 1
    replies = cells("completions") if group.collected_in else [None] * count
    roll_outs = []
    for item, (label, first_error), value, truncated, values, texts, mask, steps, turns, decoded in zip(
        group.transcripts, labels, *map(cells, _SCORES), replies, strict=True
    ):
        truncated = str(truncated).lower() == "true"
        token_values = None if values is None else _scores(values, "token_values", any_scale)
        written = _written(item, values, mask, truncated)
        turn_count = count_turns(item.completion, item.mask)
        if turns is None and token_values is not None and written is not None and not truncated:
            turns = _at_ends_of_runs(token_values, written, turn_count)
        roll_out = ScoredRollOut(
            place,
            place if group.is_preference else group.problem or place,
            transcript=item,
            prompt=row["prompt"] if shown and isinstance(item.prompt, np.ndarray) else item.prompt,
            completion=item.completion,
            finished=item.finished,
            after_roll_in=after_roll_in,
            label=label,
            gold=row[answer_key] if answer_key else None,
            value=None if value is None else _scores([value], "value", any_scale).item(),
            truncated=truncated,
            token_values=token_values,
            token_texts=texts if values and texts and len(texts) == len(values) else None,
            written=written,
            step_ends=item.step_ends,
            step_values=_one_for_each("step", steps, len(item.step_ends), any_scale) if columns.steps else None,
            turn_values=_one_for_each("turn", turns, turn_count, any_scale) if turn_count else None,
            first_error=first_error,
            decoded=decoded,
        )
        roll_outs.append(roll_out)
    return roll_outs


def _written(item: Transcript, token_values: Any, token_mask: Any, truncated: bool) -> np.ndarray | None:
    if token_values is not None:
        count = len(token_values)
    elif isinstance(item.completion, np.ndarray):
        count, token_mask = len(item.completion), None
    else:
        return None
    if token_mask is None:
        token_mask = [1] * count if item.mask is None or truncated else item.mask[:count].tolist()
    if not isinstance(token_mask, list) or len(token_mask) != count or any(x not in (0, 1) for x in token_mask):
        raise UserError(f"a roll-out has {count} token values, and its token_mask must have a 0 or a 1 for each")
    return np.array(token_mask, bool)


def _at_ends_of_runs(token_values: np.ndarray, written: np.ndarray, turns: int) -> list[float] | None:
    """The turns' values, if each run of the policy's tokens is one turn."""
    last_tokens = [stop - 1 for _, stop in runs(written)]
    return token_values[last_tokens].tolist() if len(last_tokens) == turns else None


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
