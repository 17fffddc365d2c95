"""Anthropic's messages, whose tool calls and results are blocks of the content."""

from itertools import groupby
from typing import Any

from verifier.data.rows.dialects.message import Message, message, refuse_unknown, result_text
from verifier.data.rows.dialects.openai_chat import read_message


def matches(entry: dict[str, Any]) -> bool:
    """Blocks of text and thinking alone are read as OpenAI's parts are."""
    blocks = entry.get("content")
    return (
        entry.get("role") != "tool" and isinstance(blocks, list) and any(_is_call(x) or _is_result(x) for x in blocks)
    )


def read(entry: dict[str, Any]) -> list[Message]:
    refuse_unknown(entry, "a message with tool blocks", {"role", "type", "name", "content", "weight", "loss_mask"})
    messages: list[Message] = []
    for are_results, run in groupby(entry["content"], _is_result):
        blocks = list(run)
        messages += map(_result, blocks) if are_results else [_said(entry, blocks)]
    return messages


def _said(entry: dict[str, Any], blocks: list[Any]) -> Message:
    parts = [block for block in blocks if not _is_call(block)]
    calls = [{key: x for key, x in block.items() if key != "caller"} for block in blocks if _is_call(block)]
    return read_message(entry | {"content": parts, "tool_calls": calls})


def _result(block: dict[str, Any]) -> Message:
    refuse_unknown(block, "a tool_result block", {"type", "tool_use_id", "content", "is_error"})
    text = "[error] " * bool(block.get("is_error")) + result_text(block.get("content"))
    return message("tool", text, tool_call_id=block.get("tool_use_id"))


def _is_call(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "tool_use"


def _is_result(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "tool_result"
