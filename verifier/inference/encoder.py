"""Transcripts to examples for scoring: fitted to the length limit, and marked where their values are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from verifier.data.example import Example, Reads, Span, Truncation
from verifier.data.render.encoder import encode
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.transcript import Transcript
from verifier.inference.base import Extras
from verifier.inference.config import Overlong
from verifier.inference.reward_models import up_to_chat_end, up_to_step_token, with_step_tokens
from verifier.models.head_record import HeadRecord
from verifier.runtime.console import warn_once
from verifier.runtime.errors import UserError, located


@dataclass(frozen=True)
class Encoder:
    prompt_format: PromptFormat | None
    record: HeadRecord
    vocabulary: int
    max_length: int
    overlong: Overlong = "refuse"
    truncation: Truncation = "middle"
    pad: int | None = None
    """transformers reads a sequence classifier at the last token that is not this one."""

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.prompt_format.tokenizer.backend_tokenizer if self.prompt_format else None

    @property
    def adds_to_prompts(self) -> bool:
        own = self.prompt_format
        return own is not None and (own.system_prompt is not None or bool(own.prompt_suffix))

    def check(self, extras: Extras) -> None:
        if extras.prompts_only and not self.record.prompt_value:
            raise UserError("this model has not learnt the value of a prompt: train it with --prompt-value")

    def warning(self, extras: Extras) -> str | None:
        """If `extras` asks for values at tokens that were not trained."""
        if extras.token_values:
            return self.record.warning("token values and dense credit")
        return self.record.warning("step or turn values", at_steps=True) if extras.steps or extras.turns else None

    def encode(
        self, transcripts: Sequence[Transcript], extras: Extras, places: Sequence[str] = ()
    ) -> list[Example | None]:
        return list(self.each(transcripts, extras, places))

    def each(
        self, transcripts: Sequence[Transcript], extras: Extras, places: Sequence[str] = ()
    ) -> Iterator[Example | None]:
        """None stands for one that is skipped. `places` are a file's rows; without them, items are a caller's."""
        self.check(extras)
        if not places:
            places = [f"item {i}" for i in range(len(transcripts))]
            transcripts = [_as_asked(item, extras, place) for item, place in zip(transcripts, places, strict=True)]
        if self.record.tokens == "step_token":
            transcripts = list(map(with_step_tokens, transcripts))
        examples = encode(self.prompt_format, transcripts, places, extras.offsets, self.record.reference_key)
        for example, item, place in zip(examples, transcripts, places, strict=True):
            with located(place):
                encoded = self._as_scored(example, item, extras)
            yield encoded

    def _as_scored(self, example: Example, item: Transcript, extras: Extras) -> Example | None:
        if example.ids.max(initial=0) >= self.vocabulary:
            raise UserError(f"token id {example.ids.max()} is outside the vocabulary of {self.vocabulary}")
        if extras.prompts_only:  # It is read at its last token, and is never truncated.
            if not example.start:
                raise UserError("the prompt is empty")
            return self._fit(example)
        if not example.spans and example.start < len(example.ids):
            warn_once("a roll-out whose every token is masked has no value")
            return None
        fitted = self._fit(self._as_trained(example, item))
        return fitted and self._with_reads(fitted, extras)

    def _as_trained(self, example: Example, item: Transcript) -> Example:
        if example.start == len(example.ids):
            raise UserError("the completion has no token to read a value at")
        if self.record.tokens == "step_token":
            return up_to_step_token(example, self.tokenizer)
        if self.record.tokens == "chat_end":
            return up_to_chat_end(example, item, self.prompt_format, self.pad)
        return example

    def _fit(self, example: Example) -> Example | None:
        if example.end <= self.max_length:
            if example.end > (self.record.max_length or self.max_length):
                warn_once(
                    f"a roll-out is longer than the {self.record.max_length} tokens that this model was trained on"
                )
            return example.cut(self.max_length)
        if self.overlong == "refuse":
            raise UserError(
                f"{example.end} tokens are more than the limit of {self.max_length}. "
                "Raise --max-length, or choose --overlong truncate or --overlong skip."
            )
        if self.overlong == "skip" or example.start >= self.max_length:
            return None
        cut = example.cut(self.max_length, self.truncation)
        return cut if cut.spans or cut.stepwise else None

    def _with_reads(self, example: Example, extras: Extras) -> Example:
        before, after = ([None] * count for count in example.dropped_spans)
        if example.stepwise:
            ends = [span.start for span in example.spans]
            value = ends[-1] if ends and self.record.tokens == "steps" else len(example.ids) - 1
            reads = Reads(value, steps=[*before, *ends, *after], turns=[value] if extras.turns else None)
        else:
            ends = [self._read_at(example, span) for span in example.spans]
            reads = Reads(ends[-1], turns=[*before, *ends, *after] if extras.turns else None)
        return replace(example, reads=reads, offsets=example.offsets if extras.offsets else None)

    def _read_at(self, example: Example, reply: Span) -> int:
        """A reply's last token. No step holds the end-of-turn token, so a step model is read before that."""
        stop = reply.stop
        if self.record.tokens == "steps" and self.prompt_format:
            while stop > reply.start + 1 and self.prompt_format.endings.ids_have_stopped(example.ids[:stop]):
                stop -= 1
        return stop - 1


def _as_asked(item: Transcript, extras: Extras, place: str) -> Transcript:
    with located(place):
        item = item.as_steps() if extras.steps else item
        if extras.offsets and not isinstance(item.completion, str):
            raise UserError("offsets count characters, so they need a completion that is given as text")
    return item
