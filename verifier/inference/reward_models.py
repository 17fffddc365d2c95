"""Giving other people's reward models their input as they were trained on it."""

from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from tokenizers import Tokenizer

from verifier.data.example import Example
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.messages import as_content
from verifier.data.transcript import STEP_TOKEN, Transcript
from verifier.runtime.errors import UserError


def with_step_tokens(item: Transcript) -> Transcript:
    """For a process reward model, each step ends in the step token. A text with none is one step."""
    text = item.completion
    if not isinstance(text, str):
        return item
    if not item.step_ends:
        return item._replace(completion=text if STEP_TOKEN in text else text + STEP_TOKEN)
    steps = [text[start + 2 : stop] + STEP_TOKEN for start, stop in pairwise([-2, *item.step_ends])]
    return item._replace(completion="".join(steps), step_ends=tuple(accumulate(map(len, steps))))


def up_to_step_token(example: Example, tokenizer: Tokenizer | None) -> Example:
    marker = tokenizer.token_to_id(STEP_TOKEN) if tokenizer else None
    readable = example.ids[example.start : example.end] == marker
    if not readable.any():
        raise UserError(f"a process reward model is read at {STEP_TOKEN}, which this roll-out or the tokenizer lacks")
    return _up_to_last(replace(example, offsets=None), readable)  # The text is no longer the user's.


def up_to_chat_end(example: Example, item: Transcript, prompt_format: PromptFormat | None, pad: int | None) -> Example:
    """The chat as if it had ended with the policy's last reply."""
    ids = example.ids[: example.end]
    if prompt_format and item.finished and not isinstance(as_content(item.completion), np.ndarray):
        ids = np.concatenate([ids, *prompt_format.tokenize([prompt_format.chat_ending])])
    spans = example.spans if example.stepwise else (*example.spans[:-1], example.spans[-1]._replace(stop=len(ids)))
    return _up_to_last(replace(example, ids=ids, spans=spans), ids[example.start :] != pad)


def _up_to_last(example: Example, readable: np.ndarray) -> Example:
    length = example.start + 1 + int(np.flatnonzero(readable).max(initial=0))
    return replace(example.cut(length), truncated=False)
