"""ShareGPT's turns, with `from` and `value`, and the tool turns that LLaMA-Factory adds to them."""

from typing import Any

from verifier.data.rows.dialects.message import Message, refuse_unknown, weight_of
from verifier.data.rows.dialects.openai_chat import read_message

_ROLES = {
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot"], "assistant"),
    **dict.fromkeys(["observation", "function_response", "tool_response"], "tool"),
}


def matches(entry: dict[str, Any]) -> bool:
    return isinstance(entry.get("from"), str) and entry.get("role") is None


def read(entry: dict[str, Any]) -> list[Message]:
    refuse_unknown(entry, "a ShareGPT turn", {"from", "value", "weight", "loss", "markdown"})
    speaker, weight = entry["from"].strip().lower(), weight_of(entry, "weight", "loss")
    if speaker in ("function_call", "tool_call"):
        said = {"role": "assistant", "tool_calls": entry.get("value")}
    else:
        said = {"role": _ROLES.get(speaker, speaker), "content": entry.get("value")}
    return [read_message(said | {"weight": weight})]
