"""Roll-in/roll-out data: sample traces, cut them, finish each cut with the policy, and grade."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from verifier.data.io.outputs import OutputFile
from verifier.data.io.readers import Row
from verifier.data.io.writers import check_rows_output, write_rows
from verifier.data.labels import CORRECT, INCORRECT, UNFINISHED
from verifier.data.rows.layouts import COLLECTED
from verifier.generation.config import CollectConfig
from verifier.generation.job import GenerationJob, Graded, Result, open_job
from verifier.generation.policies.base import Continuation, Request
from verifier.generation.policies.loading import policy_format, within_context
from verifier.generation.problems import Problem, read_problems
from verifier.runtime.console import log
from verifier.runtime.errors import RunError
from verifier.runtime.ranks import Ranks

_TRACE, _CUTS, _ROLL_OUT = range(3)  # streams of random numbers


def cut_points(length: int, count: int, rng: np.random.Generator) -> list[int]:
    """How many of a trace's tokens each roll-in keeps, never all. A cut's chance grows as its square root."""
    if length < 2:
        return [0] * count
    chances = np.sqrt(np.arange(1, length))
    return sorted((1 + rng.choice(length - 1, count, replace=count >= length, p=chances / chances.sum())).tolist())


@dataclass(frozen=True)
class Collector:
    config: CollectConfig
    job: GenerationJob
    """Its first policy finishes the roll-ins, and the others write the traces."""

    def solve(self, problems: Sequence[Problem]) -> list[Result]:
        starts = self._starts(problems)
        requests = [
            Request(p.ids + start, 1, p.reply_limit - len(start), (self.config.seed, p.number, _ROLL_OUT, i))
            for p, its_starts in zip(problems, starts, strict=True)
            for i, start in enumerate(its_starts)
        ]
        made = (roll_out for (roll_out,) in self.job.policies[0].generate(requests))
        replies = [
            [Continuation(start + ids, ended) for start, (ids, ended) in zip(its_starts, made, strict=False)]
            for its_starts in starts
        ]
        return list(map(_result, problems, starts, replies, self.job.grade(problems, replies)))

    def _starts(self, problems: Sequence[Problem]) -> list[list[list[int]]]:
        """For each problem, its roll-ins less the prompt."""
        config, policies = self.config, self.job.policies[1:]
        if not config.num_roll_ins:
            return [[[]] * config.num_roll_outs for _ in problems]
        starts: list[list[list[int]]] = [[] for _ in problems]
        for turn, policy in enumerate(policies):
            count = len(range(turn, config.num_roll_ins, len(policies)))
            requests = [Request(p.ids, count, p.reply_limit, (config.seed, p.number, _TRACE, turn)) for p in problems]
            for problem, its_starts, traces in zip(problems, starts, policy.generate(requests), strict=True):
                rng = np.random.default_rng([config.seed, problem.number, _CUTS, turn])
                for ids, _ in traces:
                    its_starts += [ids[:cut] for cut in cut_points(len(ids), config.num_roll_outs, rng)]
        return starts

    def write(self, output: OutputFile) -> None:
        self.job.report_failures("which are left out")
        kept, labels = set(), Counter[float]()
        for problem, result in self.job.results():
            if result["labels"] and (CORRECT in result["labels"] or not self.config.drop_all_failed):
                kept.add(problem.number)
                labels.update(result["labels"])
        if not kept:
            raise RunError("no problem is left to write: every roll-out has failed, or grading it has")
        record = {
            "tokenizer_fingerprint": self.job.prompt_format.vocabulary_fingerprint,
            "prompt_format": json.dumps(self.job.prompt_format.record),
        }

        def rows() -> Iterator[Row]:
            for problem, result in self.job.results():
                del result["failures"]
                if problem.number in kept:
                    yield problem.columns | result | record

        write_rows(output, rows)
        dropped = len(self.job.problems) - len(kept)
        counts = f"{labels.total():,} roll-outs of {len(kept):,} problems ({dropped:,} dropped)"
        log.info("Wrote %s: %s; %s", output.path, counts, _label_mix(labels))


def collect(config: CollectConfig, ranks: Ranks) -> None:
    output = OutputFile(config.output_path, "collect", {"roll_outs_ids", *COLLECTED}, costly=True)
    ranks.on_first(lambda: check_rows_output(output, config.data_path))
    config = ranks.on_first(lambda: within_context(config))
    prompt_format = ranks.first_then_rest(lambda: policy_format(config, config.system_prompt))
    problems = ranks.first_then_rest(lambda: read_problems(config, prompt_format, need_answers=True))
    seen: Counter[float] = Counter()
    failures: list[str] = []

    def describe(results: list[Result]) -> str:
        seen.update(label for result in results for label in result["labels"])
        failures.extend(reason for result in results for reason in result["failures"])
        return _label_mix(seen) + (f", {len(failures):,} not graded" if failures else "")

    policies = [config.policy, *(config.roll_in_policies or [config.policy])]
    with open_job(config, problems, prompt_format, policies, ranks) as job:
        collector = Collector(config, job)
        batch_size = max(1, config.concurrency // (config.num_roll_ins or config.num_roll_outs))
        job.run(collector.solve, describe, batch_size, lambda: collector.write(output))


def _result(problem: Problem, starts: list[list[int]], replies: list[Continuation], graded: Graded) -> Result:
    kept = [i for i, label in enumerate(graded.labels) if label is not None]
    return {
        "completions": [graded.texts[i] for i in kept],
        "labels": [graded.labels[i] for i in kept],
        "roll_in_ids": [problem.ids + starts[i] for i in kept],
        "roll_outs_ids": [replies[i].ids[len(starts[i]) :] for i in kept],
        "failures": graded.failures,
    }


def _label_mix(labels: Counter[float]) -> str:
    names = {CORRECT: "correct", INCORRECT: "incorrect", UNFINISHED: "unfinished"}
    return ", ".join(f"{labels[label] / max(1, labels.total()):.0%} {name}" for label, name in names.items())
