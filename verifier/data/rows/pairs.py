"""Preference pairs: `chosen` and `rejected`, with the prompt beside them or inside both."""

import os
import re
from typing import Any

import numpy as np

from verifier.data.rows.messages import Content, as_content
from verifier.runtime.errors import UserError, located

_DIALOGUE_BEGINS = re.compile(r"\s*(?:### )?(?:Human|HUMAN|User|USER):")
_REPLY_BEGINS = re.compile(r"\n\n?(?:### )?(?:Assistant|ASSISTANT):")  # in a dialogue that is one text, as in HH-RLHF


def read_pair(prompt: Any, chosen: Any, rejected: Any) -> tuple[Content, list[Any]]:
    """The prompt and the two completions. Whole chats hold their own prompt, whatever stands beside them."""
    with located("columns 'chosen' and 'rejected'"):
        sides: list[Any] = [as_content(chosen), as_content(rejected)]
    if prompt is not None and not any(map(_holds_prompt, sides)):
        return as_content(prompt), sides
    if type(sides[0]) is not type(sides[1]) or not (shared := _prompt_length(*sides)):
        raise UserError("chosen and rejected must start with the same prompt, or have a prompt column beside them")
    return sides[0][:shared], [side[shared:] for side in sides]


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
