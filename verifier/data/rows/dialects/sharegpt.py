"""ShareGPT's turns, with `from` and `value`, and the tool turns that LLaMA-Factory adds to them."""

from typing import Any

from verifier.data.rows.dialects.message import Message, refuse_unknown, weight_of
from verifier.data.rows.dialects.openai_chat import read_message
from verifier.runtime.errors import UserError


def matches(entry: dict[str, Any]) -> bool:
    return isinstance(entry.get("from"), str) and entry.get("role") is None


def read(entry: dict[str, Any]) -> list[Message]:
    refuse_unknown(entry, "a ShareGPT turn", {"from", "value", "weight", "loss", "markdown"})
    if "value" not in entry:
        raise UserError("a ShareGPT turn needs a value")
    weight = weight_of(entry, "weight", "loss")
    return [read_message({"role": entry["from"], "content": entry.get("value"), "weight": weight})]
