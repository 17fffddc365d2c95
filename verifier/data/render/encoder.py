"""Transcripts to examples: the one encoder of training and scoring."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from verifier.data.example import Example, Span, spans_of
from verifier.data.render.completions import Piece
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.render.reference import check_reference, with_reference
from verifier.data.rows.chats import tools_in
from verifier.data.rows.messages import as_content
from verifier.data.transcript import Transcript
from verifier.runtime.errors import UserError, located

_CHUNK = 1 << 18  # characters that are tokenised together, at a hundred bytes or more for each


def encode(
    prompt_format: PromptFormat | None,
    transcripts: Sequence[Transcript],
    places: Sequence[str],
    offsets: bool = False,
    reference_key: str | None = None,
) -> Iterator[Example]:
    """Examples of any length. A model with no tokenizer has no format, and reads ids only."""
    chunk: list[tuple[Transcript, str, list[Piece]]] = []
    size = 0
    for number, (transcript, place) in enumerate(zip(transcripts, places, strict=True), 1):
        with located(place):
            check_reference(transcript.reference, reference_key, prompt_format)
            chunk.append((transcript, place, _render(prompt_format, transcript)))
        size += sum(len(piece.content) for piece in chunk[-1][2])
        if size >= _CHUNK or number == len(transcripts):
            contents: list[Any] = [piece.content for *_, pieces in chunk for piece in pieces]
            ids = iter(prompt_format.tokenize(contents) if prompt_format else contents)
            for item, place, pieces in chunk:
                parts = [next(ids) for _ in pieces]
                if prompt_format and item.reference:
                    with located(place):
                        parts = with_reference(prompt_format, item.reference, parts)
                example = _example(item, pieces, parts)
                if prompt_format and isinstance(item.completion, str) and (offsets or item.step_ends):
                    example = _with_offsets(example, item, pieces[1:], prompt_format)
                yield example
            chunk, size = [], 0


def _render(prompt_format: PromptFormat | None, item: Transcript) -> list[Piece]:
    prompt, completion = as_content(item.prompt), as_content(item.completion)
    if prompt_format:
        tools = item.tools or tools_in(item.prompt) or tools_in(item.completion)
        return prompt_format.render(prompt, completion, item.finished, tools, item.template_kwargs)
    if not isinstance(prompt, np.ndarray) or not isinstance(completion, np.ndarray):
        raise UserError("this is text, and the model's folder has no tokenizer: pass --tokenizer-path")
    return [Piece(prompt, written=False), Piece(completion)]


def _example(item: Transcript, pieces: list[Piece], ids: list[np.ndarray]) -> Example:
    joined, start = np.concatenate(ids, dtype=np.int64), len(ids[0])
    if item.mask is None and len(pieces) == 2 and pieces[1].written:
        return Example.of(joined, start, item.label)
    written = np.repeat([piece.written for piece in pieces[1:]], [len(part) for part in ids[1:]])
    return Example(joined, start, spans_of(written if item.mask is None else item.mask, start, item.label))


def _with_offsets(example: Example, item: Transcript, pieces: list[Piece], prompt_format: PromptFormat) -> Example:
    """A step is read at the token that holds its last character. One label for a solution is on all its tokens."""
    starts = accumulate((len(piece.content) for piece in pieces), initial=pieces[0].skipped)
    by_piece = [prompt_format.offsets(str(piece.content)) + start for piece, start in zip(pieces, starts, strict=False)]
    offsets = np.minimum(np.concatenate(by_piece), len(item.completion))
    if not item.step_ends or not len(offsets) or not (item.step_labels or math.isnan(item.label)):
        return replace(example, offsets=offsets)
    tokens = example.start + np.maximum(np.searchsorted(offsets[:, 0], item.step_ends) - 1, 0)
    labels = item.step_labels or [math.nan] * len(tokens)
    spans = tuple(Span(token, token + 1, label) for token, label in zip(tokens.tolist(), labels, strict=True))
    if item.step_labels:  # A step whose label is null carries no loss.
        spans = tuple(span for span in spans if not math.isnan(span.label))
    return replace(example, spans=spans, stepwise=True, offsets=offsets)
