"""A source's rows, in any layout (tokens, text, steps, a chat or a preference), as a transcript for each roll-out."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from verifier.data.columns import CONTENT_ROLES, Columns, Layout
from verifier.data.endings import FINISH_REASONS
from verifier.data.io.arrow import without_padding
from verifier.data.io.readers import NestedRow, Row
from verifier.data.io.sources import Source
from verifier.data.labels import CORRECT, INCORRECT, as_label, is_null
from verifier.data.limits import text_size
from verifier.data.references import as_reference
from verifier.data.rows.chats import looks_like_chat, parsed_chat, prompt_of_chat, split_chat, without_keys
from verifier.data.rows.dialects.message import refuse_media
from verifier.data.rows.hints import find_layout, oddities
from verifier.data.rows.messages import Content, as_content, as_mask, check_parallel, is_list_of, is_replies
from verifier.data.rows.preferences import read_preference
from verifier.data.rows.problems import DATA_RULES, Problems
from verifier.data.rows.prompts import template_options, with_parts
from verifier.data.transcript import Transcript
from verifier.runtime.console import warn_once
from verifier.runtime.errors import UserError, located

COLLECTED = {"tokenizer_fingerprint", "prompt_format"}
"""The columns in which `verifier collect` says how its ids were made."""


@dataclass(frozen=True)
class Group:
    """One row's roll-outs."""

    place: str
    row: Row
    layout: Layout
    transcripts: list[Transcript]
    """With checked content. Only `chosen` and `rejected` have their labels yet."""
    flat: bool
    """The row held one roll-out and not a list of them."""
    problem: int | None
    """Equal for the rows of one problem. None for a row that is a problem by itself."""
    prompt: int | None
    """The same by the prompt alone, which means the same in every file, as a column of ids does not."""

    @property
    def is_preference(self) -> bool:
        """Its roll-outs are compared only with each other."""
        return "chosen" in self.layout or "a" in self.layout

    @property
    def collected_in(self) -> str | None:
        """The prompt format, as JSON, in which `verifier collect` made the row."""
        return str(self.row["prompt_format"]) if self.row.keys() >= COLLECTED else None

    @property
    def size(self) -> int:
        """Roughly how much there is to read, in characters or ids."""
        contents = {id(content): content for item in self.transcripts for content in item[:2]}
        return sum(text_size(content) or len(content) for content in contents.values())


def read_groups(
    source: Source, columns: Columns, prompts_only: bool = False, problem_rules: int = DATA_RULES
) -> Iterator[Group]:
    """How every command reads its rows. With `prompts_only`, a group is the row's prompt with no completion."""
    problems = Problems(columns, problem_rules)
    said: set[str] = set()
    for place, row in source.rows(columns):
        with located(place):
            group = _read_group(place, row, columns, problems, prompts_only)
        for oddity in oddities(group.transcripts):
            if oddity not in said and len(said) < 16:
                said.add(oddity)
                warn_once(f"{place}: {oddity}")
        yield group


def _read_group(place: str, row: Row, columns: Columns, problems: Problems, prompts_only: bool) -> Group:
    refuse_media(row)
    layout = find_layout(row, columns, roll_outs=not prompts_only)
    cells = {layout[role]: _cell(row[layout[role]], role, columns) for role in CONTENT_ROLES if role in layout}
    read = _read_prompt if prompts_only else _read_roll_outs
    bare, flat = read(NestedRow(row | cells), layout, columns)
    prompts = {id(item.prompt): item.prompt for item in bare}
    prompts = {key: with_parts(prompt, row, layout) for key, prompt in prompts.items()}
    options = template_options(row, layout, list(cells.values()))
    if key := layout.get("reference"):
        options["reference"] = as_reference(row[key])
    transcripts = [item._replace(prompt=prompts[id(item.prompt)], **options) for item in bare]
    return Group(place, row, layout, transcripts, flat, *problems.identify(row, layout, transcripts, bare))


def _cell(cell: Any, role: str, columns: Columns) -> Any:
    cell = without_padding(parsed_chat(cell)) if role == "messages" else cell
    return without_keys(without_padding(cell), columns.metadata_keys) if columns.metadata_keys else cell


