"""The bodies of the HTTP routes, and how OpenRLHF's and slime's are read."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from verifier.data.render.prompt_format import PromptFormat
from verifier.data.transcript import Transcript, as_transcripts
from verifier.rl._batch import Batch, validation_rows
from verifier.runtime.errors import UserError

_T = TypeVar("_T")
_List = Annotated[list[_T], Field(fail_fast=True)]  # Else a long list of the wrong type makes millions of errors.
Item = str | _List[int] | _List[dict[str, Any]] | dict[str, Any]
Completion = Item | _List[str]
_Schemas = _List[dict[str, Any]]
Weights = Annotated[str | None, Field(description="The fingerprint of the weights that gave this answer.")]
_TEMPLATE_TOKEN = re.compile("<[|\uff5c][^<>\\s]{1,40}[|\uff5c]>|<start_of_turn>|\\[INST\\]")


class ScoreRequest(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    prompts: _List[Item] = Field(description="Each is text, messages or token ids.")
    completions: _List[Completion] | None = Field(None, description="One for each prompt.")
    finished: bool | _List[bool] = Field(True, description="Whether a text completion has ended.")
    token_values: bool = Field(False, description="Also return a value for each completion token.")
    offsets: bool = Field(False, description="Also return each token's start and stop in a text completion.")
    steps: bool = Field(False, description="Each completion is a list of steps. Also return a value for each step.")
    turns: bool = Field(False, description="Also return a value for each reply of the policy.")
    prompts_only: bool = Field(False, description="Return each prompt's value. It takes no completions.")
    tools: _Schemas | _List[_Schemas | None] | None = Field(
        default=None, description="JSON schemas, for all or for each."
    )
    chat_template_kwargs: dict[str, Any] | _List[dict[str, Any] | None] | None = Field(
        None, description="For all items, or for each."
    )

    def transcripts(self) -> list[Transcript]:
        if self.prompts_only and (self.completions or self.token_values or self.offsets or self.steps or self.turns):
            raise UserError("prompts_only takes no completions, and gives no values inside one")
        if not self.prompts_only and self.completions is None:
            raise UserError("completions: give one for each prompt, or set prompts_only")
        return as_transcripts(
            self.prompts,
            [[]] * len(self.prompts) if self.prompts_only else self.completions or [],
            self.finished,
            tools=self.tools,
            chat_template_kwargs=self.chat_template_kwargs,
        )


class ScoreResponse(BaseModel):
    values: list[float | None] = Field(description="Null only where the server skips over-long input.")
    probabilities: list[list[float] | None] = Field(description="Of incorrect, correct and unfinished.")
    truncated: list[bool]
    token_values: list[list[float] | None] | None = None
    offsets: list[list[tuple[int, int]] | None] | None = None
    step_values: list[list[float | None] | None] | None = None
    turn_values: list[list[float | None] | None] | None = None
    warning: str | None = Field(default=None, description="Only where values were asked for at untrained tokens.")
    weights: Weights = None


class RewardRequest(BaseModel):
    model_config = ConfigDict(strict=True)

    query: _List[str] = Field(description="The rendered prompt and the response, special tokens kept.")
    prompts: _List[str]
    labels: Any = Field(default=None, description="The gold answers, which an audit needs.")


class SlimeRequest(BaseModel):
    model_config = ConfigDict(strict=True)

    prompt: str | _List[dict[str, Any]]
    response: str
    label: Any = Field(default=None, description="The gold answer, which an audit needs.")

    def transcripts(self, own: PromptFormat | None, policy: PromptFormat | None) -> list[Transcript]:
        """After a rendered prompt, the end-of-turn token says whether a response has ended. After any other, it has."""
        if isinstance(self.prompt, str) and (
            _TEMPLATE_TOKEN.match(self.prompt) or any(x and x.is_rendered(self.prompt) for x in (own, policy))
        ):
            return reward_transcripts(
                RewardRequest(query=[self.prompt + self.response], prompts=[self.prompt]), own, policy
            )
        return [Transcript(self.prompt, _without_end(self.response, policy)[0])]


class RewardResponse(BaseModel):
    rewards: list[float]
    scores: list[float]
    weights: Weights = None


def reward_transcripts(
    request: RewardRequest, own: PromptFormat | None, policy: PromptFormat | None
) -> list[Transcript]:
    """A response that has ended holds its end-of-turn token already, so none is added to it."""
    transcripts: list[Transcript] = []
    for prompt, query, *_ in as_transcripts(request.prompts, request.query, False):
        response = query.removeprefix(prompt)
        if not query.startswith(prompt):
            if policy or not (own and own.is_rendered(query)):
                raise UserError("a query does not start with its prompt; perhaps the prompt was truncated")
            # The last token's value does not depend on where the prompt ends. As text, its turns would be escaped.
            (ids,) = own.tokenize([own.endings.unpad_end(query)])
            transcripts.append(Transcript([], ids, False))
        elif policy:
            transcripts.append(Transcript(policy.unrender(prompt), *_without_end(response, policy)))
        elif own and not own.is_rendered(prompt) and _TEMPLATE_TOKEN.match(prompt):
            raise UserError("the prompt is in another chat template: start the server with --policy-tokenizer-path")
        else:
            transcripts.append(Transcript(prompt, response, False))
    return transcripts


def reward_batch(scored: list[Transcript], prompts: Sequence[Any], golds: list[Any], own: PromptFormat | None) -> Batch:
    """For an audit. `prompts` are as the request gave them, and so in the policy's own template."""
    judged = [_for_the_judge(item, own) for item in scored]
    return Batch(
        judged,
        {"answer": golds},
        scored=scored,
        as_written=lambda row: judged[row]._replace(prompt=prompts[row]),
        validation=validation_rows(golds),
    )


def _for_the_judge(item: Transcript, own: PromptFormat | None) -> Transcript:
    """With the reply's text alone, and a flag in place of its end-of-turn token."""
    if item.prompt == []:
        raise UserError("a query does not start with its prompt, so the audit cannot tell where the reply begins")
    text, ended = _without_end(item.completion, own)
    return item._replace(completion=text, finished=ended or item.finished)


def _without_end(response: str, prompt_format: PromptFormat | None) -> tuple[str, bool]:
    return prompt_format.endings.without_stop(response) if prompt_format else (response, False)
