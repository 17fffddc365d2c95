"""Finding a row's columns; or, where they cannot be told, saying which look right and the flags that name them."""

import re
from collections.abc import Iterator
from typing import Any

from verifier.data.columns import Columns
from verifier.data.io.readers import Row
from verifier.data.rows.chats import looks_like_chat
from verifier.runtime.errors import UserError

_REWARD = re.compile(r"reward|score|correct|success|resolved|passed|outcome|solved|^acc", re.IGNORECASE)
_TASK = re.compile(r"(task|instance|problem|question)[_ ]?(id|name)", re.IGNORECASE)


def find_content(row: Row, columns: Columns) -> dict[str, str]:
    try:
        keys = columns.content_keys(row)
    except UserError as error:
        raise _with_hints(error, row, columns, chats=True) from None
    for key in (key for role, key in keys.items() if role != "messages"):
        refuse_chat_as_text(row, key)
    return keys


def refuse_chat_as_text(row: Row, key: str) -> None:
    if isinstance(row[key], str) and looks_like_chat(row[key]):
        raise UserError(
            f"column {key!r} holds messages as JSON text, which would be scored as that text: "
            "store them as a list, or name a column that holds the whole chat with --messages-key"
        )


def find_label(row: Row, columns: Columns) -> str:
    try:
        return columns.require("label", row)
    except UserError as error:
        raise _with_hints(error, row, columns, chats=False) from None


def task_columns(row: Row) -> list[str]:
    return [name for name in row if _TASK.fullmatch(name)]


def _with_hints(error: UserError, row: Row, columns: Columns, chats: bool) -> UserError:
    cells = dict(_cells(row))
    found = {
        "a chat": [f"--messages-key {name}" for name, cell in cells.items() if chats and looks_like_chat(cell)],
        "a reward": [f"--label-key {name}" for name, cell in cells.items() if _is_reward(name, cell)],
        "a task's name": [f"--problem-key {name}" for name in task_columns(row) if not columns.find("problem", row)],
    }
    if columns.find("label", row):
        del found["a reward"]
    return UserError(
        str(error) + "".join(f". This looks like {x}: {' or '.join(y[:4])}" for x, y in found.items() if y)
    )


def _cells(row: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The columns, and then those inside objects, under their dotted names."""
    yield from ((f"{prefix}{name}", cell) for name, cell in row.items())
    for name, cell in row.items():
        if isinstance(cell, dict) and prefix.count(".") < 2 and not looks_like_chat(cell):
            yield from _cells(cell, f"{prefix}{name}.")


def _is_reward(name: str, cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list) and cell else cell
    is_number = isinstance(first, int | float) or (isinstance(first, str) and len(first) < 12)
    return is_number and bool(_REWARD.search(name.rpartition(".")[2]))
