"""Text stays text: a message that spells out a control token does not become that token, so it cannot forge a turn.

Before the template sees a message, each spelling gets a mark in place of its first character. A text with such a mark
goes to a copy of the tokenizer that knows the control tokens under their marked names only, with the names swapped.
"""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

MARK = "\ufdd0"  # which Unicode reserves for a program's own use


class ControlTokens:
    def __init__(
        self, backend: Tokenizer, tokens: set[str], phrases: Collection[str] = (), hidden: Collection[str] = ()
    ) -> None:
        """`phrases` hold control tokens, yet are part of a reply. `hidden` texts are only kept from the template."""
        self._backend, self._tokens = backend, {token for token in tokens if len(token) > 1}
        self._literal = re.compile(f"()({_any_of([*self._tokens, *hidden])})")
        self._literal_in_reply = re.compile(f"({_any_of(phrases)})|({_any_of([*self._tokens, *hidden])})")
        self._swaps = {_marked(x): x for x in [*self._tokens, *hidden]} | {x: _marked(x) for x in self._tokens}
        self._either = re.compile(_any_of(self._swaps))

    def escape(self, value: Any, in_reply: bool = False) -> Any:
        """A text, or every text in a message or a tool's schema."""
        if isinstance(value, str):
            literal = self._literal_in_reply if in_reply else self._literal
            return literal.sub(lambda found: found[1] or _marked(found[2]), value)
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        if not isinstance(value, dict):
            return value
        escaped = {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(arguments := value.get("arguments"), str) and "\\" in arguments:
            with suppress(ValueError, RecursionError):  # JSON text may spell a token with escapes, such as \u003c.
                if self.escape(parsed := json.loads(arguments)) != parsed:
                    escaped["arguments"] = self.escape(parsed)
        return escaped

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of a rendered text, and each one's characters."""
        if MARK not in text:
            encoding = self._backend.encode(text, add_special_tokens=False)
            return encoding.ids, encoding.offsets
        tokenizer, real_ids = self._swapped
        encoding = tokenizer.encode(
            self._either.sub(lambda found: self._swaps[found[0]], text), add_special_tokens=False
        )
        return [real_ids.get(token, token) for token in encoding.ids], encoding.offsets

    @cached_property
    def _swapped(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """The copy, and the real id of each of its marked tokens."""
        settings = json.loads(self._backend.to_str())
        added = settings["added_tokens"]
        first_free = 1 + max(self._backend.get_vocab().values())
        control = [token for token in added if token["content"] in self._tokens]
        settings["added_tokens"] = [token | {"special": token["content"] in self._tokens} for token in added] + [
            token | {"id": first_free + i, "content": _marked(token["content"]), "special": False, "normalized": False}
            for i, token in enumerate(control)
        ]
        copy = Tokenizer.from_str(json.dumps(settings))
        copy.encode_special_tokens = True  # which means: as the plain text that spells them
        return copy, {copy.token_to_id(_marked(token["content"])): token["id"] for token in control}


def _marked(token: str) -> str:
    return MARK + token[1:]


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
