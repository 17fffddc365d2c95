"""A roll-out as the user gives it, before it is tokenised. `Client` imports this, so it needs no numpy."""

import math
from collections.abc import Sequence
from itertools import accumulate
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
    tools: Any = None
    template_kwargs: Any = None
    """Both are given to the chat template."""
    mask: Any = None
    """Parallel to a completion of ids: true where a token carries loss."""
    step_ends: tuple[int, ...] = ()
    """Where each step ends in the completion's text."""
    step_labels: tuple[float, ...] = ()

    def as_steps(self) -> "Transcript":
        """With the completion, which is a list of steps, joined by blank lines."""
        steps = self.completion
        if not isinstance(steps, list | tuple) or not steps or not all(isinstance(step, str) for step in steps):
            raise UserError("steps must be given as a list of texts for each solution")
        ends = tuple(end - 2 for end in accumulate(len(step) + 2 for step in steps))
        return self._replace(completion="\n\n".join(steps), step_ends=ends)


def as_transcripts(prompts: Items, completions: Items, finished: Finished) -> list[Transcript]:
    if isinstance(prompts, str | dict) or isinstance(completions, str | dict):
        raise UserError("prompts and completions must be lists, with one item for each roll-out")
    flags = [finished] * len(prompts) if isinstance(finished, bool) else finished
    if not len(prompts) == len(completions) == len(flags):
        given = "" if isinstance(finished, bool) else f", with {len(flags)} finished flags"
        raise UserError(f"there are {len(prompts)} prompts and {len(completions)} completions{given}")
    return list(map(Transcript, prompts, completions, map(bool, flags)))
