"""The problems of a generation job."""

import json
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from verifier.data.columns import Columns
from verifier.data.io.sources import open_source
from verifier.data.reasoning import opens_reasoning
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.render.reference import check_reference, with_reference
from verifier.data.rows.layouts import read_groups
from verifier.generation.config import GenerationConfig
from verifier.grading.graders import check_gold
from verifier.runtime.errors import UserError, located


@dataclass(frozen=True)
class Problem:
    number: int
    place: str
    prompt: Any
    answer: Any
    ids: list[int]
    reply_limit: int
    """The most tokens that a reply may have. A reference counts against --max-length too."""
    opened: bool = False
    """The rendered prompt has begun the reasoning."""
    options: dict[str, Any] = field(default_factory=dict)
    """The row's `tools`, `chat_template_kwargs` and reference, if it has them."""
    reference: str | None = None

    @property
    def columns(self) -> dict[str, Any]:
        """Those of its row in the output."""
        return {"prompt": self.prompt, "answer": self.answer, **self.options}

    @property
    def key(self) -> int:
        """Names its result, so that one kept from before an edit of the file is used only if it still applies."""
        facts = json.dumps([self.number, self.ids, self.answer], default=str) + (self.reference or "")
        return xxhash.xxh3_64_intdigest(facts.encode())


def read_problems(
    config: GenerationConfig, prompt_format: PromptFormat, need_answers: bool = False, reference_key: str | None = None
) -> list[Problem]:
    source = open_source(config.data_path)
    flags = ("prompt_key", "answer_key", "messages_key", "metadata_keys")
    columns = Columns(**{name: getattr(config, name) for name in flags}, reference_key=reference_key)
    problems: list[Problem] = []
    for number, group in enumerate(islice(read_groups(source, columns, prompts_only=True), config.max_problems)):
        place, row, (asked,) = group.place, group.row, group.transcripts
        prompt, tools, kwargs = asked.prompt, asked.tools, asked.template_kwargs
        with located(place):
            answer_key = (
                columns.require("answer", row) if need_answers or config.answer_key else columns.find("answer", row)
            )
            answer = row[answer_key] if answer_key else None
            if answer_key:
                check_gold(answer, config.grader)
            if problems and (answer is None) != (problems[0].answer is None):
                raise UserError("either every row must have a gold answer, or none")
            roll_in = prompt_format.render(prompt, asked.completion, True, tools, kwargs)[0]
            ids = prompt_format.tokenize([roll_in.content])[0].tolist()
            if not len(prompt) or not ids:
                raise UserError("the prompt is empty")
            check_reference(reference := asked.reference, reference_key, prompt_format)
            length = len(with_reference(prompt_format, reference, [np.array(ids)])[0] if reference else ids)
            if length >= config.max_length:
                raise UserError(f"the prompt has {length} tokens, and --max-length is {config.max_length}")
        options: dict[Any, Any] = {
            name: value for name, value in (("tools", tools), ("chat_template_kwargs", kwargs)) if value
        }
        options |= {reference_key: reference} if reference_key not in (None, "answer") else {}
        limit = min(config.max_length - length, config.max_new_tokens or config.max_length)
        opened = opens_reasoning(prompt_format.decode(ids))
        prompt = ids if isinstance(prompt, np.ndarray) else prompt
        problems.append(Problem(number, place, prompt, answer, ids, limit, opened, options, reference))
    if not problems:
        raise UserError(f"{source.name} holds no problems")
    return problems
