"""The one place where a reference becomes token ids: a turn of its own, before the prompt.

In ChatML that is `<|im_start|>reference\\n18<|im_end|>\\n`. It is part of the roll-in, so a problem's roll-outs share
it, it carries no loss, and truncation never drops it.
"""

from functools import lru_cache

import numpy as np

from verifier.data.render.prompt_format import PromptFormat
from verifier.runtime.errors import UserError


def check_reference(reference: str | None, key: str | None, prompt_format: PromptFormat | None) -> None:
    """`key` is the column of the references that the model reads, if it reads any."""
    if reference and not key:
        raise UserError("this model reads no reference: give none, or train one with --reference-key (reference_key=)")
    if key and not reference:
        raise UserError(f"the reference is missing or empty, and this model reads one ({key!r}) with each roll-out")
    if key and (prompt_format is None or prompt_format.end_of_turn_id is None):
        raise UserError("a reference needs a tokenizer that has an end-of-turn token: pass --tokenizer-path")


def with_reference(prompt_format: PromptFormat, reference: str, parts: list[np.ndarray]) -> list[np.ndarray]:
    """`parts` are the ids of the roll-in, and then of the roll-out's pieces, whose lengths stay as they are."""
    bos, header, body = _turn(prompt_format, reference)
    roll_in, *roll_out = parts
    if np.array_equal(roll_in[: len(bos)], bos):  # It moves to the front.
        roll_in = roll_in[len(bos) :]
    if not len(roll_in):
        raise UserError("the prompt is empty")
    rest = np.concatenate([roll_in, *roll_out])
    # Text cannot spell a control token, but ids can. Any that spell the header get a line break in place of it.
    text = prompt_format.decode(header.tolist())
    for start in np.flatnonzero(rest == header[0]):
        if prompt_format.decode(rest[start : start + len(text)].tolist()).startswith(text):
            rest[start] = body[-1]
    roll_in, *roll_out = np.split(rest, np.cumsum([len(part) for part in (roll_in, *roll_out)])[:-1])
    return [np.concatenate([bos, header, body, roll_in]), *roll_out]


@lru_cache(16)
def _turn(prompt_format: PromptFormat, reference: str) -> list[np.ndarray]:
    *bos, opener = prompt_format.openers or [prompt_format.end_of_turn]
    header, body = f"{opener}reference\n", f"{prompt_format.control.escape(reference)}{prompt_format.end_of_turn}\n"
    if len(prompt_format.tokenize([header])[0]) == 1:  # A tokenizer with no letters, such as the demo's.
        header = opener * 2
    return prompt_format.tokenize(["".join(bos), header, body])
