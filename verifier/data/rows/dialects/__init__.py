"""The forms that chats are written in. Each dialect is a module here that reads its own entries as `Message`s.

To add one, write a module with `matches(entry)` and `read(entry)`. An entry that none matches is read as OpenAI's.
"""

import pkgutil
from importlib import import_module
from typing import Any

from verifier.data.rows.dialects import openai_chat, responses
from verifier.data.rows.dialects.message import Message, UnknownKeys

_MODULES = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
_DIALECTS = [module for module in _MODULES if hasattr(module, "matches") and module is not openai_chat]


def is_entry(value: Any) -> bool:
    """Whether `value` has the shape of a message, a step or an item of some dialect."""
    return isinstance(value, dict) and any(dialect.matches(value) for dialect in (openai_chat, *_DIALECTS))


def read_messages(entries: list[dict[str, Any]]) -> list[Message]:
    messages: list[Message] = []
    unknown: list[UnknownKeys] = []
    for entry in entries:
        try:
            messages += next((dialect for dialect in _DIALECTS if dialect.matches(entry)), openai_chat).read(entry)
        except UnknownKeys as error:
            unknown.append(error)
    if unknown:
        raise UnknownKeys("the chat", [key for error in unknown for key in error.keys]) if unknown[1:] else unknown[0]
    return responses.join_replies(messages)
