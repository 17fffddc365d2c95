"""A preference, in any layout, as a prompt, its preferred replies and its other replies."""

import os
import re
import reprlib
from typing import Any

import numpy as np

from verifier.data.columns import Layout
from verifier.data.labels import CORRECT, INCORRECT, is_null
from verifier.data.rows.dialects.message import message
from verifier.data.rows.messages import Content, as_content, is_list_of, is_replies
from verifier.runtime.errors import UserError, located

_DIALOGUE_BEGINS = re.compile(r"\s*(?:### )?(?:Human|HUMAN|User|USER):")  # in one text, as in HH-RLHF
_REPLY_BEGINS = re.compile(r"\n\n?(?:### )?(?:Assistant|ASSISTANT):")
_VERDICT = re.compile(r"(?:model|response|answer|output|completion|assistant|option)?[_ ]?\[*(\w)(?: ?>+ ?\w)?]*")
_TIE = re.compile(r"tie.*|draw|equal|both.*|neither|.=.")


def read_preference(row: dict[str, Any], layout: Layout) -> tuple[Content, list[Any], int]:
    """The prompt, the replies, and how many of them the first column holds. Whole chats hold their own prompt."""
    keys = [layout[role] for role in (("a", "b") if "a" in layout else ("chosen", "rejected"))]
    with located(f"columns {keys[0]!r} and {keys[1]!r}"):
        first, second = (_replies_in(row[key]) for key in keys)
    sides, prompt = first + second, row[layout["prompt"]] if "prompt" in layout else None
    chats = [side for side in sides if _holds_prompt(side)]
    if chats and len(chats) < len(sides) and isinstance(chats[0], list):  # The others answer its last user turn.
        asked = chats[0][: 1 + max((i for i, said in enumerate(chats[0]) if said["role"] == "user"), default=0)]
        sides = [side if _holds_prompt(side) else asked + _as_reply(side) for side in sides]
    elif prompt is not None and not chats:
        prompt = as_content(prompt)
        if any(isinstance(side, list) for side in sides):  # The form must not tell the preferred from the others.
            sides = list(map(_as_reply, sides))
        if isinstance(prompt, list) and layout["prompt"].lower() != "prompt" and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1] or prompt  # A chat's own reply is what the others replace.
        return prompt, sides, len(first)
    elif is_list_of(prompt, dict) and isinstance(chats[0], list):
        opening: Any = as_content(prompt)
        if opening[0] not in chats[0] and opening[-1]["role"] != "user":  # The chats go on from it.
            sides = [opening + side for side in sides]
    if len({*map(type, sides)}) > 1 or not (shared := min(_prompt_length(sides[0], side) for side in sides[1:])):
        raise UserError(f"{' and '.join(keys)} must start with the same prompt, or have a prompt column beside them")
    return sides[0][:shared], [side[shared:] for side in sides], len(first)


def labels_by_verdict(verdict: Any, layout: Layout) -> tuple[int, int] | None:
    """Of the columns `a` and `b`, from a verdict that names the winner as they do. None for a tie."""
    words = str(int(verdict) if isinstance(verdict, float) and verdict.is_integer() else verdict).strip().lower()
    marks = [layout[side].strip()[-1].lower() for side in "ab"]
    if is_null(verdict) or _TIE.fullmatch(words):
        return None
    if not (winner := _VERDICT.fullmatch(words)) or winner[1] not in marks:
        raise UserError(
            f"the verdict {reprlib.repr(verdict)} does not name {layout['a']!r} or {layout['b']!r} as the winner: "
            f"write {marks[0].upper()}, {marks[1].upper()} or tie"
        )
    return (CORRECT, INCORRECT) if winner[1] == marks[0] else (INCORRECT, CORRECT)


def _replies_in(cell: Any) -> list[Any]:
    several = is_list_of(cell, str, list) or is_replies(cell)
    if cell == []:
        raise UserError("each needs a reply")
    return [as_content(reply) for reply in (cell if several else [cell])]


def _as_reply(side: Any) -> Any:
    if isinstance(side, np.ndarray):
        raise UserError("one reply is token ids and another is messages: give them in one form")
    return [message("assistant", side)] if isinstance(side, str) else side


def _holds_prompt(side: Any) -> bool:
    if isinstance(side, str):
        return bool(_DIALOGUE_BEGINS.match(side) and _REPLY_BEGINS.search(side))
    return isinstance(side, list) and side[0]["role"] != "assistant"


def _prompt_length(a: Any, b: Any) -> int:
    """Of what they share, leaving each something: up to the last reply that both begin, or else a whole word."""
    if isinstance(a, np.ndarray):
        return len(os.path.commonprefix([a[:-1].tolist(), b[:-1].tolist()]))  # noqa: RUF071
    if isinstance(a, str):
        shared = os.path.commonprefix([a[:-1], b[:-1]])  # noqa: RUF071
        if turns := list(_REPLY_BEGINS.finditer(shared)):
            return turns[-1].end()
        return max(shared.rfind(" "), shared.rfind("\n"), 0) or len(shared)
    replies = (
        i for i in range(1, min(len(a), len(b))) if a[i]["role"] == b[i]["role"] == "assistant" != a[i - 1]["role"]
    )
    return max((i for i in replies if a[:i] == b[:i]), default=0)
