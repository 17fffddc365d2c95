"""A chat in any dialect as messages, and where its prompt ends. The RL adapters import this, so it needs no numpy."""

import json
import reprlib
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from verifier.data.limits import check_nesting, check_size, check_text
from verifier.data.rows.dialects import is_entry, read_messages
from verifier.data.rows.dialects.message import Message, as_json, message, refuse_unknown, split_content
from verifier.runtime.errors import UserError

_ENTRIES = ("steps", "messages", "conversations")
"""Where an object that is a whole chat has them: ATIF's, a request's or mini-swe-agent's, and ShareGPT's."""
_BESIDE_ENTRIES = {
    *("system", "tools", "agent", "schema_version", "session_id", "trajectory_id", "notes", "final_metrics"),
    *("subagent_trajectories", "info", "trajectory_format", "instance_id"),
}


def as_messages(chat: Any) -> list[Any]:
    """From a list of entries, one entry, or an object that holds the list. What has been read before is kept."""
    entries, system = [chat] if isinstance(chat, dict) else chat, None
    if isinstance(entries, list) and entries and all(type(entry) is Message for entry in entries):
        return entries
    if key := _entries_key(chat):
        refuse_unknown(chat, "a chat", {key, *_BESIDE_ENTRIES})
        entries, system = chat[key], chat.get("system")
    if not isinstance(entries, list | tuple) or not entries or not all(isinstance(x, dict) for x in entries):
        raise UserError(f"expected messages, and found {reprlib.repr(chat)}")
    check_nesting(list(entries))
    if not (messages := with_system(read_messages(list(entries)), system)):
        raise UserError("every step of this chat is a sub-agent's")
    check_size([found["content"] for found in messages])
    for found in messages:
        check_text(found["content"])
        if len(found) > 2:
            check_text(as_json(found | {"content": ""}))
    return messages


def parsed_chat(cell: Any) -> Any:
    """Data sets often hold a whole chat as JSON text, since its shape differs by row."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def looks_like_chat(cell: Any) -> bool:
    """Whether it begins as one. Other JSON may have a `role` or a `from` too."""
    chat = parsed_chat(cell)
    entries = chat[key] if (key := _entries_key(chat)) else chat
    if not isinstance(entries, list) or not entries or not is_entry(entries[0]):
        return False
    try:
        return all(x["role"] in ("system", "developer", "user", "assistant") for x in read_messages(entries[:1])[:1])
    except UserError:
        return entries[0].get("role") in ("system", "user", "assistant") and "content" in entries[0]


def without_keys(value: Any, keys: Collection[str]) -> Any:
    """Messages, or lists or a chat of them, without these keys. A call's arguments and a tool's result stay whole."""
    if isinstance(value, list):
        return [without_keys(item, keys) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if key not in keys}
    return kept | {key: without_keys(kept[key], keys) for key in (_entries_key(value), "tool_calls") if key in kept}


def tools_in(chat: Any) -> Any:
    """The tool schemas that a chat carries with it, if any."""
    if not _entries_key(chat):
        return None
    agent = chat.get("agent")
    return parsed_chat(agent.get("tool_definitions") if isinstance(agent, dict) else chat.get("tools")) or None


def with_system(messages: list[Any], system: Any) -> list[Any]:
    """Anthropic's form and ShareGPT keep the system prompt beside the messages."""
    if not messages or not (text := split_content(system)[0] if system else ""):
        return messages
    if messages[0]["role"] not in ("system", "developer"):
        return [message("system", text), *messages]
    if text.strip() not in messages[0]["content"]:
        raise UserError("the chat has a system message, and another system prompt stands beside it")
    return messages


def split_chat(chat: Any) -> tuple[list[Any], list[Any]]:
    """The prompt, and all from the policy's first reply on."""
    messages = as_messages(chat)
    prompt = prompt_of_chat(messages)
    if not prompt:
        raise UserError(
            "a chat needs a prompt, and this begins with the policy's reply. Put the task before it as a user message, "
            "or name the column of the task with --prompt-key and this one with --completion-key"
        )
    if len(prompt) == len(messages):
        raise UserError("a chat needs a prompt and then an assistant message")
    return prompt, messages[len(prompt) :]


def prompt_of_chat(chat: Any) -> list[Any]:
    """All before the policy's first reply. A greeting before the user's first message is no reply."""
    messages = as_messages(chat)
    replies = [i for i, found in enumerate(messages) if found["role"] == "assistant"]
    asked = next((i for i, found in enumerate(messages) if found["role"] == "user"), 0)
    greets = replies and replies[0] + 1 == asked and "tool_calls" not in messages[replies[0]]
    if greets and (len(replies) > 1 or replies[0] == 0):
        del replies[0]
    return messages[: min(replies, default=len(messages))]


def _entries_key(chat: Any) -> str | None:
    if not isinstance(chat, dict) or is_entry(chat):
        return None
    return next((key for key in _ENTRIES if isinstance(chat.get(key), list)), None)
