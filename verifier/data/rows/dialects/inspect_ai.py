"""Inspect's messages, which are OpenAI's with a `source`, flat tool calls, and a tool's error beside its result."""

from typing import Any

from verifier.data.rows.dialects.message import Message, entries_in
from verifier.data.rows.dialects.openai_chat import read_message

_METADATA = {"source", "internal", "execution_id", "view", "parse_error", "cache_breakpoint", "refusal", "redacted"}


def matches(entry: dict[str, Any]) -> bool:
    calls = entry["tool_calls"] if isinstance(entry.get("tool_calls"), list) else []
    named = any(isinstance(x, dict) and isinstance(x.get("function"), str) for x in [entry, *calls])
    return isinstance(entry.get("role"), str) and (named or entry.get("source") in ("input", "generate", "operator"))


def read(entry: dict[str, Any]) -> list[Message]:
    said = _renamed(entry)
    if isinstance(content := said.get("content"), list):
        said["content"] = [_part(part) if isinstance(part, dict) else part for part in content]
    if isinstance(error := said.get("error"), dict):
        said |= {"content": f"Error: {error.get('message')}", "error": None}  # as the policy is shown it
    if said["role"] == "user":
        said.pop("tool_call_id", None)
    return [read_message(said | {"tool_calls": list(map(_renamed, entries_in(said.get("tool_calls"), "tool_calls")))})]


def _renamed(entry: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in entry.items() if key not in _METADATA}
    return kept | {"name": kept.pop("function"), "function": None} if isinstance(kept.get("function"), str) else kept


def _part(part: dict[str, Any]) -> dict[str, Any]:
    if part.get("type") != "reasoning":
        return _renamed(part)
    thought = part.get("summary" if part.get("redacted") else "reasoning")  # What is redacted is encrypted.
    return {"type": "reasoning", "text": thought or ""}
