"""What a policy is: something that continues token ids."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np


class Request(NamedTuple):
    ids: list[int]
    n: int
    max_tokens: int
    key: tuple[int, ...]
    """Whole numbers that seed it, so that its samples depend on nothing else in the batch."""

    @property
    def seeds(self) -> list[int]:
        return (np.random.SeedSequence([len(self.key), *self.key]).generate_state(self.n) >> 1).tolist()


class Continuation(NamedTuple):
    ids: list[int]
    ended: bool
    """The policy ended its turn, and `ids` end with that token. Otherwise it reached `max_tokens`."""


def stop_ids(eos: int | list[int] | None, end_of_turn: int | None) -> list[int]:
    """The tokens at which a policy stops: its model's `eos_token_id`, and the chat template's end of turn."""
    return sorted({token for token in [*(eos if isinstance(eos, list) else [eos]), end_of_turn] if token is not None})


def until_stop(ids: list[int], stops: Collection[int]) -> Continuation:
    end = next((i + 1 for i, token in enumerate(ids) if token in stops), None)
    return Continuation(ids[:end], ended=end is not None)


class Policy(Protocol):
    identity: str
    """Tells this model from another, wherever it runs."""
    overlap: int
    """How many batches to keep in flight."""

    def generate(self, requests: Sequence[Request]) -> list[list[Continuation]]:
        """For each request, its `n` continuations."""

    def close(self) -> None: ...
