"""The problems of a generation job, and working through them in batches that outlive a kill."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import islice
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np
import xxhash

from verifier.data.columns import Columns
from verifier.data.io.sources import choose_split, open_splits
from verifier.data.reasoning import opens_reasoning
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.render.reference import check_reference, with_reference
from verifier.data.rows.layouts import read_groups
from verifier.generation.config import GenerationConfig
from verifier.grading.graders import check_gold
from verifier.runtime.console import progress
from verifier.runtime.errors import UserError, located
from verifier.runtime.journal import Journal


@dataclass(frozen=True)
class Problem:
    number: int
    place: str
    prompt: Any
    answer: Any
    ids: list[int]
    opened: bool = False
    """The rendered prompt has begun the reasoning."""
    options: dict[str, Any] = field(default_factory=dict)
    """The row's `tools`, `chat_template_kwargs` and reference, if it has them."""
    reference: str | None = None
    reference_length: int = 0
    """The tokens that it takes of --max-length."""

    @property
    def key(self) -> int:
        """Names its result, so that one kept from before an edit of the file is used only if it still applies."""
        facts = json.dumps([self.number, self.ids, self.answer], default=str) + (self.reference or "")
        return xxhash.xxh3_64_intdigest(facts.encode())


def read_problems(
    config: GenerationConfig, prompt_format: PromptFormat, need_answers: bool, reference_key: str | None = None
) -> list[Problem]:
    source = choose_split(open_splits(config.data_path), "train")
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
        opened = opens_reasoning(prompt_format.decode(ids))
        prompt = ids if isinstance(prompt, np.ndarray) else prompt
        problems.append(Problem(number, place, prompt, answer, ids, opened, options, reference, length - len(ids)))
    if not problems:
        raise UserError(f"{source.name} holds no problems")
    return problems


def work_through(
    problems: Sequence[Problem],
    journal: Journal,
    solve: Callable[[Sequence[Problem]], list[Any]],
    describe: Callable[[list[Any]], str],
    batch_size: int,
    overlap: int,
) -> None:
    """Solve this rank's part of the problems that `journal` lacks. `describe` is told of each batch's results."""
    left = [problem for problem in problems if problem.key not in journal]
    mine = [problem for i, problem in enumerate(left) if journal.is_mine(i)]
    batches = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]
    began, done = time.monotonic(), 0
    with ThreadPool(overlap) as threads, progress(len(problems), every=10) as report:
        run = threads.imap_unordered if overlap > 1 else map
        for batch, results in run(lambda batch: (batch, solve(batch)), batches):
            journal.write({problem.key: result for problem, result in zip(batch, results, strict=True)})
            done += len(batch)
            overall = len(problems) - len(left) + done * len(left) // len(mine)  # if the other ranks keep pace
            eta = timedelta(seconds=round((time.monotonic() - began) * (len(mine) - done) / done))
            report(overall, f"{overall:,} of {len(problems):,} problems  {describe(results)}  ETA {eta}")
