"""One row of any layout (tokens, grouped text, flat text) as parallel lists with one entry a roll-out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from verifier.data.columns import Columns
from verifier.data.content import CORRECT, Content, as_content, as_label
from verifier.data.prompt_format import PromptFormat
from verifier.data.readers import Row
from verifier.errors import UserError


@dataclass(frozen=True)
class Group:
    prompts: list[Content]
    completions: list[Content]
    finished: list[bool]
    flat: bool
    """The row held one roll-out and not a list of them."""
    shared_prompt: bool
    """The row held one prompt for all, and not a roll-in for each."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where a mistake found inside the block is."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error


def read_group(row: Row, columns: Columns) -> Group:
    prompt_key, completion_key = columns.require("prompt", row), columns.require("completion", row)
    prompt, cell = row[prompt_key], row[completion_key]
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
    labels = row[key] if isinstance(row[key], list) else [row[key]]
    check_parallel(key, labels, count)
    with located(f"column {key!r}"):
        return [as_label(label) for label in labels]


def check_parallel(key: str, values: Any, count: int) -> None:
    if len(values) != count:
        raise UserError(f"the row has {count} roll-outs, but {len(values)} in column {key!r}: the lengths must match")


def render_group(group: Group, prompt_format: PromptFormat | None) -> list[Any]:
    """The group's roll-ins and roll-outs in turn, ready for `tokenize`."""
    triples = list(zip(group.prompts, group.completions, group.finished, strict=True))
    if prompt_format is not None:
        return [part for triple in triples for part in prompt_format.render(*triple)]
    parts = [part for triple in triples for part in triple[:2]]
    if not all(isinstance(part, np.ndarray) for part in parts):
        raise UserError("this is text, and the model's folder has no tokenizer: pass --tokenizer-path")
    return parts


def _is_list_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, list) and any(isinstance(item, kinds) for item in value[:1])