def _read_prompt(row: Row, layout: Layout, columns: Columns) -> tuple[list[Transcript], bool]:
    prompt = prompt_of_chat(row[layout["messages"]]) if "messages" in layout else row[layout["prompt"]]
    return [Transcript(as_content(prompt), np.empty(0, np.int32), False)], True


def _read_roll_outs(row: Row, layout: Layout, columns: Columns) -> tuple[list[Transcript], bool]:
    """With their prompts as the prompt's own column has them; and whether the row is flat."""
    if "messages" in layout:
        with located(f"column {layout['messages']!r}"):
            items, flat = [Transcript(*split_chat(row[layout["messages"]]))], True
    elif "completion" in layout:
        completions, flat = _read_completions(row, layout, columns.steps)
        prompts = _read_prompts(row, layout["prompt"], len(completions))
        items = list(map(Transcript, prompts, completions))
    else:
        prompt, replies, first = read_preference(row, layout)
        items, flat = [Transcript(prompt, reply) for reply in replies], False
        if "chosen" in layout:
            items = [item._replace(label=CORRECT if i < first else INCORRECT) for i, item in enumerate(items)]
    if key := layout.get("finished"):
        items = [x._replace(finished=y) for x, y in zip(items, _read_finished(row, key, len(items)), strict=True)]
    if (key := layout.get("mask")) and not is_null(row[key]):
        items = [x._replace(mask=y) for x, y in zip(items, _read_masks(row, key, items, flat), strict=True)]
    if columns.steps:
        with located("--steps"):
            items = [item.as_steps() for item in items]
            items = [item._replace(completion=as_content(item.completion)) for item in items]
    return items, flat


def _read_completions(row: Row, layout: Layout, steps: bool) -> tuple[list[Any], bool]:
    cell, name = row[layout["completion"]], layout["completion"].lower()
    if steps:
        return (cell, False) if is_list_of(cell, list) else ([cell], True)
    if not is_replies(cell):
        several = is_list_of(cell, str, list) or _are_chat_objects(cell) or (cell == [] and name != "completion")
    elif "label" in layout and row[layout["label"]] is not None:  # They may be the turns of one roll-out too.
        several = isinstance(row[layout["label"]], list)
    else:
        several = name == "completions" or (len(cell) > 1 and name != "completion")
    with located(f"column {layout['completion']!r}"):
        return [as_content(item) for item in (cell if several else [cell])], not several


def _read_prompts(row: Row, key: str, count: int) -> list[Content]:
    cell = row[key]
    shared = not (is_list_of(cell, list) or _are_chat_objects(cell) or (cell == [] and not count))
    with located(f"column {key!r}"):
        prompts = [as_content(cell)] * count if shared else [as_content(item) for item in cell]
    check_parallel(key, prompts, count)
    return prompts


def _read_finished(row: Row, key: str, count: int) -> list[bool]:
    """From flags, or from the reasons that a server gave for stopping. A null says nothing, so the reply has ended."""
    cells = row[key] if isinstance(row[key], list) else [row[key]] * count
    cells = [cell.get("type", cell) if isinstance(cell, dict) else cell for cell in cells]  # SGLang's
    flags = [FINISH_REASONS.get(cell.strip().lower(), cell) if isinstance(cell, str) else cell for cell in cells]
    check_parallel(key, flags, count)
    try:
        return [is_null(flag) or as_label(flag) == CORRECT for flag in flags]
    except UserError as error:
        raise UserError(
            f"column {key!r} must hold true, false, or a finish reason such as stop or length, and has "
            f"{reprlib.repr(row[key])}. If it says something else, pass --metadata-keys {key}"
        ) from error


def _read_masks(row: Row, key: str, items: list[Transcript], flat: bool) -> list[Any]:
    cells = [row[key]] if flat or not isinstance(row[key], list) else row[key]
    check_parallel(key, cells, len(items))
    if not all(isinstance(item.completion, np.ndarray) for item in items):
        raise UserError(f"column {key!r} needs roll-outs that are token ids")
    return [None if cell is None else as_mask(cell, len(x.completion)) for cell, x in zip(cells, items, strict=True)]


def _are_chat_objects(cell: Any) -> bool:
    """Such as a list of ATIF trajectories."""
    return is_list_of(cell, dict) and looks_like_chat(cell[0])
