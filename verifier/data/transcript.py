"""A roll-out as the user gives it, before it is tokenised. `Client` imports this, so it needs no numpy."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import accumulate
from typing import Any, NamedTuple

from verifier.data.references import as_reference
from verifier.runtime.errors import UserError, located

STEP_TOKEN = "<extra_0>"
"""Where Qwen2.5-Math-PRM is read."""

Items = Sequence[Any]
"""Each item is text, a list of messages or a list of token ids."""
Finished = bool | Sequence[bool]
Tools = Sequence[Any] | None
"""A list of JSON schemas for all items, or such a list (or None) for each."""
TemplateKwargs = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
"""The chat template's options for all items, or for each."""
References = Sequence[Any] | None
"""One for each item: text, a number, a list or an object."""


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
    reference: str | None = None

    def as_steps(self) -> "Transcript":
        """With the completion, which is a list of steps, joined by blank lines."""
        steps = self.completion
        if not isinstance(steps, list | tuple) or not steps or not all(isinstance(step, str) for step in steps):
            raise UserError("steps must be given as a list of texts for each solution")
        ends = tuple(end - 2 for end in accumulate(len(step) + 2 for step in steps))
        return self._replace(completion="\n\n".join(steps), step_ends=ends)


def as_transcripts(
    prompts: Items,
    completions: Items,
    finished: Finished,
    tools: Tools = None,
    chat_template_kwargs: TemplateKwargs = None,
    references: References = None,
) -> list[Transcript]:
    prompts, completions = as_list(prompts, "prompts"), as_list(completions, "completions")
    flags = [finished] * len(prompts) if isinstance(finished, bool) else as_list(finished, "finished")
    if not len(prompts) == len(completions) == len(flags):
        given = "" if isinstance(finished, bool) else f", with {len(flags)} finished flags"
        raise UserError(f"there are {len(prompts)} prompts and {len(completions)} completions{given}")
    schemas = _for_each(tools, len(prompts), _is_tools, "tools must be a list of JSON schemas")
    options = _for_each(chat_template_kwargs, len(prompts), _is_options, "chat_template_kwargs must be a dict")
    transcripts = [
        Transcript(prompt, completion, bool(flag), tools=x or None, template_kwargs=dict(y) if y else None)
        for prompt, completion, flag, x, y in zip(prompts, completions, flags, schemas, options, strict=True)
    ]
    return transcripts if references is None else with_references(transcripts, as_list(references, "references"))


def with_references(transcripts: Sequence[Transcript], references: Sequence[Any]) -> list[Transcript]:
    if len(references) != len(transcripts):
        raise UserError(f"there are {len(transcripts)} prompts and {len(references)} references")
    items = []
    for number, (item, reference) in enumerate(zip(transcripts, references, strict=True)):
        with located(f"item {number}"):
            items.append(item._replace(reference=as_reference(reference)))
    return items


def as_list(items: Any, name: str) -> list[Any]:
    if isinstance(items, str | Mapping | Set) or not isinstance(items, Iterable):
        raise UserError(f"{name} is a {type(items).__name__}: arguments must be lists, with one item for each roll-out")
    return list(items)


def _for_each(given: Any, count: int, is_one: Callable[[Any], bool], rule: str) -> Sequence[Any]:
    if given is None or is_one(given):
        return [given] * count
    if isinstance(given, list | tuple) and len(given) == count and all(x is None or is_one(x) for x in given):
        return given
    raise UserError(f"{rule}, or a list with one such (or None) for each of the {count} prompts")


def _is_tools(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(tool, dict) for tool in value)


def _is_options(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(name, str) for name in value)
