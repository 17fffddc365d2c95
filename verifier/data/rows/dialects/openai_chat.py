"""OpenAI's chat messages, with the variations of LangChain, Llama, LiteLLM, OpenRouter and the agent harnesses."""

import re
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
    role_of,
    split_content,
    tool_call,
    weight_of,
)
from verifier.runtime.errors import UserError

_LANGCHAIN_TYPES = ("system", "human", "ai", "tool")
_REASONING_BLOCKS = ("thinking_blocks", "reasoning_details")
_ARGUMENTS = ("arguments", "args", "parameters", "input")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_WEIGHTS = ("weight", "loss_mask")
_SAID = {"content", "refusal", "tool_calls", "function_call", *REASONING_FIELDS, *_REASONING_BLOCKS}
_KEYS = {"role", "type", "name", "tool_call_id", *_SAID, *_WEIGHTS}


def matches(entry: dict[str, Any]) -> bool:
    return isinstance(entry.get("role"), str) or entry.get("type") in _LANGCHAIN_TYPES


def read(entry: dict[str, Any]) -> list[Message]:
    return [read_message(entry)]


def read_message(entry: dict[str, Any]) -> Message:
    if not matches(entry) or not entry.keys() & _SAID:
        raise UserError(f"a message needs a role and a content, and this is {reprlib.repr(entry)}")
    role, entry = role_of(entry.get("role") or entry["type"]), _flattened(entry)
    if role == "function_call":
        return read_message(entry | _as_calls(entry.get("content")))
    flags = {"error"} if isinstance(entry.get("error"), bool) else set()  # tau2-bench's, which the agent is not shown
    refuse_unknown(entry, f"a message of role {role!r}", _KEYS | flags)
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


def _flattened(entry: dict[str, Any]) -> dict[str, Any]:
    """LangChain keeps a provider's own fields apart, with a second copy of the calls. pandas has NaN for null."""
    provided = entry.get("additional_kwargs")
    if not isinstance(provided, dict):
        return {key: value for key, value in entry.items() if value == value}
    parsed = {key: value for key, value in entry.items() if key != "additional_kwargs" and value not in (None, [])}
    return provided | parsed


def _as_calls(text: Any) -> dict[str, Any]:
    """As LLaMA-Factory and ms-swift write a reply's calls: JSON, perhaps after its reasoning."""
    thought = _THOUGHT.match(text) if isinstance(text, str) else None
    said = {"role": "assistant", "content": "", "tool_calls": text[thought.end() :] if thought else text}
    return said | ({"reasoning": thought[1]} if thought else {})


def read_call(call: dict[str, Any]) -> dict[str, Any]:
    kind = "custom" if call.get("type") == "custom" else "function"
    function = call[kind] if isinstance(call.get(kind), dict) else call
    refuse_unknown(function, "a tool call", {"type", "name", *_ARGUMENTS})
    if function is not call:
        refuse_unknown(call, "a tool call", {"type", kind})
    given = [key for key in _ARGUMENTS if function.get(key) is not None]
    if len(given) > 1:
        raise UserError(f"a tool call has its arguments twice, under {given[0]!r} and {given[1]!r}")
    return tool_call(function.get("name"), function[given[0]] if given else None, call.get("id"))
