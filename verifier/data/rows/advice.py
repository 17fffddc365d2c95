"""What the user should know of how a file is read, where its first rows could be meant in another way."""

import re
from itertools import islice

from verifier.data.columns import Columns
from verifier.data.io.readers import Row
from verifier.data.io.sources import Source
from verifier.data.rows.hints import find_content, task_columns
from verifier.data.rows.layouts import is_list_of
from verifier.runtime.console import log
from verifier.runtime.errors import located

ROWS = 32
_PROMPT_PARTS = ("system_prompt", "instructions", "functions")
_TOOL_OUTPUT = re.compile(
    r"</(tool_response|tool_result|observation|information)>|\n(user|tool)\n[^\0]{0,20000}?\nassistant\n"
)


def advise(source: Source, columns: Columns) -> None:
    warned = False
    for number, (place, row) in enumerate(islice(source.rows(columns), ROWS)):
        with located(place):
            keys = find_content(row, columns)
        if number == 0:
            _say_how_it_is_read(row, keys, columns)
        cell = row[keys["completion"]] if "completion" in keys else None
        texts = [text for text in (cell if isinstance(cell, list) else [cell]) if isinstance(text, str)]
        if not warned and any(map(_TOOL_OUTPUT.search, texts)):
            warned = True
            log.warning(
                f"{place}: the completion's text seems to hold tool output, which then counts as the policy's own and "
                "carries loss. Give the roll-out as messages, or as token ids with a roll_outs_mask."
            )


def _say_how_it_is_read(row: Row, keys: dict[str, str], columns: Columns) -> None:
    # TRL's layout for steps has the column names of our layout for groups, so only the user can tell them apart.
    if (key := keys.get("completion")) and is_list_of(row[key], str):
        reading = "the steps of one solution, as --steps says"
        if not columns.steps:
            reading = "separate roll-outs of one prompt. If they are one solution's steps, pass --steps"
        log.info("Reading each list in column %r as %s.", key, reading)
    text_prompt = "prompt" in keys and isinstance(row[keys["prompt"]], str)
    for name in (*_PROMPT_PARTS, *["system"] * text_prompt, *["input"] * ("chosen" in keys)):
        if row.get(name) and name not in keys.values():
            log.warning("column %r is not read. If the policy saw it, put it in the prompt or in `tools`", name)
    if "messages" in keys and not columns.find("problem", row) and (tasks := task_columns(row)):
        log.warning(
            "chats count as one problem only if their prompts are equal. "
            f"If trials of one task can begin differently, pass --problem-key {tasks[0]}"
        )
