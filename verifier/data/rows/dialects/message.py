"""The one form that every dialect is read into, and the pieces that dialects build it from.

What an entry holds is rendered, known to be metadata, or refused. It is never dropped.
"""

import json
import reprlib
from collections.abc import Collection, Iterable
from typing import Any

from verifier.runtime.errors import UserError

MEDIA = ("image", "images", "image_url", "input_image", "video", "videos", "audio", "input_audio", "is_audio")
METADATA = {
    *("id", "index", "turn_idx", "step_id", "timestamp", "created_at", "status", "phase", "requestor", "model"),
    *("finish_reason", "stop_reason", "stop_sequence", "usage", "cost", "metrics", "logprobs", "raw_data"),
    *("annotations", "citations", "cache_control", "signature", "encrypted_content", "format"),
    *("metadata", "extra", "extra_content", "provider_specific_fields", "response_metadata", "usage_metadata"),
    *("parsed", "parsed_arguments", "artifact", "example", "meta", "_meta"),
    *("generation_time_seconds", "is_audio", "contains_speech", "chunk_id", "is_final_chunk", "utterance_ids"),
}
"""Keys of a message, a part or a call that hold nothing which the policy read or wrote."""

ROLES = ("system", "developer", "user", "assistant", "tool")
_SYNONYMS = {
    **dict.fromkeys(["human", "exit"], "user"),  # mini-swe-agent ends a chat with an exit.
    **dict.fromkeys(["ai", "gpt", "chatgpt", "model", "bot", "agent"], "assistant"),
    **dict.fromkeys(["function", "observation", "function_response", "tool_response"], "tool"),
    "tool_call": "function_call",
}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_PARTS = ("reasoning", "thinking", "reasoning_text", "reasoning.text", "reasoning.summary", "summary_text")
_PART_KEYS = ("type", "text", "cache_control", "annotations", "citations", "meta", "_meta")
_ENCRYPTED_PARTS = ("redacted_thinking", "reasoning.encrypted")


class Message(dict[str, Any]):
    """A checked message in OpenAI's chat form: `role` and `content`, which is text.

    A reply may have `reasoning_content`, `tool_calls`, and a `weight` of 0 if it carries no loss.
    A tool's result may have `name` and `tool_call_id`.
    """


class UnknownKeys(UserError):
    def __init__(self, holder: str, keys: Iterable[str]) -> None:
        self.keys = list(dict.fromkeys(keys))
        super().__init__(
            f"{holder} has the key {' and the key '.join(map(repr, self.keys))}, neither rendered nor known to be "
            "metadata. If the model should read it, put it in the text. If not, move it under a key 'metadata', "
            f"or pass --metadata-keys {' '.join(map(str, self.keys))}"
        )


def role_of(speaker: str) -> str:
    """Our name for it. `function_call` stands for a reply whose text is its calls."""
    return _SYNONYMS.get(name := speaker.strip().lower(), name)


def message(role: str, content: str = "", **fields: Any) -> Message:
    """Fields that are None or empty are left out."""
    made = Message(role=role, content=content, **{name: x for name, x in fields.items() if not _is_empty(x)})
    if role != "assistant" and "reasoning_content" in made:
        raise UserError(f"a message of role {role!r} holds reasoning, which only the assistant's can")
    if role != "assistant" and (calls := made.pop("tool_calls", None)):  # No template has a place for a user's calls.
        made["content"] += "\n" * bool(content) + as_json([call["function"] for call in calls])
    return made


def tool_call(name: Any, arguments: Any, call_id: Any = None) -> dict[str, Any]:
    """`arguments` stay JSON text if they are given so, since a policy may write JSON that does not parse."""
    if not isinstance(name, str):
        raise UserError(f"a tool call must name a function, and this names {reprlib.repr(name)}")
    function = {"name": name, "arguments": {} if arguments is None else arguments}
    return {"type": "function", **({} if call_id is None else {"id": call_id}), "function": function}


def weight_of(entry: dict[str, Any], *keys: str) -> int | None:
    """0 if one of `keys` says that the reply carries no loss."""
    given = [entry[key] for key in keys if entry.get(key) is not None]
    if any(weight not in (0, 1) for weight in given):
        raise UserError(f"a message's {' or '.join(keys)} must be 0 or 1, and this has {reprlib.repr(given)}")
    return 0 if 0 in given else None


