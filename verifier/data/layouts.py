"""One row of any layout (tokens, grouped text, flat text) as parallel lists with one entry a roll-out."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from verifier.data.columns import Columns
from verifier.data.csv_file import CsvRow, typed_cell
from verifier.data.labels import CORRECT, as_label
from verifier.data.limits import text_size
from verifier.data.messages import Content, as_content
from verifier.data.problems import problem_of_row
from verifier.data.readers import Row
from verifier.data.transcript import Transcript
from verifier.runtime.errors import UserError, located

COLLECTED = {"tokenizer_fingerprint", "prompt_format"}
"""The columns in which `verifier collect` says how its ids were made."""


@dataclass(frozen=True)
class Group:
    prompts: list[Content]
    completions: list[Content]
    finished: list[bool]
    flat: bool
    """The row held one roll-out and not a list of them."""
    shared_prompt: bool
    """The row held one prompt for all, and not a roll-in for each."""
    problem: int | None
    """Equal for the rows of one problem. None for a row that is a problem by itself."""

    @property
    def transcripts(self) -> list[Transcript]:
        return list(map(Transcript, self.prompts, self.completions, self.finished))

    @property
    def layout(self) -> str:
        if self.completions and isinstance(self.completions[0], np.ndarray):
            return "tokens"
        return "flat text" if self.flat else "grouped text"

    @property
    def size(self) -> int:
        """Roughly how much there is to read, in characters or ids."""
        contents = self.completions + (self.prompts[:1] if self.shared_prompt else self.prompts)
        return sum(text_size(content) or len(content) for content in contents)


def read_group(row: Row, columns: Columns) -> Group:
    prompt_key, completion_key = columns.require("prompt", row), columns.require("completion", row)
    prompt, cell = row[prompt_key], row[completion_key]
    if columns.steps:
        cell = [_join_steps(steps) for steps in cell] if _is_list_of(cell, list) else _join_steps(cell)
    label_key = columns.find("label", row)
    flat = not (
        _is_list_of(cell, str, list)
        or (cell == [] and completion_key.lower() != "completion")
        or _are_choices(cell, completion_key, row[label_key] if label_key else None)
    )
    with located(f"column {completion_key!r}"):
        completions = [as_content(item) for item in ([cell] if flat else cell)]
    count = len(completions)

    shared_prompt = not (_is_list_of(prompt, list) or (prompt == [] and not count))
    with located(f"column {prompt_key!r}"):
        prompts = [as_content(prompt)] * count if shared_prompt else [as_content(item) for item in prompt]
    check_parallel(prompt_key, prompts, count)

    finished = [True] * count
    if columns.finished_key:
        finished = [flag == CORRECT for flag in read_labels(row, columns.require("finished", row), count)]
    return Group(prompts, completions, finished, flat, shared_prompt, problem_of_row(row, prompts, columns))


def read_labels(row: Row, key: str, count: int) -> list[float]:
    if count > 1 and not isinstance(row[key], list):
        raise UserError(
            f"the row has {count} roll-outs, but one entry in column {key!r}. "
            "If they are one solution's steps, pass --steps"
        )
    labels = row[key] if isinstance(row[key], list) else [row[key]]
    check_parallel(key, labels, count)
    with located(f"column {key!r}"):
        return [as_label(label) for label in labels]


def check_parallel(key: str, values: Any, count: int) -> None:
    if len(values) != count:
        raise UserError(f"the row has {count} roll-outs, but {len(values)} in column {key!r}: the lengths must match")


def typed_row(row: Row, columns: Columns) -> Row:
    """A CSV row with the lists and messages that its cells spell out. A completion such as `[1, 2]` stays text."""
    if not isinstance(row, CsvRow):
        return row
    prompt, completion = columns.require("prompt", row), columns.require("completion", row)
    label, finished = columns.find("label", row), columns.find("finished", row)
    lists = {key: cell for key in (label, finished) if key and isinstance(cell := typed_cell(row[key], True), list)}
    name = completion.strip().lower()
    lists[completion] = typed_cell(row[completion], columns.steps or label in lists or name.endswith("s"))
    if name in ("completions", "roll_outs_ids") and isinstance(lists[completion], str):
        raise UserError(f'column {completion!r} must hold a list, such as ["a", "b"]; for one text call it completion')
    return {**row, **lists, **{key: typed_prompt(row, key) for key in (columns.find("question", row), prompt) if key}}


def typed_prompt(row: Row, key: str) -> Any:
    return typed_cell(row[key], key.strip().lower().endswith("ids")) if isinstance(row, CsvRow) else row[key]


def _join_steps(steps: Any) -> str:
    if not isinstance(steps, list) or not all(isinstance(step, str) for step in steps):
        raise UserError("--steps needs a list of texts as the completion")
    return "\n\n".join(steps)


def _are_choices(cell: Any, key: str, label: Any) -> bool:
    """Whether messages are several replies to one prompt, and not the turns of one."""
    if not _is_list_of(cell, dict) or any(not isinstance(x, dict) or x.get("role") != "assistant" for x in cell):
        return False
    if label is not None:
        return isinstance(label, list)
    return key.lower() == "completions" or (len(cell) > 1 and key.lower() != "completion")


def _is_list_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, list) and any(isinstance(item, kinds) for item in value[:1])
