"""What a caller hands in, as checked token sequences that keep to the length limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from verifier.data.layouts import located
from verifier.data.messages import as_content
from verifier.data.prompt_format import PromptFormat, render, tokenize
from verifier.inference.config import Overlong
from verifier.runtime.errors import UserError


class Encoded(NamedTuple):
    ids: np.ndarray
    start: int
    """Where the completion begins."""
    truncated: bool = False


@dataclass(frozen=True)
class Encoder:
    prompt_format: PromptFormat | None
    vocabulary: int
    max_length: int
    overlong: Overlong

    def encode(self, triples: Sequence[tuple[Any, Any, bool]], places: Sequence[str] = ()) -> list[Encoded | None]:
        """For each (prompt, completion, finished), its sequence, or None if it is skipped."""
        places = places or [f"item {i}" for i in range(len(triples))]
        parts: list[Any] = []
        for (prompt, completion, finished), place in zip(triples, places, strict=True):
            with located(place):
                parts += render(self.prompt_format, as_content(prompt), as_content(completion), finished)
        ids = tokenize(self.prompt_format, parts)
        encoded = []
        for roll_in, roll_out, place in zip(ids[0::2], ids[1::2], places, strict=True):
            with located(place):
                encoded.append(self._fit(np.concatenate([roll_in, roll_out], dtype=np.int64), len(roll_in)))
        return encoded

    def _fit(self, ids: np.ndarray, start: int) -> Encoded | None:
        if start == len(ids):
            raise UserError("the completion has no token to read a value at")
        if ids.max() >= self.vocabulary:
            raise UserError(f"token id {ids.max()} is outside the vocabulary of {self.vocabulary}")
        if len(ids) <= self.max_length:
            return Encoded(ids, start)
        if self.overlong == "refuse":
            raise UserError(
                f"{len(ids)} tokens are more than the limit of {self.max_length}. "
                "Raise --max-length, or choose --overlong truncate or --overlong skip."
            )
        if self.overlong == "truncate" and start < self.max_length:
            return Encoded(ids[: self.max_length], start, truncated=True)
        return None
