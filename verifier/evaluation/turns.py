"""A completion as turns. A turn is one reply of the policy, with all that came in since its previous reply."""

import json
from typing import Any, NamedTuple

import numpy as np

from verifier.data.rows.messages import Content, Messages


class Passage(NamedTuple):
    """A message's reasoning, its content, or one of its calls."""

    label: str
    text: str
    by_policy: bool


def is_reply(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def passages_of(content: Content, by_policy: bool) -> list[Passage]:
    """`by_policy` is false for a prompt, whose assistant messages are no replies."""
    if isinstance(content, list):
        return [
            passage for message in content for passage in _message_passages(message, by_policy and is_reply(message))
        ]
    return [Passage("", content if isinstance(content, str) else f"({len(content):,} token ids)", by_policy)]


def written_characters(completion: str | Messages) -> int:
    return sum(len(passage.text) for passage in passages_of(completion, True) if passage.by_policy)


def runs(mask: np.ndarray) -> list[list[int]]:
    """The start and the stop of each run of true."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def count_turns(completion: Content, mask: np.ndarray | None) -> int:
    if isinstance(completion, list):
        return sum(map(is_reply, completion))
    return 1 if mask is None else len(runs(mask))


def split_turns(completion: Content, mask: np.ndarray | None, token_texts: list[str] | None) -> list[list[Passage]]:
    """What follows the last reply joins the last turn. `token_texts`, if any, starts at the first token id."""
    if isinstance(completion, list):
        pieces = [(_message_passages(message, is_reply(message)), is_reply(message)) for message in completion]
    elif isinstance(completion, np.ndarray):
        pieces = [([passage], passage.by_policy) for passage in _token_passages(completion, mask, token_texts)]
    else:
        pieces = [(passages_of(completion, True), True)]
    turns: list[list[Passage]] = []
    waiting: list[Passage] = []
    for passages, ends_turn in pieces:
        waiting += passages
        if ends_turn:
            turns.append(waiting)
            waiting = []
    return [*turns[:-1], turns[-1] + waiting] if turns else [waiting]


def _message_passages(message: dict[str, Any], by_policy: bool) -> list[Passage]:
    role = message["role"]
    passages = [Passage("reasoning", reasoning, by_policy)] if (reasoning := message.get("reasoning_content")) else []
    calls = [Passage("call", _call_text(call), by_policy) for call in message.get("tool_calls") or ()]
    if message["content"] or not (passages or calls):
        passages.append(Passage(role, message["content"], by_policy))
    return passages + calls


def _call_text(call: dict[str, Any]) -> str:
    function = call["function"]
    arguments = function["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return f"{function['name']}({arguments})"


def _token_passages(ids: np.ndarray, mask: np.ndarray | None, token_texts: list[str] | None) -> list[Passage]:
    written = np.ones(len(ids), bool) if mask is None else mask
    passages = []
    for start, stop in sorted(runs(written) + runs(~written)):
        text = "".join((token_texts or [])[start:stop]) or f"({stop - start:,} token ids)"
        label = "" if written.all() else "policy" if written[start] else "environment"
        passages.append(Passage(label, text, bool(written[start])))
    return passages
