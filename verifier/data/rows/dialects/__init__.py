"""The forms that chats are written in. Each dialect is a module that reads its own entries as `Message`s.

To add one, write `matches(entry)` and `read(entry)`, and list the module in `DIALECTS`.
"""

from types import ModuleType
from typing import Any

from verifier.data.rows.dialects import anthropic, atif, openai_chat, responses, sharegpt
from verifier.data.rows.dialects.message import Message

DIALECTS = (atif, sharegpt, responses, anthropic, openai_chat)
"""The first that matches an entry reads it."""


def is_entry(value: Any) -> bool:
    """Whether `value` has the shape of a message, a step or an item of some dialect."""
    return isinstance(value, dict) and any(dialect.matches(value) for dialect in DIALECTS)


def read_messages(entries: list[dict[str, Any]]) -> list[Message]:
    return responses.join_replies([message for entry in entries for message in _dialect_of(entry).read(entry)])


def _dialect_of(entry: dict[str, Any]) -> ModuleType:
    return next((dialect for dialect in DIALECTS if dialect.matches(entry)), openai_chat)
