"""One row of any layout (tokens, grouped text, flat text) as parallel lists with one entry a roll-out."""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from verifier.data.columns import Columns
from verifier.data.labels import CORRECT, as_label
from verifier.data.messages import Content, as_content
from verifier.data.readers import CsvRow, Row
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

    @property
    def transcripts(self) -> list[Transcript]:
        return list(map(Transcript, self.prompts, self.completions, self.finished))

    @property
    def layout(self) -> str:
        if self.completions and isinstance(self.completions[0], np.ndarray):
            return "tokens"
        return "flat text" if self.flat else "grouped text"

    @property
    def problem(self) -> int | None:
        """Equal for rows with the same prompt. None for a row with its own roll-ins, which is a problem by itself."""
        if not self.shared_prompt or not self.prompts:
            return None
        return problem_of(self.prompts[0])

    @property
    def size(self) -> int:
        """Roughly how much there is to read, in characters or ids."""
        contents = self.completions + (self.prompts[:1] if self.shared_prompt else self.prompts)
        return sum(sum(len(m["content"]) for m in c) if isinstance(c, list) else len(c) for c in contents)


def problem_of(prompt: Content) -> int:
    if isinstance(prompt, np.ndarray):
        return xxhash.xxh3_64_intdigest(prompt.tobytes())
    turns = [("user", prompt)] if isinstance(prompt, str) else [(m["role"], m["content"]) for m in prompt]
    return xxhash.xxh3_64_intdigest(json.dumps(turns).encode())


def read_group(row: Row, columns: Columns) -> Group:
    prompt_key, completion_key = columns.require("prompt", row), columns.require("completion", row)
    prompt, cell = row[prompt_key], row[completion_key]
    if columns.steps:
        cell = [_join_steps(steps) for steps in cell] if _is_list_of(cell, list) else _join_steps(cell)
    flat = not _is_list_of(cell, str, list) and not (cell == [] and completion_key.lower() != "completion")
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
    return Group(prompts, completions, finished, flat, shared_prompt)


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
    lists = {key: cell for key in (label, finished) if key and (cell := spelt_list(row[key])) is not None}
    name = completion.strip().lower()
    lists[completion] = _typed_cell(row[completion], columns.steps or label in lists or name.endswith("s"))
    if name in ("completions", "roll_outs_ids") and isinstance(lists[completion], str):
        raise UserError(f'column {completion!r} must hold a list, such as ["a", "b"]; for one text call it completion')
    return {**row, **lists, prompt: typed_prompt(row, prompt)}


def typed_prompt(row: Row, key: str) -> Any:
    return _typed_cell(row[key], key.strip().lower().endswith("ids")) if isinstance(row, CsvRow) else row[key]


def _typed_cell(cell: str, expect_list: bool) -> Any:
    spelt = spelt_list(cell)
    messages = spelt and isinstance(spelt[0], dict) and "role" in spelt[0]
    return spelt if spelt is not None and (expect_list or messages) else cell


def _join_steps(steps: Any) -> str:
    if not isinstance(steps, list) or not all(isinstance(step, str) for step in steps):
        raise UserError("--steps needs a list of texts as the completion")
    return "\n\n".join(steps)


def spelt_list(cell: str) -> list[Any] | None:
    """The list that a cell spells in JSON or, as pandas writes one, in Python."""
    if cell.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(parsed := parse(cell.strip()), list):
                    return parsed
    return None


def _is_list_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, list) and any(isinstance(item, kinds) for item in value[:1])
