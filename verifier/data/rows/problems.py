"""What "the same problem" means, for the validation split, the sampler and the report alike."""

import json
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from verifier.data.columns import Columns
from verifier.data.rows.messages import Content, as_content
from verifier.runtime.errors import UserError


def identify(row: dict[str, Any], prompts: Iterable[Content], columns: Columns) -> tuple[int | None, int | None]:
    """The row's problem, which --problem-key gives or else its prompt; and its prompt."""
    prompt = _prompt_of_row(row, prompts, columns)
    key = columns.require("problem", row) if columns.problem_key else columns.find("problem", row)
    return _by_key(row[key], key) if key else prompt, prompt


def _prompt_of_row(row: dict[str, Any], prompts: Iterable[Content], columns: Columns) -> int | None:
    """By its text, if that stands beside ids. None for a row whose roll-ins do not show where the prompt ends."""
    distinct = list({id(prompt): prompt for prompt in prompts}.values())
    if distinct and isinstance(distinct[0], np.ndarray) and (key := columns.find("question", row)):
        text = row[key]
        if text and (isinstance(text, str) or (isinstance(text, list) and isinstance(text[0], dict))):
            return problem_of(as_content(text))
    found = {problem_of(prompt) for prompt in distinct}
    return found.pop() if len(found) == 1 and (len(distinct[0]) or isinstance(distinct[0], str)) else None


def problem_of(prompt: Content) -> int:
    """Spaces at the ends of the text and of its lines do not count, nor does a reply that has begun."""
    if isinstance(prompt, np.ndarray):
        return xxhash.xxh3_64_intdigest(prompt.astype(np.int64).tobytes())
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    return _digest([(message["role"], _tidy(message["content"])) for message in asked])


def exactly(prompt: Content) -> str:
    if isinstance(prompt, np.ndarray):
        return str(prompt.tolist())
    return str([("user", prompt)] if isinstance(prompt, str) else [(x["role"], x["content"]) for x in prompt])


def problem_of_place(place: str) -> int:
    return _digest({"place": place})


def _by_key(entry: Any, key: str) -> int:
    """7, 7.0 and "7" are one entry, since formats differ in what they make of it."""
    if entry is None or entry != entry or not str(entry).strip():
        raise UserError(f"column {key!r} is empty, and --problem-key needs an entry in each row")
    if isinstance(entry, float) and entry.is_integer():
        entry = int(entry)
    return _digest(entry if isinstance(entry, dict | list) else _tidy(str(entry)))


def _tidy(text: str) -> str:
    return "\n".join(line.rstrip() for line in unicodedata.normalize("NFC", text).strip().splitlines())


def _digest(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(value, sort_keys=True, default=str).encode())
