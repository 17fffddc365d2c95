"""The three forms of a prompt or a completion: text, messages and token ids."""

import json
import reprlib
from typing import Any

import numpy as np

from verifier.data.io.arrow import without_padding
from verifier.data.limits import check_nesting
from verifier.data.reasoning import REASONING_FIELDS
from verifier.runtime.errors import UserError

_MEDIA = ("image", "images", "image_url", "input_image", "video", "videos", "audio", "input_audio")
Messages = list[dict[str, Any]]
Content = str | Messages | np.ndarray


def as_content(value: Any) -> Content:
    """`value` checked, as a string, a list of messages with string contents, or an array of ids."""
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, dict):
        return [_message(value)]
    if isinstance(value, np.ndarray) and value.dtype == np.int32 and value.ndim == 1 and value.min(initial=0) >= 0:
        return value
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    if isinstance(value, list | tuple):
        if value and all(isinstance(item, dict) for item in value):
            return [_message(item) for item in value]
        if set(map(type, value)) <= {int} or all(isinstance(item, np.integer) for item in value):
            if value and not 0 <= min(value) <= max(value) < 2**31:
                raise UserError(f"token id {min(value) if min(value) < 0 else max(value)} is outside the vocabulary")
            return np.array(value, np.int32)
    raise UserError(f"expected text, messages or token ids, and found {reprlib.repr(value)}")


def reasoning_of(message: dict[str, Any]) -> str:
    found = [message[field] for field in REASONING_FIELDS if message.get(field)]
    if not all(isinstance(text, str) and text == found[0] for text in found):
        raise UserError(f"a message's reasoning must be one text, and this has {reprlib.repr(found)}")
    return _text(found[0]) if found else ""


def as_template_kwargs(value: Any) -> dict[str, Any]:
    """A chat template's variables, from a mapping or its JSON text."""
    try:
        kwargs = {} if value is None else json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError, RecursionError):
        kwargs = None
    if not isinstance(kwargs, dict):
        raise UserError(f"chat_template_kwargs must be a JSON object, and this is {reprlib.repr(value)}")
    return dict(sorted(kwargs.items()))


def refuse_media(fields: dict[str, Any]) -> None:
    """Of a row or a message. The text alone would be another problem than the one that the policy saw."""
    if found := next((name for name in _MEDIA if _is_media(name, fields.get(name))), None):
        raise UserError(f"this holds {found!r}, and a value model reads text only: images, video and sound are refused")


def _message(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls", *REASONING_FIELDS}:
        raise UserError(f"a message needs a role and a content, and this is {reprlib.repr(message)}")
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    kinds = [str(part.get("type")) for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    refuse_media(message | dict.fromkeys(kinds, True))
    if not isinstance(content, str):
        raise UserError(f"a message's content must be text, and this is {reprlib.repr(content)}")
    check_nesting(message)
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple) or not all(map(_is_call, calls)):
        raise UserError(
            f"tool_calls must be a list of calls that each name a function, and this is {reprlib.repr(calls)}"
        )
    fields = {key: without_padding(value) for key, value in message.items() if value is not None}
    return fields | {"role": message["role"].strip().lower(), "content": _text(content)}


def _is_media(name: str, cell: Any) -> bool:
    """Agent data sets name a container in a column `image`, so text there counts only if it names a picture."""
    if name == "image" and isinstance(cell, str):
        return cell.startswith("data:") or cell.lower().endswith((".png", ".jpg", ".jpeg", ".gif", ".webp"))
    return bool(cell)


def _is_call(call: Any) -> bool:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"the text holds half a character, {text[error.start]!a}, at {error.start}") from None
    return text
