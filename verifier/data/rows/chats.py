"""Where the prompt ends in a whole chat, and in a pair of them. The RL adapters import this, so it needs no numpy."""

from typing import Any

from verifier.runtime.errors import UserError


def split_chat(messages: Any) -> tuple[Any, Any]:
    """The prompt, and all from the assistant's first message on."""
    turns = messages if isinstance(messages, list | tuple) else ()
    if not (first := next((i for i, message in enumerate(turns) if message["role"] == "assistant"), 0)):
        raise UserError("a chat needs a prompt and then an assistant message")
    return list(turns[:first]), list(turns[first:])
