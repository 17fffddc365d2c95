"""The methods that `Scorer` and `Client` share, and what they return. Nothing here needs torch."""

import asyncio
import os
import warnings
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from tokenizers import Tokenizer

from verifier.data.probes import PROBES
from verifier.data.transcript import Finished, Items
from verifier.runtime.errors import UserError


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

    async def adetails(
        self, prompts: Items, completions: Items, *, finished: Finished = True, token_values: bool = False
    ) -> list[Score | None]:
        call = partial(self.details, prompts, completions, finished=finished, token_values=token_values)
        return await asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), call)

    async def ascore(self, prompts: Items, completions: Items, *, finished: Finished = True) -> list[float | None]:
        return pick("value", await self.adetails(prompts, completions, finished=finished))

    async def atoken_values(
        self, prompts: Items, completions: Items, *, finished: Finished = True
    ) -> list[list[float] | None]:
        return pick("token_values", await self.adetails(prompts, completions, finished=finished, token_values=True))

    async def aprobabilities(
        self, prompts: Items, completions: Items, *, finished: Finished = True
    ) -> list[tuple[float, ...] | None]:
        return pick("probabilities", await self.adetails(prompts, completions, finished=finished))

    @abstractmethod
    def tokenizer(self) -> Tokenizer | None:
        """The value model's tokenizer, if it has one."""

    def check_tokenizer(self, tokenizer: Any) -> None:
        """Raise ValueError unless ids from this transformers tokenizer mean to the value model what they should."""
        own = self.tokenizer()
        if own is None:
            raise UserError("the value model has no tokenizer to compare with: load it with its tokenizer's path")
        theirs = tokenizer.get_vocab()
        same_ids = all(theirs.get(token) == number for token, number in own.get_vocab().items())
        if not same_ids or any(
            own.encode(text, add_special_tokens=False).ids != tokenizer.encode(text, add_special_tokens=False)
            for text in PROBES
        ):
            raise UserError("this tokenizer is not the value model's, so its ids would be misread")


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """asyncio's own few threads would leave a server too little to batch. A fork needs new ones."""
    return ThreadPoolExecutor(128, "verifier")


def pick(field: str, scores: list[Score | None]) -> list[Any]:
    if cut := [i for i, score in enumerate(scores) if score and score.truncated]:
        warnings.warn(f"{len(cut)} completions were truncated, the first at index {cut[0]}", stacklevel=3)
    return [score and getattr(score, field) for score in scores]
