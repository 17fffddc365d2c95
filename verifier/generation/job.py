"""The common part of `collect` and `search`: policies, a grader, and work in batches that outlive a kill."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from verifier.data.labels import as_written
from verifier.data.render.prompt_format import PromptFormat
from verifier.generation.config import GenerationConfig
from verifier.generation.policies.base import Continuation, Policy
from verifier.generation.policies.loading import open_policy
from verifier.generation.problems import Problem
from verifier.grading.grader_pool import Grader
from verifier.runtime.console import log, progress
from verifier.runtime.journal import Journal, open_journal
from verifier.runtime.ranks import Ranks
from verifier.runtime.workers import Failure

Result = dict[str, Any]
"""One problem's, as JSON. It has the grader's `failures`."""


class Graded(NamedTuple):
    """One problem's replies."""

    texts: list[str]
    labels: list[float | None]
    """None where the grader failed. Empty if there is no gold answer."""
    failures: list[str]


@dataclass(frozen=True)
class GenerationJob:
    problems: list[Problem]
    prompt_format: PromptFormat
    policies: list[Policy]
    grader: Grader
    journal: Journal
    ranks: Ranks

    def grade(self, problems: Sequence[Problem], replies: Sequence[Sequence[Continuation]]) -> list[Graded]:
        """`replies` has a list for each problem."""
        texts = [[self.prompt_format.decode(ids[:-1] if ended else ids) for ids, ended in each] for each in replies]
        items, opened = [], []
        for problem, its_replies, its_texts in zip(problems, replies, texts, strict=True):
            for reply, text in zip(its_replies, its_texts, strict=True) if problem.answer is not None else ():
                items.append((text if reply.ended else None, problem.answer))
                opened.append(problem.opened)
        remaining, graded = iter(self.grader.grade(items, opened)), []
        for its_texts in texts:
            grades = list(islice(remaining, len(its_texts)))
            labels = [None if isinstance(grade, Failure) else as_written(grade) for grade in grades]
            graded.append(Graded(its_texts, labels, [grade.reason for grade in grades if isinstance(grade, Failure)]))
        return graded

    def run(
        self,
        solve: Callable[[Sequence[Problem]], list[Result]],
        describe: Callable[[list[Result]], str],
        batch_size: int,
        write: Callable[[], None],
    ) -> None:
        """Each rank solves its part of the problems that the journal lacks, and then the first one writes.

        `describe` is told of each batch's results.
        """
        total, left = len(self.problems), [problem for problem in self.problems if problem.key not in self.journal]
        mine = [problem for i, problem in enumerate(left) if self.journal.is_mine(i)]
        batches = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]
        began, done, overlap = time.monotonic(), 0, min(policy.overlap for policy in self.policies)
        with ThreadPool(overlap) as threads, progress(total, every=10) as report:
            run = threads.imap_unordered if overlap > 1 else map
            for batch, results in run(lambda batch: (batch, solve(batch)), batches):
                self.journal.write({problem.key: result for problem, result in zip(batch, results, strict=True)})
                done += len(batch)
                overall = total - len(left) + done * len(left) // len(mine)  # if the other ranks keep pace
                eta = timedelta(seconds=round((time.monotonic() - began) * (len(mine) - done) / done))
                report(overall, f"{overall:,} of {total:,} problems  {describe(results)}  ETA {eta}")
        self.ranks.wait_for_all()
        self.ranks.on_first(self.journal.scan)
        self.ranks.on_first(write)

    def results(self) -> Iterator[tuple[Problem, Result]]:
        return ((problem, self.journal.read(problem.key)) for problem in self.problems)

    def report_failures(self, consequence: str) -> int:
        found = [f"{problem.place}: {reason}" for problem, result in self.results() for reason in result["failures"]]
        if found:
            log.warning(f"the grader failed on {len(found):,} roll-outs, {consequence}. The first: {found[0]}")
        return len(found)


@contextmanager
def open_job(
    config: GenerationConfig,
    problems: list[Problem],
    prompt_format: PromptFormat,
    policy_names: Sequence[str],
    ranks: Ranks,
    *more_identity: object,
) -> Iterator[GenerationJob]:
    """`more_identity`: whatever else shapes the results. Kept work is used only if that is the same too."""
    grader = Grader(config.grader, config.grader_timeout)
    with grader.workers, ExitStack() as stack:
        by_name = ranks.first_then_rest(
            lambda: {
                name: stack.enter_context(open_policy(name, prompt_format, config, ranks.device))
                for name in dict.fromkeys(policy_names)
            }
        )
        policies = [by_name[name] for name in policy_names]
        identity = config.identity, grader.identity, prompt_format.fingerprint, [x.identity for x in policies]
        with open_journal(config.output_path, (*identity, *more_identity), ranks) as journal:
            yield GenerationJob(problems, prompt_format, policies, grader, journal, ranks)
