"""One row of any layout (tokens, text, steps, a chat or a pair) as a transcript for each roll-out."""

import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from verifier.data.columns import PAIR_ROLES, Columns
from verifier.data.endings import FINISH_REASONS
from verifier.data.io.arrow import without_padding
from verifier.data.io.csv_file import spelt
from verifier.data.io.readers import NestedRow, Row
from verifier.data.labels import CORRECT, INCORRECT, LabelScale, as_label, outcome_of_steps
from verifier.data.limits import text_size
from verifier.data.rows.chats import (
    looks_like_chat,
    parsed_chat,
    prompt_of_chat,
    split_chat,
    tools_in,
    with_system,
    without_keys,
)
from verifier.data.rows.dialects.message import refuse_media
from verifier.data.rows.hints import find_content, find_label, refuse_chat_as_text
from verifier.data.rows.messages import Content, as_content
from verifier.data.rows.pairs import read_pair
from verifier.data.rows.problems import identify
from verifier.data.transcript import Transcript
from verifier.runtime.errors import UserError, located

COLLECTED = {"tokenizer_fingerprint", "prompt_format"}
"""The columns in which `verifier collect` says how its ids were made."""


@dataclass(frozen=True)
class Group:
    transcripts: list[Transcript]
    """With checked content, and no labels."""
    flat: bool
    """The row held one roll-out and not a list of them."""
    shared_prompt: bool
    """The row held one prompt for all, and not a roll-in for each."""
    problem: int | None
    """Equal for the rows of one problem. None for a row that is a problem by itself."""
    prompt: int | None
    """The same by the prompt alone, which means the same in every file, as a column of ids does not."""
    pair: bool = False
    """The roll-outs are the row's `chosen` and `rejected`."""

    @property
    def prompts(self) -> list[Content]:
        return [item.prompt for item in self.transcripts]

    @property
    def completions(self) -> list[Content]:
        return [item.completion for item in self.transcripts]

    @property
    def layout(self) -> str:
        if self.pair:
            return "pairs"
        if self.transcripts and isinstance(self.transcripts[0].completion, np.ndarray):
            return "tokens"
        return "steps" if any(x.step_ends for x in self.transcripts) else "flat text" if self.flat else "grouped text"

    @property
    def size(self) -> int:
        """Roughly how much there is to read, in characters or ids."""
        contents = self.completions + (self.prompts[:1] if self.shared_prompt else self.prompts)
        return sum(text_size(content) or len(content) for content in contents)


def read_group(row: Row, columns: Columns) -> Group:
    refuse_media(row)
    keys = find_content(row, columns)
    row = NestedRow(row | {key: _content_cell(row[key], columns, role == "messages") for role, key in keys.items()})
    cells = {role: row[key] for role, key in keys.items()}
    if pair := "chosen" in keys:
        prompt, completions = read_pair(*map(cells.get, PAIR_ROLES))
        prompts, flat, shared_prompt = [prompt] * 2, False, True
    elif "messages" in keys:
        with located(f"column {keys['messages']!r}"):
            asked, completion = split_chat(cells["messages"])
        prompts, completions, flat, shared_prompt = [asked], [completion], True, True
    else:
        completions, flat = _read_completions(row, keys["completion"], columns)
        prompts, shared_prompt = _read_prompts(row, keys["prompt"], len(completions))
    prompts = [_with_row_system(prompt, row, columns) for prompt in prompts]
    own_tools = without_padding(next(filter(None, map(tools_in, cells.values())), None))

    count = len(completions)
    finished = [True] * count
    if columns.finished_key:
        finished = _read_finished(row, columns.require("finished", row), count)
    tools, kwargs = (
        template_option(row, columns, role, kind) for role, kind in (("tools", list), ("template_kwargs", dict))
    )
    masks = _read_masks(row, columns, completions, flat)
    transcripts = [
        Transcript(prompt, completion, ended, tools=tools or own_tools, template_kwargs=kwargs, mask=mask)
        for prompt, completion, ended, mask in zip(prompts, completions, finished, masks, strict=True)
    ]
    if columns.steps:
        with located("--steps"):
            transcripts = [item.as_steps() for item in transcripts]
            transcripts = [item._replace(completion=as_content(item.completion)) for item in transcripts]
    return Group(transcripts, flat, shared_prompt, *identify(row, prompts, columns), pair)


def read_prompt(row: Row, columns: Columns) -> Transcript:
    """A row's prompt alone, with an empty completion."""
    refuse_media(row)
    key = None if columns.prompt_key else columns.find("question", row)
    prompt: Any
    if columns.messages_key or (not key and not columns.prompt_key and columns.find("messages", row)):
        cell = _content_cell(row[columns.require("messages", row)], columns, whole_chat=True)
        prompt = prompt_of_chat(cell)
    else:
        refuse_chat_as_text(row, key := key or columns.require("prompt", row))
        prompt = cell = _content_cell(row[key], columns)
    if columns.find("system", row) and looks_like_chat(prompt):
        prompt = _with_row_system(as_content(prompt), row, columns)
    tools = template_option(row, columns, "tools", list) or without_padding(tools_in(cell))
    return Transcript(
        prompt, [], False, tools=tools, template_kwargs=template_option(row, columns, "template_kwargs", dict)
    )


def read_prompt_group(row: Row, columns: Columns) -> Group:
    asked = read_prompt(row, columns)
    asked = asked._replace(prompt=as_content(asked.prompt))
    return Group([asked], True, True, *identify(row, [asked.prompt], columns))


def _content_cell(cell: Any, columns: Columns, whole_chat: bool = False) -> Any:
    cell = without_padding(parsed_chat(cell)) if whole_chat else cell
    return without_keys(without_padding(cell), columns.metadata_keys) if columns.metadata_keys else cell


