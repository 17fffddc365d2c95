"""Transcripts to examples: the one encoder of training and scoring."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from tokenizers import Tokenizer

from verifier.data.example import Example, Span, spans_of
from verifier.data.render.prompt_format import Piece, PromptFormat
from verifier.data.render.reward_models import Reading
from verifier.data.rows.messages import as_content
from verifier.data.transcript import Transcript
from verifier.runtime.errors import UserError, located

_CHUNK = 1 << 20  # characters that are tokenised together


def encode(
    prompt_format: PromptFormat | None, transcripts: Sequence[Transcript], places: Sequence[str], offsets: bool = False
) -> Iterator[Example]:
    """Examples of any length. A model with no tokenizer has no format, and reads ids only."""
    chunk: list[tuple[Transcript, list[Piece]]] = []
    size = 0
    for number, (transcript, place) in enumerate(zip(transcripts, places, strict=True), 1):
        with located(place):
            chunk.append((transcript, _render(prompt_format, transcript)))
        size += sum(len(piece.content) for piece in chunk[-1][1])
        if size >= _CHUNK or number == len(transcripts):
            contents: list[Any] = [piece.content for _, pieces in chunk for piece in pieces]
            ids = iter(prompt_format.tokenize(contents) if prompt_format else contents)
            for item, pieces in chunk:
                example = _example(item, pieces, [next(ids) for _ in pieces])
                if prompt_format and isinstance(item.completion, str) and (offsets or item.step_ends):
                    example = _with_offsets(example, item, pieces[1], prompt_format)
                yield example
            chunk, size = [], 0


def _render(prompt_format: PromptFormat | None, item: Transcript) -> list[Piece]:
    prompt, completion = as_content(item.prompt), as_content(item.completion)
    if prompt_format:
        return prompt_format.render(prompt, completion, item.finished, item.tools, item.template_kwargs)
    if not isinstance(prompt, np.ndarray) or not isinstance(completion, np.ndarray):
        raise UserError("this is text, and the model's folder has no tokenizer: pass --tokenizer-path")
    return [Piece(prompt, written=False), Piece(completion)]


def _example(item: Transcript, pieces: list[Piece], ids: list[np.ndarray]) -> Example:
    joined, start = np.concatenate(ids, dtype=np.int64), len(ids[0])
    if item.mask is None and len(pieces) == 2 and pieces[1].written:
        return Example.of(joined, start, item.label)
    written = np.repeat([piece.written for piece in pieces[1:]], [len(part) for part in ids[1:]])
    return Example(joined, start, spans_of(written if item.mask is None else item.mask, start, item.label))


def _with_offsets(example: Example, item: Transcript, piece: Piece, prompt_format: PromptFormat) -> Example:
    """A step is read at the token that holds its last character. One label for a solution is on all its tokens."""
    offsets = np.minimum(prompt_format.offsets(str(piece.content)) + piece.skipped, len(item.completion))
    if not item.step_ends or not len(offsets) or not (item.step_labels or math.isnan(item.label)):
        return replace(example, offsets=offsets)
    tokens = example.start + np.maximum(np.searchsorted(offsets[:, 0], item.step_ends) - 1, 0)
    labels = item.step_labels or [math.nan] * len(tokens)
    spans = tuple(Span(token, token + 1, label) for token, label in zip(tokens.tolist(), labels, strict=True))
    return replace(example, spans=spans, stepwise=True, offsets=offsets)


@dataclass(frozen=True)
class Encoder:
    """`encode` for scoring, where an example that does not fit the model is refused, truncated or skipped."""

    prompt_format: PromptFormat | None
    vocabulary: int
    max_length: int
    overlong: Literal["refuse", "truncate", "skip"]
    reading: Reading | None = None

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.prompt_format.tokenizer.backend_tokenizer if self.prompt_format else None

    def encode(
        self, transcripts: Sequence[Transcript], places: Sequence[str] = (), offsets: bool = False
    ) -> list[Example | None]:
        """None stands for one that is skipped."""
        places = places or [f"item {i}" for i in range(len(transcripts))]
        fitted = []
        transcripts = list(map(self.reading.before, transcripts)) if self.reading else transcripts
        examples = encode(self.prompt_format, transcripts, places, offsets)
        for example, item, place in zip(examples, transcripts, places, strict=True):
            with located(place):
                if self.reading:
                    example = self.reading.after(example, item, self.prompt_format)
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
