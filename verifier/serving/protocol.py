"""The bodies of the HTTP routes, and how OpenRLHF's and slime's are read."""

import re
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError

from verifier.data.endings import header_of
from verifier.data.limits import check_nesting, check_size
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.transcript import Transcript, as_transcripts
from verifier.inference.base import Extras
from verifier.rl._batch import RewardBatch, validation_rows
from verifier.runtime.errors import UserError

_T = TypeVar("_T")
_List = Annotated[list[_T], Field(fail_fast=True)]  # Else a long list of the wrong type makes millions of errors.
_Item = str | list[int] | list[dict[str, Any]] | dict[str, Any]  # The encoder checks these, so pydantic need not.
_Schemas = _List[dict[str, Any]]
Weights = Annotated[str | None, Field(description="The fingerprint of the weights that gave this answer.")]
_TEMPLATE_TOKEN = re.compile("<[|\uff5c][^<>\\s]{1,40}[|\uff5c]>|<start_of_turn>|\\[INST\\]")


class Formats(NamedTuple):
    verifier: PromptFormat | None
    policy: PromptFormat | None
    """Only where it is another."""


class Body(BaseModel):
    model_config = ConfigDict(strict=True)

    @classmethod
    def parse(cls, content: bytearray) -> Self:
        try:
            return cls.model_validate(msgspec.json.decode(content))  # pydantic's parser takes several times the memory.
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise UserError(f"{'.'.join(map(str, first['loc'][:2])) or 'body'}: {first['msg']}") from None
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise UserError(f"body: {error}") from None


class ScoreRequest(Body):
    model_config = ConfigDict(extra="forbid")

    prompts: _List[SkipValidation[_Item]] = Field(description="Each is text, messages or token ids.")
    completions: _List[SkipValidation[_Item | list[str]]] | None = Field(None, description="One for each prompt.")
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
    references: _List[Any] | None = Field(None, description="One for each prompt, if the model reads references.")

    def extras(self) -> Extras:
        return Extras(**{name: getattr(self, name) for name in Extras._fields})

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
            references=self.references,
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


class RewardRequest(Body):
    query: _List[str] = Field(description="The rendered prompt and the response, special tokens kept.")
    prompts: _List[str]
    labels: Any = Field(default=None, description="The gold answers, for an audit or as references.")

    def transcripts(self, formats: Formats, audited: bool) -> list[Transcript]:
        items = []
        for prompt, query, *_ in as_transcripts(self.prompts, self.query, False):
            if not query.startswith(prompt):
                prompt = _prompt_in(query, formats, audited)
            items.append(_after_rendered_prompt(prompt, query.removeprefix(prompt), formats))
        return items


class SlimeRequest(Body):
    prompt: str | _List[dict[str, Any]]
    response: str
    label: Any = Field(default=None, description="The gold answer, for an audit or as the reference.")

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt]

    @property
    def labels(self) -> list[Any]:
        return [self.label]

    def transcripts(self, formats: Formats, audited: bool) -> list[Transcript]:
        """After a rendered prompt, the end-of-turn token says whether a response has ended. After any other, it has."""
        if isinstance(self.prompt, str) and (
            _TEMPLATE_TOKEN.match(self.prompt) or any(x and x.is_rendered(self.prompt) for x in formats)
        ):
            return [_after_rendered_prompt(self.prompt, self.response, formats)]
        return [Transcript(self.prompt, _without_end(self.response, formats.policy)[0])]


class RewardResponse(BaseModel):
    rewards: list[float]
    scores: list[float]
    weights: Weights = None


def reward_batch(
    request: RewardRequest | SlimeRequest, formats: Formats, audited: bool, reference_key: str | None
) -> RewardBatch:
    scored, golds = request.transcripts(formats, audited), request.labels
    if not audited and not reference_key:
        return RewardBatch(scored)
    if not isinstance(golds, list) or len(golds) != len(scored) or None in golds:
        use = "the server audits with --grader" if audited else f"the model reads a reference ({reference_key!r})"
        raise UserError(f"{use}, so each roll-out needs its gold answer as its label")
    check_nesting(golds)
    check_size("", *golds)
    judged = []
    for item in scored:  # The judge gets the reply's text alone, and a flag in place of its end-of-turn token.
        text, ended = _without_end(item.completion, formats.verifier)
        judged.append(item._replace(completion=text, finished=ended or item.finished))
    return RewardBatch(
        judged,
        {"answer": golds},
        scored=scored,
        as_written=lambda row: judged[row]._replace(prompt=request.prompts[row]),
        validation=validation_rows(golds),
        records=[_as_record(gold, reference_key or "") for gold in golds],
    )


def _as_record(label: Any, key: str) -> dict[str, Any]:
    """A label is the reference itself, or an object that has it. There, the answer may be called `ground_truth`."""
    return {"answer": label.get("ground_truth")} | label if isinstance(label, dict) else {key: label}


def _after_rendered_prompt(prompt: str, response: str, formats: Formats) -> Transcript:
    """A response that has ended holds its end-of-turn token already, so none is added to it."""
    check_size(prompt, response)
    verifier, policy = formats
    if policy:
        return Transcript(policy.unrender(prompt), *_without_end(response, policy))
    if verifier and not verifier.is_rendered(prompt) and _TEMPLATE_TOKEN.match(prompt):
        raise UserError("the prompt is in another chat template: start the server with --policy-tokenizer-path")
    if verifier and not verifier.render(prompt, response, False)[-1].written:
        # A response ends in the policy's words, so it has only spelled out this last turn, which no value would see.
        response = verifier.endings.unpad_end(response)
        text, _ = verifier.endings.without_stop(response)
        response = verifier.control.escape(text, in_reply=True) + response.removeprefix(text)
    return Transcript(prompt, response, False)


def _prompt_in(query: str, formats: Formats, audited: bool) -> str:
    """Up to the first reply. That may be a few-shot example's, which changes no value but would mislead a judge."""
    verifier, policy = formats
    if verifier and verifier.is_rendered(query) and not (policy or audited):
        header = header_of(verifier.decode(verifier.generation_prompt_ids.tolist()))
        if header in query:
            return query[: query.index(header) + len(header)]
    raise UserError("a query does not start with its prompt; perhaps the prompt was truncated")


def _without_end(response: str, prompt_format: PromptFormat | None) -> tuple[str, bool]:
    return prompt_format.endings.without_stop(response) if prompt_format else (response, False)
