"""The items of OpenAI's Responses API, where one reply is several: its reasoning, its text and each of its calls."""

from typing import Any

from verifier.data.rows.dialects.message import Message, message, refuse_unknown, result_text, split_content, tool_call
from verifier.runtime.errors import UserError

_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


def matches(entry: dict[str, Any]) -> bool:
    """A message with a role is the same in both of OpenAI's forms, so this takes the items that have none."""
    kind = entry.get("type")
    return entry.get("role") is None and isinstance(kind, str) and kind.endswith(("reasoning", "_call", "_output"))


def read(entry: dict[str, Any]) -> list[Message]:
    return [_read_item(entry)]


def join_replies(messages: list[Message]) -> list[Message]:
    """Each reasoning or call item becomes part of the reply that it stands beside."""
    joined: list[Message] = []
    for new in messages:
        last = joined[-1] if joined else None
        if last and last["role"] == new["role"] == "assistant" and _Part in (type(last), type(new)):
            joined[-1] = _joined(last, new)
        else:
            joined.append(new)
    return [Message(x) for x in joined]


class _Part(Message):
    """A part of a reply."""


def _read_item(item: dict[str, Any]) -> Message:
    kind = item["type"]
    if kind == "reasoning":
        refuse_unknown(item, "a reasoning item", {"type", "content", "summary"})
        texts = ("".join(split_content(item.get(key))) for key in ("content", "summary"))
        return _Part(message("assistant", reasoning_content="\n\n".join(dict.fromkeys(filter(None, texts)))))
    if kind in _CALLS:
        refuse_unknown(item, f"a {kind} item", {"type", "call_id", "name", _CALLS[kind]})
        call = tool_call(item.get("name"), item.get(_CALLS[kind]), item.get("call_id"))
        return _Part(message("assistant", tool_calls=[call]))
    if kind in _OUTPUTS:
        refuse_unknown(item, f"a {kind} item", {"type", "call_id", "name", "output"})
        return message("tool", result_text(item.get("output")), name=item.get("name"), tool_call_id=item.get("call_id"))
    raise UserError(f"an item of type {kind!r} is not read: give it as a function_call or its output")


def _joined(first: Message, second: Message) -> Message:
    def both(key: str) -> str:
        return "\n\n".join(filter(None, (first.get(key), second.get(key))))

    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    weight = first.get("weight", second.get("weight"))
    reply = message(
        "assistant", both("content"), reasoning_content=both("reasoning_content"), tool_calls=calls, weight=weight
    )
    return _Part(reply)
