"""A roll-out as the user gives it, before it is tokenised. `Client` imports this, so it needs no numpy."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from verifier.runtime.errors import UserError

Items = Sequence[Any]
"""Each item is text, a list of messages or a list of token ids."""
Finished = bool | Sequence[bool]


class Transcript(NamedTuple):
    prompt: Any
    completion: Any
    finished: bool = True
    label: float = math.nan


def as_transcripts(prompts: Items, completions: Items, finished: Finished) -> list[Transcript]:
    if isinstance(prompts, str | dict) or isinstance(completions, str | dict):
        raise UserError("prompts and completions must be lists, with one item for each roll-out")
    flags = [finished] * len(prompts) if isinstance(finished, bool) else finished
    if not len(prompts) == len(completions) == len(flags):
        given = "" if isinstance(finished, bool) else f", with {len(flags)} finished flags"
        raise UserError(f"there are {len(prompts)} prompts and {len(completions)} completions{given}")
    return list(map(Transcript, prompts, completions, map(bool, flags)))
