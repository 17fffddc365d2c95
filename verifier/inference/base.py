"""The methods that `Scorer` and `Client` share, and what they return. Nothing here needs torch."""

import asyncio
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, wraps
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

from tokenizers import Tokenizer

from verifier.data.render.probes import PROBES
from verifier.data.transcript import (
    Finished,
    Items,
    References,
    TemplateKwargs,
    Tools,
    Transcript,
    as_list,
    as_transcripts,
)
from verifier.runtime.errors import UserError

if TYPE_CHECKING:
    from verifier.data.render.prompt_format import PromptFormat

_P = ParamSpec("_P")
_T = TypeVar("_T")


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

    def score_fields(self) -> list[str]:
        """The optional fields of `Score` that these fill."""
        fields = ("token_values", "offsets", "step_values", "turn_values")
        return list(compress(fields, (self.token_values, self.offsets, self.steps, self.turns)))


def as_async(function: Callable[_P, _T]) -> Callable[_P, Coroutine[Any, Any, _T]]:
    """The same function, run in a thread."""

    @wraps(function)
    async def in_thread(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return await asyncio.wrap_future(_threads(os.getpid()).submit(function, *args, **kwargs))

    return in_thread


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """asyncio's few default threads would leave a server too little to batch. A fork needs new ones."""
    return ThreadPoolExecutor(128, "verifier")


class Scoring(ABC):
    """`finished` says whether a text completion has ended, and so gets the end-of-turn token. Ids are read as given.

    `tools` and `chat_template_kwargs` go to the chat template: one for all items, or one for each.
    `references` has one for each item, if the model was trained with `--reference-key`.
    A result is None only where over-long input was to be skipped, or every reply is masked.
    """

    prompt_format: "PromptFormat | None" = None
    """The value model's, where it runs in this process."""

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
        references: References = None,
    ) -> list[Score | None]:
        """All that is known of each completion. With `steps`, each is given as a list of steps."""
        items = as_transcripts(prompts, completions, finished, tools, chat_template_kwargs, references)
        return self._details(items, Extras(token_values=token_values, offsets=offsets, steps=steps, turns=turns))

    def score(
        self,
        prompts: Items,
        completions: Items,
        *,
        finished: Finished = True,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
        references: References = None,
    ) -> list[float | None]:
        """Each completion's value, at the last token that the policy wrote."""
        items = as_transcripts(prompts, completions, finished, tools, chat_template_kwargs, references)
        return pick("value", self._details(items, Extras()))

    def token_values(
        self,
        prompts: Items,
        completions: Items,
        *,
        finished: Finished = True,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
        references: References = None,
    ) -> list[list[float] | None]:
        """The value at each token of each completion."""
        items = as_transcripts(prompts, completions, finished, tools, chat_template_kwargs, references)
        return pick("token_values", self._details(items, Extras(token_values=True)))

    def step_values(
        self,
        prompts: Items,
        solutions: Items,
        *,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
        references: References = None,
    ) -> list[list[float] | None]:
        """The value at the end of each step. A solution is a list of steps, which are joined by blank lines."""
        items = as_transcripts(prompts, solutions, True, tools, chat_template_kwargs, references)
        return pick("step_values", self._details(items, Extras(steps=True)))

    def turn_values(
        self,
        prompts: Items,
        completions: Items,
        *,
        finished: Finished = True,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
        references: References = None,
    ) -> list[list[float | None] | None]:
        """The value after each reply of the policy, from one forward pass. The last is the completion's value."""
        items = as_transcripts(prompts, completions, finished, tools, chat_template_kwargs, references)
        return pick("turn_values", self._details(items, Extras(turns=True)))

    def prompt_values(
        self,
        prompts: Items,
        *,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
        references: References = None,
    ) -> list[float | None]:
        """Each prompt's chance of a correct reply, before any is generated. It needs `train --prompt-value`."""
        prompts = as_list(prompts, "prompts")
        items = as_transcripts(prompts, [[]] * len(prompts), False, tools, chat_template_kwargs, references)
        return pick("value", self._details(items, Extras(prompts_only=True)))

    def probabilities(
        self,
        prompts: Items,
        completions: Items,
        *,
        finished: Finished = True,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
        references: References = None,
    ) -> list[tuple[float, ...] | None]:
        """Each completion's class probabilities at its last token."""
        items = as_transcripts(prompts, completions, finished, tools, chat_template_kwargs, references)
        return pick("probabilities", self._details(items, Extras()))

    adetails, ascore, aprobabilities = as_async(details), as_async(score), as_async(probabilities)
    atoken_values, astep_values, aturn_values = as_async(token_values), as_async(step_values), as_async(turn_values)

    def score_transcripts(self, transcripts: Sequence[Transcript]) -> list[float | None]:
        """`score`, for the RL adapters."""
        return pick("value", self._details(list(transcripts), Extras()))

    def reference_key(self) -> str | None:
        """The column of the references that the value model reads, if it reads any."""
        return None

    def adds_to_prompts(self) -> bool:
        """Whether the value model expects a system prompt or a prompt suffix, which the policy's prompt ids lack."""
        return False

    def tokenizer(self) -> Tokenizer | None:
        """The value model's tokenizer, if it has one."""
        return None

    def check_tokenizer(self, tokenizer: Any) -> None:
        """Raise ValueError unless ids from this transformers tokenizer mean to the value model what they should."""
        ours = self.tokenizer()
        if ours is None:
            raise UserError("the value model has no tokenizer to compare with: load it with its tokenizer's path")
        theirs = tokenizer.get_vocab()
        same_ids = all(theirs.get(token) == number for token, number in ours.get_vocab().items())
        if not same_ids or any(
            ours.encode(text, add_special_tokens=False).ids != tokenizer.encode(text, add_special_tokens=False)
            for text in PROBES
        ):
            raise UserError("this tokenizer is not the value model's, so its ids would be misread")


def pick(field: str, scores: list[Score | None]) -> list[Any]:
    if cut := [i for i, score in enumerate(scores) if score and score.truncated]:
        warnings.warn(f"{len(cut)} completions were truncated, the first at index {cut[0]}", stacklevel=3)
    return [score and getattr(score, field) for score in scores]
