"""Giving other people's reward models their input as they were trained on it."""

from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from tokenizers import Tokenizer

from verifier.data.batching.packing import common_prefix
from verifier.data.example import Example, Span
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.chats import tools_in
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
    """What `apply_chat_template` writes for the chat, as if it had ended with the policy's last reply."""
    example, completion = example.cut(example.end), as_content(item.completion)
    if prompt_format and item.finished and not isinstance(completion, np.ndarray):
        ids = np.concatenate([example.ids, *prompt_format.tokenize([prompt_format.chat_ending])])
        spans = example.spans if example.stepwise else (*example.spans[:-1], example.spans[-1]._replace(stop=len(ids)))
        example = replace(example, ids=ids, spans=spans)
        tools = item.tools or tools_in(item.prompt) or tools_in(item.completion)
        if chat := prompt_format.render_chat(as_content(item.prompt), completion, tools, item.template_kwargs):
            example = _with_ids(example, prompt_format.tokenize([chat])[0].astype(np.int64))
    return _up_to_last(example, example.ids[example.start :] != pad)


def _with_ids(example: Example, ids: np.ndarray) -> Example:
    """The same roll-out in other ids. A turn or a step keeps its value if all that follows it is the same in both."""
    if np.array_equal(ids, example.ids):
        return example
    start = min(common_prefix(example.ids, ids), example.start, len(ids) - 1)
    shift, same_from = len(ids) - len(example.ids), len(example.ids) - common_prefix(example.ids[::-1], ids[::-1])
    kept = [span for span in example.spans[:-1] if span.stop > same_from and span.stop + shift > start]
    spans = [Span(max(span.start + shift, start), span.stop + shift) for span in [*kept, example.spans[-1]]]
    dropped = (len(example.spans) - len(spans), 0)
    return replace(example, ids=ids, start=start, spans=tuple(spans), offsets=None, dropped_spans=dropped)


def _up_to_last(example: Example, readable: np.ndarray) -> Example:
    length = example.start + 1 + int(np.flatnonzero(readable).max(initial=0))
    return replace(example.cut(length), truncated=False)
