"""Giving other people's reward models their input as they were trained on it."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np

from verifier.data.example import Example
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.messages import as_content
from verifier.data.transcript import Transcript
from verifier.runtime.errors import UserError

STEP_TOKEN = "<extra_0>"  # Qwen2.5-Math-PRM's


@dataclass(frozen=True)
class Reading:
    at: Literal["end", "steps"]
    pad: int | None
    """transformers reads a sequence classifier at the last token that is not this one."""

    def before(self, item: Transcript) -> Transcript:
        """For a process reward model, each step ends in the step token. A text with none is one step."""
        text = item.completion
        if self.at != "steps" or not isinstance(text, str):
            return item
        if not item.step_ends:
            return item._replace(completion=text if STEP_TOKEN in text else text + STEP_TOKEN)
        steps = [text[start + 2 : stop] + STEP_TOKEN for start, stop in pairwise([-2, *item.step_ends])]
        return item._replace(completion="".join(steps), step_ends=tuple(accumulate(map(len, steps))))

    def after(self, example: Example, item: Transcript, prompt_format: PromptFormat | None) -> Example:
        """The example ends at the token where the model's value is read."""
        ids, start = example.ids, example.start
        if self.at == "steps":
            marker = prompt_format and prompt_format.tokenizer.backend_tokenizer.token_to_id(STEP_TOKEN)
            if marker is None or marker not in ids[start:]:
                raise UserError(
                    f"a process reward model is read at {STEP_TOKEN}, which this roll-out or the tokenizer lacks"
                )
            readable = ids[start:] == marker
            example = replace(example, offsets=None)  # The text is no longer the user's.
        else:
            if prompt_format and item.finished and not isinstance(as_content(item.completion), np.ndarray):
                ids = np.concatenate([ids, *prompt_format.tokenize([prompt_format.chat_ending])])
            readable = ids[start:] != self.pad
        length = start + 1 + int(np.flatnonzero(readable).max(initial=0))
        return replace(replace(example, ids=ids).cut(length), truncated=False)