def split_content(content: Any) -> tuple[str, str]:
    """The text and the reasoning of a content, which is text or a list of parts."""
    if content is None or isinstance(content, str):
        return content or "", ""
    parts = [content] if isinstance(content, dict) else content
    if not isinstance(parts, list) or not all(isinstance(part, dict | str) for part in parts):
        raise UserError(f"a message's content must be text, and this is {reprlib.repr(content)}")
    texts, thoughts = [], []
    for part in parts:
        kind = "text" if isinstance(part, str) else part.get("type") or "text"
        refuse_media({str(kind): True})
        if kind in _REASONING_PARTS:
            thoughts.append(_text_of(part, "text", "thinking", "reasoning", "summary"))
        elif isinstance(kind, str) and kind in _TEXT_PARTS:
            texts.append(part if isinstance(part, str) else _text_of(part, _TEXT_PARTS[kind]))
        elif kind not in _ENCRYPTED_PARTS:
            raise UserError(f"a message has a part of type {kind!r}, which is not read: give it as text, or remove it")
    return "".join(texts), "\n\n".join(filter(None, thoughts))


def result_text(result: Any) -> str:
    """What a tool returned: text, typed parts, or any other value, which is written as JSON."""
    if result is None or isinstance(result, str):
        return result or ""
    if isinstance(result, list) and result and all(map(_is_part, result)):
        return split_content(result)[0]
    return as_json(result)


def one_reasoning(found: Iterable[Any]) -> str:
    """Gateways repeat a reply's reasoning under several keys, with its blocks joined in their own ways."""
    texts = [text for text in found if text]
    if not all(isinstance(text, str) for text in texts) or len({"".join(text.split()) for text in texts}) > 1:
        raise UserError(f"a message's reasoning must be one text, and this has {reprlib.repr(texts)}")
    return texts[0] if texts else ""


def entries_in(value: Any, key: str) -> list[dict[str, Any]]:
    """A list of objects, from that, from one object, or from the JSON text of either."""
    try:
        found = json.loads(value) if isinstance(value, str) and value else value or []
    except (ValueError, RecursionError):
        found = None
    entries = [found] if isinstance(found, dict) else found
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        hint = ", which each name a function" if "call" in key else ""
        raise UserError(f"{key} must be a list of objects{hint}, and this is {reprlib.repr(value)}")
    return entries


def refuse_unknown(entry: dict[str, Any], what: str, known: Collection[str]) -> None:
    refuse_media(entry)
    if keys := _unknown_keys(entry, {*known, *METADATA}):
        raise UnknownKeys(what, keys)


def refuse_media(fields: dict[str, Any]) -> None:
    """Of a row or a message. The text alone would be another problem than the one that the policy saw."""
    if found := next((name for name in MEDIA if _is_media(name, fields.get(name))), None):
        raise UserError(f"this holds {found!r}, and a value model reads text only: images, video and sound are refused")


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _unknown_keys(entry: dict[str, Any], known: Collection[str]) -> list[str]:
    return [key for key, value in entry.items() if key not in known and not _is_empty(value)]


def _text_of(part: dict[str, Any], *keys: str) -> str:
    refuse_unknown(part, "a part of a message", {"type", *keys})
    texts = [part[key] for key in keys if part.get(key) is not None]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise UserError(f"a message's content must be text, and this is {reprlib.repr(part)}")
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


def _is_part(value: Any) -> bool:
    """And not a record that a tool has returned, which may have a `text` or a `type` of its own."""
    if not isinstance(value, dict) or not isinstance(kind := value.get("type"), str):
        return False
    if kind in MEDIA:
        return bool(value.keys() & {"source", "data", "image", "image_url", "input_audio"})
    return kind in _TEXT_PARTS and "text" in value and not _unknown_keys(value, _PART_KEYS)


def _is_media(name: str, cell: Any) -> bool:
    """Agent data sets name a container in a column `image`, so text there counts only if it names a picture."""
    if name == "image" and isinstance(cell, str):
        return cell.startswith("data:") or cell.lower().endswith((".png", ".jpg", ".jpeg", ".gif", ".webp"))
    return bool(cell)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)
