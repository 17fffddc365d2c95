"""The steps of an Agent Trajectory Interchange Format (ATIF) object, as Harbor and its converters write them."""

from typing import Any

from verifier.data.rows.dialects.message import (
    Message,
    entries_in,
    message,
    one_reasoning,
    refuse_unknown,
    result_text,
    split_content,
    tool_call,
)

_ROLES = {"system": "system", "user": "user", "agent": "assistant"}
_KEYS = {"source", "message", "reasoning_content", "tool_calls", "observation", "is_copied_context"}
_METADATA = {"model_name", "reasoning_effort", "llm_call_count"}


def matches(entry: dict[str, Any]) -> bool:
    return isinstance(entry.get("source"), str) and entry["source"] in _ROLES and entry.get("role") is None


def read(step: dict[str, Any]) -> list[Message]:
    """What was said, and then what came back."""
    if _is_subagents(step):
        return []
    refuse_unknown(step, "an ATIF step", _KEYS | _METADATA)
    role, (text, thought) = _ROLES[step["source"]], split_content(step.get("message"))
    said = message(
        role,
        text,
        reasoning_content=one_reasoning([thought, step.get("reasoning_content")]),
        tool_calls=list(map(_call, entries_in(step.get("tool_calls"), "tool_calls"))),
        weight=0 if role == "assistant" and step.get("is_copied_context") else None,
    )
    results = []
    for observation in entries_in(step.get("observation"), "observation"):
        refuse_unknown(observation, "an ATIF observation", {"results"})
        results += entries_in(observation.get("results"), "results")
    answers = [_result(result, "tool" if role == "assistant" else "user") for result in results]
    return [said, *(answer for answer in answers if answer["content"] or role == "assistant")]


def _is_subagents(step: dict[str, Any]) -> bool:
    """Claude Code's trials have a sub-agent's steps among the policy's, which saw only its report."""
    return isinstance(extra := step.get("extra"), dict) and bool(extra.get("is_sidechain"))


def _call(call: dict[str, Any]) -> dict[str, Any]:
    name = "function_name" if call.get("function_name") else "tool_name"
    refuse_unknown(call, "an ATIF tool call", {"tool_call_id", name, "arguments"})
    return tool_call(call.get(name), call.get("arguments"), call.get("tool_call_id"))


def _result(result: dict[str, Any], role: str) -> Message:
    refuse_unknown(result, "an ATIF result", {"source_call_id", "content", "subagent_trajectory_ref"})
    return message(role, result_text(result.get("content")), tool_call_id=result.get("source_call_id"))
