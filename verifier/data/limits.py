"""The limits on input, past which it is refused before any work is spent on it."""

from typing import Any

from verifier.runtime.errors import UserError

MAX_TEXT = 2_000_000
"""Characters in a prompt or a completion. Tokenising takes hundreds of bytes for each."""
MAX_ROW = 1 << 28
"""Characters in a line of JSONL, and bytes in a row of Parquet or in one of a trial's files."""
MAX_CELL = 1 << 25
"""Characters in a line or a cell of CSV, and bytes in a string of JSON or Parquet."""
MAX_NESTING = 64
TOO_DEEP = f"lists and objects are nested more than {MAX_NESTING} deep"


def text_size(value: Any) -> int:
    """The characters in a text, or in all that messages hold."""
    if isinstance(value, dict | list):
        return sum(map(text_size, [*value, *value.values()] if isinstance(value, dict) else value)) + len(value)
    return len(value) if isinstance(value, str) else 0


def check_size(*contents: Any) -> None:
    if (size := max(map(text_size, contents))) > MAX_TEXT:
        raise UserError(f"a text of {size:,} characters is over the limit of {MAX_TEXT:,}: cut it, or leave it out")


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        contents = (part.values() if isinstance(part, dict) else part for part in level)
        nested = (items for items in contents if not set(map(type, items)) <= {int, float, str})  # quick on ids
        if not (level := [item for items in nested for item in items if isinstance(item, dict | list)]):
            return
    raise UserError(TOO_DEEP)


def check_text(text: str) -> str:
    check_size(text)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"the text holds half a character, {text[error.start]!a}, at {error.start}") from None
    return text
