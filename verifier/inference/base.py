"""The methods that `Scorer` and `Client` share, and what they return. Nothing here needs torch."""

import asyncio
import os
import warnings
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from verifier.data.render.probes import PROBES
from verifier.data.transcript import Finished, Items, TemplateKwargs, Tools, Transcript, as_list, as_transcripts
from verifier.runtime.errors import UserError


@dataclass(frozen=True)
class Score:
    value: float
    """At the policy's last token, the probability of ending correct."""
    probabilities: tuple[float, ...]
    """Of incorrect, correct and unfinished; only the first two from a model with one label."""
    truncated: bool = False
    token_values: list[float] | None = None
    offsets: list[tuple[int, int]] | None = None
    """Each token's start and stop among the characters of a text completion."""
    step_values: list[float | None] | None = None
    turn_values: list[float | None] | None = None
    """One for each reply of the policy. In both lists, None stands for one that truncation has dropped."""


class Extras(NamedTuple):
    """What a call asks for beside the last token's value, under the names that /v1/score takes."""

    token_values: bool = False
    offsets: bool = False
    steps: bool = False
    turns: bool = False
    prompts_only: bool = False
    """The value is the prompt's, and the completion is empty."""


class Scoring(ABC):
    """`finished` says whether a text completion has ended, and so gets the end-of-turn token. Ids are read as given.

    `tools` and `chat_template_kwargs` go to the chat template: one for all items, or one for each.
    A result is None only where over-long input was to be skipped, or every reply is masked.
    """

    @abstractmethod
    def _details(self, transcripts: list[Transcript], extras: Extras) -> list[Score | None]: ...

    def details(
        self,
        prompts: Items,
        completions: Items,
        *,
        finished: Finished = True,
        token_values: bool = False,
        offsets: bool = False,
        steps: bool = False,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
        turns: bool = False,
    ) -> list[Score | None]:
        """All that is known of each completion. With `steps`, each is given as a list of steps."""
        transcripts = as_transcripts(
            prompts, completions, finished, tools=tools, chat_template_kwargs=chat_template_kwargs
        )
        return self._details(transcripts, Extras(token_values, offsets, steps, turns))

    def score(
        self,
        prompts: Items,
        completions: Items,
        *,
        finished: Finished = True,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
    ) -> list[float | None]:
        """Each completion's value, at the last token that the policy wrote."""
        scores = self.details(
            prompts, completions, finished=finished, tools=tools, chat_template_kwargs=chat_template_kwargs
        )
        return pick("value", scores)

    def token_values(
        self,
        prompts: Items,
        completions: Items,
        *,
        finished: Finished = True,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
    ) -> list[list[float] | None]:
        """The value at each token of each completion."""
        scores = self.details(
            prompts,
            completions,
            finished=finished,
            token_values=True,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )
        return pick("token_values", scores)

    def step_values(
        self, prompts: Items, solutions: Items, *, tools: Tools = None, chat_template_kwargs: TemplateKwargs = None
    ) -> list[list[float] | None]:
        """The value at the end of each step. A solution is a list of steps, which are joined by blank lines."""
        scores = self.details(prompts, solutions, steps=True, tools=tools, chat_template_kwargs=chat_template_kwargs)
        return pick("step_values", scores)

    def turn_values(
        self,
        prompts: Items,
        completions: Items,
        *,
        finished: Finished = True,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
    ) -> list[list[float | None] | None]:
        """The value after each reply of the policy, from one forward pass. The last is the completion's value."""
        scores = self.details(
            prompts, completions, finished=finished, turns=True, tools=tools, chat_template_kwargs=chat_template_kwargs
        )
        return pick("turn_values", scores)

    def prompt_values(
        self, prompts: Items, *, tools: Tools = None, chat_template_kwargs: TemplateKwargs = None
    ) -> list[float | None]:
        """Each prompt's chance of a correct reply, before any is generated. It needs `train --prompt-value`."""
        prompts = as_list(prompts, "prompts")
        transcripts = as_transcripts(
            prompts, [[]] * len(prompts), False, tools=tools, chat_template_kwargs=chat_template_kwargs
        )
        return pick("value", self._details(transcripts, Extras(prompts_only=True)))

    def probabilities(
        self,
        prompts: Items,
        completions: Items,
        *,
        finished: Finished = True,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
    ) -> list[tuple[float, ...] | None]:
        """Each completion's class probabilities at its last token."""
        scores = self.details(
            prompts, completions, finished=finished, tools=tools, chat_template_kwargs=chat_template_kwargs
        )
        return pick("probabilities", scores)

    async def adetails(
        self,
        prompts: Items,
        completions: Items,
        *,
        finished: Finished = True,
        token_values: bool = False,
        offsets: bool = False,
        steps: bool = False,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
        turns: bool = False,
    ) -> list[Score | None]:
        transcripts = as_transcripts(
            prompts, completions, finished, tools=tools, chat_template_kwargs=chat_template_kwargs
        )
        extras = Extras(token_values, offsets, steps, turns)
        return await asyncio.get_running_loop().run_in_executor(
            _threads(os.getpid()), self._details, transcripts, extras
        )

    async def ascore(
        self,
        prompts: Items,
        completions: Items,
        *,
        finished: Finished = True,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
    ) -> list[float | None]:
        scores = await self.adetails(
            prompts, completions, finished=finished, tools=tools, chat_template_kwargs=chat_template_kwargs
        )
        return pick("value", scores)

    async def atoken_values(
        self,
        prompts: Items,
        completions: Items,
        *,
        finished: Finished = True,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
    ) -> list[list[float] | None]:
        scores = await self.adetails(
            prompts,
            completions,
            finished=finished,
            token_values=True,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )
        return pick("token_values", scores)

    async def astep_values(
        self, prompts: Items, solutions: Items, *, tools: Tools = None, chat_template_kwargs: TemplateKwargs = None
    ) -> list[list[float] | None]:
        scores = await self.adetails(
            prompts, solutions, steps=True, tools=tools, chat_template_kwargs=chat_template_kwargs
        )
        return pick("step_values", scores)

    async def aturn_values(
        self,
        prompts: Items,
        completions: Items,
        *,
        finished: Finished = True,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
    ) -> list[list[float | None] | None]:
        scores = await self.adetails(
            prompts, completions, finished=finished, turns=True, tools=tools, chat_template_kwargs=chat_template_kwargs
        )
        return pick("turn_values", scores)

    async def aprobabilities(
        self,
        prompts: Items,
        completions: Items,
        *,
        finished: Finished = True,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
    ) -> list[tuple[float, ...] | None]:
        scores = await self.adetails(
            prompts, completions, finished=finished, tools=tools, chat_template_kwargs=chat_template_kwargs
        )
        return pick("probabilities", scores)

    @abstractmethod
    def adds_to_prompts(self) -> bool:
        """Whether the value model expects a system prompt or a prompt suffix, which the policy's prompt ids lack."""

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
