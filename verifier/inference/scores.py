"""The methods that `Scorer` and `Client` share, and what they return. Nothing here needs torch."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from verifier.errors import UserError

Items = Sequence[Any]
"""Each item is text, a list of messages or a list of token ids."""
Finished = bool | Sequence[bool]


@dataclass(frozen=True)
class Score:
    value: float
    """At the last token, the probability of ending correct."""
    probabilities: tuple[float, ...]
    """Of incorrect, correct and unfinished; only the first two from a model with one label."""
    truncated: bool = False
    token_values: list[float] | None = None


class Scoring(ABC):
    """`finished` says whether a text completion has ended, and so gets the end-of-turn token. Ids are read as given.

    A result is None only where over-long input was to be skipped.
    """

    @abstractmethod
    def details(
        self, prompts: Items, completions: Items, *, finished: Finished = True, token_values: bool = False
    ) -> list[Score | None]:
        """All that is known of each completion, with a flag on those that were truncated."""

    def score(self, prompts: Items, completions: Items, *, finished: Finished = True) -> list[float | None]:
        """Each completion's value at its last token."""
        return pick("value", self.details(prompts, completions, finished=finished))

    def token_values(
        self, prompts: Items, completions: Items, *, finished: Finished = True
    ) -> list[list[float] | None]:
        """The value at each token of each completion."""
        return pick("token_values", self.details(prompts, completions, finished=finished, token_values=True))

    def probabilities(
        self, prompts: Items, completions: Items, *, finished: Finished = True
    ) -> list[tuple[float, ...] | None]:
        """Each completion's class probabilities at its last token."""
        return pick("probabilities", self.details(prompts, completions, finished=finished))


def pick(field: str, scores: list[Score | None]) -> list[Any]:
    if cut := [i for i, score in enumerate(scores) if score and score.truncated]:
        warnings.warn(f"{len(cut)} completions were truncated, the first at index {cut[0]}", stacklevel=3)
    return [score and getattr(score, field) for score in scores]


def as_triples(prompts: Items, completions: Items, finished: Finished) -> list[tuple[Any, Any, bool]]:
    if isinstance(prompts, str | dict) or isinstance(completions, str | dict):
        raise UserError("prompts and completions must be lists, with one item for each roll-out")
    flags = [finished] * len(prompts) if isinstance(finished, bool) else finished
    if not len(prompts) == len(completions) == len(flags):
        raise UserError(
            f"there are {len(prompts)} prompts, {len(completions)} completions and {len(flags)} finished flags"
        )
    return list(zip(prompts, completions, map(bool, flags), strict=True))
