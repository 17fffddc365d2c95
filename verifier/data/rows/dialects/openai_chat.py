"""OpenAI's chat messages, with the variations of LangChain, Llama, LiteLLM, OpenRouter and the agent harnesses."""

import reprlib
from typing import Any

from verifier.data.reasoning import REASONING_FIELDS
from verifier.data.rows.dialects.message import (
    Message,
    entries_in,
    message,
    one_reasoning,
    refuse_unknown,
    result_text,
    split_content,
    tool_call,
    weight_of,
)
from verifier.runtime.errors import UserError

_ROLES = {"function": "tool", "human": "user", "ai": "assistant", "exit": "user"}  # mini-swe-agent ends with an exit.
_REASONING_BLOCKS = ("thinking_blocks", "reasoning_details")
_ARGUMENTS = ("arguments", "args", "parameters", "input")
_WEIGHTS = ("weight", "loss_mask")
_SAID = {"content", "refusal", "tool_calls", "function_call", *REASONING_FIELDS, *_REASONING_BLOCKS}
_KEYS = {"role", "type", "name", "tool_call_id", *_SAID, *_WEIGHTS}


def matches(entry: dict[str, Any]) -> bool:
    return isinstance(entry.get("role"), str)


def read(entry: dict[str, Any]) -> list[Message]:
    return [read_message(entry)]


def read_message(entry: dict[str, Any]) -> Message:
    if not matches(entry) or not entry.keys() & _SAID:
        raise UserError(f"a message needs a role and a content, and this is {reprlib.repr(entry)}")
    role = entry["role"].strip().lower()
    role = _ROLES.get(role, role)
    flags = {"error"} if isinstance(entry.get("error"), bool) else set()  # tau2-bench's, which the agent is not shown
    refuse_unknown(entry, f"a {role!r} message", _KEYS | flags)
    text, thought = (result_text(entry.get("content")), "") if role == "tool" else split_content(entry.get("content"))
    thoughts = [entry.get(key) for key in REASONING_FIELDS]
    thoughts += ["".join(split_content(entry.get(key))) for key in _REASONING_BLOCKS]
    calls = [call for key in ("tool_calls", "function_call") for call in entries_in(entry.get(key), key)]
    return message(
        role,
        text + split_content(entry.get("refusal"))[0],
        reasoning_content=one_reasoning([thought, *thoughts]),
        tool_calls=list(map(read_call, calls)),
        weight=weight_of(entry, *_WEIGHTS) if role == "assistant" else None,
        name=entry.get("name"),
        tool_call_id=entry.get("tool_call_id"),
    )


def read_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    refuse_unknown(function, "a tool call", {"type", "name", *_ARGUMENTS})
    if function is not call:
        refuse_unknown(call, "a tool call", {"type", "function"})
    given = [key for key in _ARGUMENTS if function.get(key) is not None]
    if len(given) > 1:
        raise UserError(f"a tool call has its arguments twice, under {given[0]!r} and {given[1]!r}")
    return tool_call(function.get("name"), function[given[0]] if given else None, call.get("id"))
