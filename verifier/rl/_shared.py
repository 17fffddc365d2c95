"""What the adapters share. They hand over text and messages, so the policy may have any tokenizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import verifier
from verifier.inference.base import Scoring
from verifier.runtime.errors import RunError, UserError

Verifier = str | Path | Scoring


def connect(source: Verifier) -> Scoring:
    if isinstance(source, Scoring):
        return source
    if str(source).startswith(("http://", "https://")):
        return verifier.Client(str(source))
    return verifier.Scorer.from_pretrained(source)


def rewards(values: Sequence[Any]) -> list[Any]:
    """Stacks would take a missing value for a reward of 0."""
    if any(value is None for value in values):
        raise RunError("a roll-out is over the verifier's length limit and has no value: raise it, or truncate")
    return list(values)


def has_ended(ids: Sequence[int], tokenizer: Any) -> bool:
    """Stacks strip special tokens from the text, so only the ids show whether a reply was cut off."""
    return len(ids) > 0 and not tokenizer.decode([int(ids[-1])], skip_special_tokens=True)


def split_chat(messages: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The prompt, and all from the assistant's first message on."""
    first = next((i for i, message in enumerate(messages) if message["role"] == "assistant"), 0)
    if not first:
        raise UserError("a chat to be scored needs a prompt and then an assistant message")
    return list(messages[:first]), list(messages[first:])