def _with_row_system(prompt: Content, row: Row, columns: Columns) -> Content:
    if isinstance(prompt, list) and (key := columns.find("system", row)):
        return with_system(prompt, without_padding(row[key]))
    return prompt


def read_labelled(row: Row, group: Group, columns: Columns) -> list[Transcript]:
    """The group's transcripts with their labels."""
    items = group.transcripts
    if group.pair:
        return [items[0]._replace(label=CORRECT), items[1]._replace(label=INCORRECT)]
    key = find_label(row, columns)
    cell = row[key]
    by_step = columns.steps and isinstance(cell, list) and (group.flat or is_list_of(cell, list))
    if not by_step or (group.flat and len(cell) == 1 < len(items[0].step_ends)):
        return [item._replace(label=x) for item, x in zip(items, read_labels(row, key, len(items)), strict=True)]
    check_parallel(key, cells := [cell] if group.flat else cell, len(items))
    labelled = []
    for item, given in zip(items, cells, strict=True):
        if not isinstance(given, list) or len(given) != len(item.step_ends):
            raise UserError(
                f"a solution has {len(item.step_ends)} steps, and column {key!r} must have a label for each"
            )
        labels = read_labels({key: given}, key, len(given))
        labelled.append(item._replace(label=outcome_of_steps(labels), step_labels=tuple(labels)))
    return labelled


def _read_completions(row: Row, key: str, columns: Columns) -> tuple[list[Any], bool]:
    cell, label_key = row[key], columns.find("label", row)
    if columns.steps:
        return (cell, False) if is_list_of(cell, list) else ([cell], True)
    flat = not (
        is_list_of(cell, str, list)
        or _are_chat_objects(cell)
        or (cell == [] and key.lower() != "completion")
        or _are_choices(cell, key, row[label_key] if label_key else None)
    )
    with located(f"column {key!r}"):
        return [as_content(item) for item in ([cell] if flat else cell)], flat


def _read_prompts(row: Row, key: str, count: int) -> tuple[list[Content], bool]:
    cell = row[key]
    shared = not (is_list_of(cell, list) or _are_chat_objects(cell) or (cell == [] and not count))
    with located(f"column {key!r}"):
        prompts = [as_content(cell)] * count if shared else [as_content(item) for item in cell]
    check_parallel(key, prompts, count)
    return prompts, shared


def _read_finished(row: Row, key: str, count: int) -> list[bool]:
    """From flags, or from the reasons that a server gave for stopping."""
    cells = row[key] if isinstance(row[key], list) else [row[key]]
    flags = [FINISH_REASONS.get(cell.strip().lower(), cell) if isinstance(cell, str) else cell for cell in cells]
    try:
        return [flag == CORRECT for flag in read_labels({key: flags}, key, count)]
    except UserError as error:
        raise UserError(
            f"column {key!r} must have, for each of the {count} roll-outs, true, false, or a finish reason "
            f"such as stop or length, and has {reprlib.repr(row[key])}"
        ) from error


def _read_masks(row: Row, columns: Columns, completions: list[Any], flat: bool) -> list[Any]:
    key = columns.find("mask", row)
    if not key or row[key] in (None, ""):
        return [None] * len(completions)
    cells = [row[key]] if flat or not isinstance(row[key], list) else row[key]
    check_parallel(key, cells, len(completions))
    if not all(isinstance(completion, np.ndarray) for completion in completions):
        raise UserError(f"column {key!r} needs roll-outs that are token ids")
    return [None if cell is None else as_mask(cell, len(ids)) for cell, ids in zip(cells, completions, strict=True)]


def as_mask(cell: Any, length: int) -> np.ndarray:
    mask = np.asarray(cell) if isinstance(cell, np.ndarray) or not is_list_of(cell, list) else np.empty(())
    if mask.shape != (length,) or mask.dtype.kind not in "biuf" or not ((mask == 0) | (mask == 1)).all():
        raise UserError(f"a roll-out has {length} tokens, and its roll_outs_mask must have a 0 or a 1 for each")
    return mask.astype(bool)


def template_option(row: Row, columns: Columns, role: str, kind: type) -> Any:
    """A column for the chat template. Data sets often hold it as JSON text, since its shape differs by row."""
    if not (key := columns.find(role, row)) or not (cell := row[key]):
        return None
    cell = spelt(cell) if isinstance(cell, str) else without_padding(cell)
    if not isinstance(cell, kind):
        raise UserError(f"column {key!r} must hold a JSON {'list' if kind is list else 'object'}")
    return cell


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


def _are_choices(cell: Any, key: str, label: Any) -> bool:
    """Whether messages are several replies to one prompt, and not the turns of one."""
    if not is_list_of(cell, dict) or any(not isinstance(x, dict) or x.get("role") != "assistant" for x in cell):
        return False
    if label is not None:
        return isinstance(label, list)
    return key.lower() == "completions" or (len(cell) > 1 and key.lower() != "completion")


def _are_chat_objects(cell: Any) -> bool:
    """Such as a list of ATIF trajectories."""
    return is_list_of(cell, dict) and looks_like_chat(cell[0])


def is_list_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, list) and any(isinstance(item, kinds) for item in value[:1])


def check_scale(scale: LabelScale, row: Row, columns: Columns, place: str) -> None:
    """Where we wrote the row, or it says that the roll-out was cut off, its 2 does mean unfinished."""
    key = columns.find("label", row)
    if key and not row.keys() >= COLLECTED and row.get("finished") is not False:
        scale.check(row[key], place)
