"""What to tell the user: which columns look right where none was found, and what is odd about a row that was read."""

import re
from collections.abc import Iterator
from typing import Any

from verifier.data.columns import CONTENT_ROLES, Columns, Layout
from verifier.data.io.csv_file import TOTAL
from verifier.data.io.readers import Row
from verifier.data.limits import check_size
from verifier.data.rows.chats import looks_like_chat
from verifier.data.rows.dialects.message import ROLES
from verifier.data.transcript import Transcript
from verifier.runtime.errors import UserError

_REWARD = re.compile(r"reward|score|correct|success|resolved|passed|outcome|solved|^acc", re.IGNORECASE)
_TOOL_OUTPUT = re.compile(
    r"</(tool_response|tool_result|observation|information)>|\n(user|tool)\n[^\0]{0,20000}?\nassistant\n"
)


def find_layout(row: Row, columns: Columns, roll_outs: bool) -> Layout:
    try:
        layout = columns.layout(row, roll_outs)
    except UserError as error:
        raise _with_hints(error, row, columns, chats=True) from None
    for key in (layout[role] for role in CONTENT_ROLES if role in layout and role != "messages"):
        if isinstance(row[key], str):
            check_size(row[key])
            if looks_like_chat(row[key]):
                raise UserError(
                    f"column {key!r} holds messages as JSON text, which would be scored as that text: "
                    "store them as a list, or name a column that holds the whole chat with --messages-key"
                )
    return layout


def find_label(row: Row, columns: Columns) -> str:
    try:
        return columns.require("label", row)
    except UserError as error:
        raise _with_hints(error, row, columns, chats=False) from None


def oddities(transcripts: list[Transcript]) -> Iterator[str]:
    """What can be read, and is most likely a mistake."""
    for prompt, completion, *_ in transcripts:
        if isinstance(prompt, str) and (not prompt.strip() or TOTAL.fullmatch(prompt)):
            yield f"the prompt is only {prompt.strip()!r}. If the row is a total or a note, remove it"
        if isinstance(completion, str) and not completion.strip():
            yield "a completion is empty. If the row is a total or a note, remove it"
        if isinstance(completion, str) and _TOOL_OUTPUT.search(completion):
            yield (
                "the completion's text seems to hold tool output, which then counts as the policy's own and carries "
                "loss. Give the roll-out as messages, or as token ids with a roll_outs_mask."
            )
        for said in (said for content in (prompt, completion) if isinstance(content, list) for said in content):
            if said["role"] not in ROLES:
                yield f"the role {said['role'][:40]!r} is unknown, so its message is no reply and carries no loss"
            elif said["role"] == "user" and not said["content"].strip():
                yield "a user message is empty or null"


def _with_hints(error: UserError, row: Row, columns: Columns, chats: bool) -> UserError:
    cells = dict(_cells(row))
    found = {"a chat": [f"--messages-key {name}" for name, cell in cells.items() if chats and looks_like_chat(cell)]}
    if not columns.find("label", row):
        found["a reward"] = [f"--label-key {name}" for name, cell in cells.items() if _is_reward(name, cell)]
    hints = (f". This looks like {what}: {' or '.join(flags[:4])}" for what, flags in found.items() if flags)
    return UserError(str(error) + "".join(hints))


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
