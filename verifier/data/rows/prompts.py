"""The parts of a prompt that stand in columns of their own: a system prompt, tools, and Alpaca's input and history."""

import re
from typing import Any

import numpy as np

from verifier.data.columns import PROMPT_PARTS, Layout
from verifier.data.io.arrow import without_padding
from verifier.data.io.csv_file import literal
from verifier.data.labels import is_null
from verifier.data.rows.chats import as_messages, tools_in, with_system
from verifier.data.rows.dialects.message import message
from verifier.data.rows.messages import Content, as_content, is_list_of
from verifier.runtime.errors import UserError

RENDERED = re.compile(r"<[|\uff5c]|<s>|<bos>|\[INST]|(system|user)\n.*\nassistant\n", re.DOTALL)
_UNMISTAKABLE = 12  # characters


def with_parts(prompt: Content, row: dict[str, Any], layout: Layout) -> Content:
    """As the policy saw it. Token ids hold every part already, a whole chat all that was said, and a text may."""
    is_chat = "prompt" not in layout or (isinstance(prompt, list) and isinstance(row[layout["prompt"]], str | None))
    for role, add in zip(PROMPT_PARTS, (_with_input, _with_history, with_system), strict=True):
        if role not in layout or isinstance(prompt, np.ndarray) or (is_chat and role != "system"):
            continue
        part = without_padding(row[layout[role]])
        if role == "history" and isinstance(part, str) and (parsed := literal(part)) is not None:
            part = parsed
        if is_null(part) or part == [] or _holds(prompt, part):
            continue
        try:
            if isinstance(prompt, str) and RENDERED.match(prompt):
                raise UserError("the prompt has been through a chat template, and lacks this part")
            as_chat = isinstance(prompt, str) and role != "input"
            asked: Any = [message("user", str(prompt))] if as_chat else prompt
            prompt = as_content(add(asked, part))
        except UserError as error:
            cure = f"If the policy never saw it, pass --metadata-keys {layout[role]}"
            raise UserError(f"column {layout[role]!r}: {error}. {cure}") from error
    return prompt


def template_options(row: dict[str, Any], layout: Layout, contents: list[Any]) -> dict[str, Any]:
    """A transcript's `tools` and `template_kwargs`. A chat among the `contents` may carry the tools."""
    carried = next(filter(None, map(tools_in, contents)), None)
    tools = _option(row, layout.get("tools"), list) or without_padding(carried)
    if tools and layout.get("tools") == "functions":  # OpenAI's older form
        tools = [{"type": "function", "function": x} if isinstance(x, dict) and "type" not in x else x for x in tools]
    return {"tools": tools, "template_kwargs": _option(row, layout.get("template_kwargs"), dict)}


def _option(row: dict[str, Any], key: str | None, kind: type) -> Any:
    """Data sets often hold it as JSON text, since its shape differs by row."""
    if not key or not (cell := row[key]) or is_null(cell):
        return None
    cell = literal(cell) if isinstance(cell, str) else without_padding(cell)
    if not isinstance(cell, kind):
        raise UserError(f"column {key!r} must hold a JSON {'list' if kind is list else 'object'}")
    return cell


def _holds(prompt: Any, part: Any) -> bool:
    """A word or two must stand as a field of their own, since a sentence may happen to have them."""
    if not isinstance(part, str):
        return False
    text = prompt if isinstance(prompt, str) else "\n".join(said["content"] for said in prompt)
    if (part := part.strip()) not in text or len(part) >= _UNMISTAKABLE or RENDERED.match(text):
        return part in text
    return bool(re.search(rf"(?m)(?:^|[:>\]]) *{re.escape(part)} *(?:\r?$|[<\[])", text))


def _with_input(prompt: Any, part: Any) -> Any:
    """On a line after the instruction, as LlamaFactory and ms-swift join them."""
    if not isinstance(part, str | int | float):
        raise UserError("it must be text, to follow the prompt")
    if isinstance(prompt, str) and prompt.strip() and _holds(str(part), prompt):
        raise UserError("it holds the prompt. If it is the whole prompt, name it with --prompt-key")
    if isinstance(prompt, str):
        return f"{prompt}\n{part}" if prompt else str(part)
    if prompt[-1]["role"] != "user":
        raise UserError("the prompt must end in a user message for it to join")
    return [*prompt[:-1], prompt[-1] | {"content": f"{prompt[-1]['content']}\n{part}"}]


def _with_history(chat: Any, part: Any) -> Any:
    if is_list_of(part, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in part):
        part = [{"role": x, "content": y} for turn in part for x, y in zip(("user", "assistant"), turn, strict=True)]
    start = chat[0]["role"] == "system"
    return [*chat[:start], *as_messages(part), *chat[start:]]
