"""Transcripts to examples: the one encoder of training and scoring."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from tokenizers import Tokenizer

from verifier.data.example import Example
from verifier.data.messages import as_content
from verifier.data.prompt_format import PromptFormat
from verifier.data.transcript import Transcript
from verifier.runtime.errors import UserError, located

_CHUNK = 1 << 20  # characters that are tokenised together


def encode(
    prompt_format: PromptFormat | None, transcripts: Sequence[Transcript], places: Sequence[str]
) -> Iterator[Example]:
    """Examples of any length. A model with no tokenizer has no format, and reads ids only."""
    parts: list[Any] = []
    done = size = 0
    for number, (transcript, place) in enumerate(zip(transcripts, places, strict=True), 1):
        with located(place):
            parts += _render(prompt_format, transcript)
        size += len(parts[-2]) + len(parts[-1])
        if size >= _CHUNK or number == len(transcripts):
            ids = prompt_format.tokenize(parts) if prompt_format else parts
            for roll_in, roll_out, item in zip(ids[0::2], ids[1::2], transcripts[done:number], strict=True):
                yield Example.of(np.concatenate([roll_in, roll_out], dtype=np.int64), len(roll_in), item.label)
            parts, done, size = [], number, 0


def _render(prompt_format: PromptFormat | None, transcript: Transcript) -> tuple[Any, ...]:
    prompt, completion = as_content(transcript.prompt), as_content(transcript.completion)
    if prompt_format:
        return prompt_format.render(prompt, completion, transcript.finished)
    if not isinstance(prompt, np.ndarray) or not isinstance(completion, np.ndarray):
        raise UserError("this is text, and the model's folder has no tokenizer: pass --tokenizer-path")
    return prompt, completion


@dataclass(frozen=True)
class Encoder:
    """`encode` for scoring, where an example that does not fit the model is refused, truncated or skipped."""

    prompt_format: PromptFormat | None
    vocabulary: int
    max_length: int
    overlong: Literal["refuse", "truncate", "skip"]

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.prompt_format.tokenizer.backend_tokenizer if self.prompt_format else None

    def encode(self, transcripts: Sequence[Transcript], places: Sequence[str] = ()) -> list[Example | None]:
        """None stands for one that is skipped."""
        places = places or [f"item {i}" for i in range(len(transcripts))]
        fitted = []
        for example, place in zip(encode(self.prompt_format, transcripts, places), places, strict=True):
            with located(place):
                fitted.append(self._fit(example))
        return fitted

    def _fit(self, example: Example) -> Example | None:
        ids = example.ids
        if example.start == len(ids):
            raise UserError("the completion has no token to read a value at")
        if ids.max() >= self.vocabulary:
            raise UserError(f"token id {ids.max()} is outside the vocabulary of {self.vocabulary}")
        if len(ids) <= self.max_length:
            return example
        if self.overlong == "refuse":
            raise UserError(
                f"{len(ids)} tokens are more than the limit of {self.max_length}. "
                "Raise --max-length, or choose --overlong truncate or --overlong skip."
            )
        if self.overlong == "truncate" and example.start < self.max_length:
            return example.cut(self.max_length)
        return None
