"""Roll-in/roll-out data: sample traces, cut them, finish each cut with the policy, and grade."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from verifier.data.io.outputs import Output
from verifier.data.io.readers import Row
from verifier.data.io.writers import check_rows_output, write_rows
from verifier.data.labels import CORRECT, INCORRECT, UNFINISHED
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.layouts import COLLECTED
from verifier.generation.config import CollectConfig
from verifier.generation.policies.base import Policy, Request
from verifier.generation.policies.loading import open_policy, policy_format, within_context
from verifier.generation.problems import Problem, read_problems, work_through
from verifier.grading.grader_pool import Grader
from verifier.runtime.console import log
from verifier.runtime.errors import RunError
from verifier.runtime.journal import Journal, open_journal
from verifier.runtime.ranks import Ranks
from verifier.runtime.workers import Failure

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
    prompt_format: PromptFormat
    policy: Policy
    roll_in_policies: list[Policy]
    grader: Grader

    def solve(self, problems: Sequence[Problem]) -> list[dict[str, list[Any]]]:
        config = self.config
        starts = [
            (p, i, ids)
            for p, cuts in zip(problems, self._roll_ins(problems), strict=True)
            for i, ids in enumerate(cuts)
        ]
        requests = [
            Request(ids, 1, config.reply_limit(p.ids) - len(ids) + len(p.ids), (config.seed, p.number, _ROLL_OUT, i))
            for p, i, ids in starts
        ]
        roll_outs = [made for (made,) in self.policy.generate(requests)]
        texts = [
            self.prompt_format.decode(ids[len(p.ids) :] + (made.ids[:-1] if made.ended else made.ids))
            for (p, _, ids), made in zip(starts, roll_outs, strict=True)
        ]
        replies = [
            (text if made.ended else None, p.answer)
            for (p, _, _), made, text in zip(starts, roll_outs, texts, strict=True)
        ]
        labels = self.grader.grade(replies, [problem.opened for problem, _, _ in starts])
        columns = ("completions", "labels", "roll_in_ids", "roll_outs_ids", "failures")
        results: dict[int, dict[str, list[Any]]] = {p.number: {name: [] for name in columns} for p in problems}
        for (problem, _, ids), made, text, label in zip(starts, roll_outs, texts, labels, strict=True):
            result = results[problem.number]
            if isinstance(label, Failure):
                result["failures"].append(label.reason)
            else:
                result["completions"].append(text)
                result["roll_in_ids"].append(ids)
                result["roll_outs_ids"].append(made.ids)
                result["labels"].append(label if label % 1 else int(label))
        return list(results.values())

    def _roll_ins(self, problems: Sequence[Problem]) -> list[list[list[int]]]:
        config = self.config
        if not config.num_roll_ins:
            return [[problem.ids] * config.num_roll_outs for problem in problems]
        roll_ins: list[list[list[int]]] = [[] for _ in problems]
        for turn, policy in enumerate(self.roll_in_policies):
            count = len(range(turn, config.num_roll_ins, len(self.roll_in_policies)))
            requests = [
                Request(p.ids, count, config.reply_limit(p.ids), (config.seed, p.number, _TRACE, turn))
                for p in problems
            ]
            for problem, cuts, traces in zip(problems, roll_ins, policy.generate(requests), strict=True):
                rng = np.random.default_rng([config.seed, problem.number, _CUTS, turn])
                for trace in traces:
                    cuts += [
                        problem.ids + trace.ids[:cut] for cut in cut_points(len(trace.ids), config.num_roll_outs, rng)
                    ]
        return roll_ins


def collect(config: CollectConfig, ranks: Ranks) -> None:
    output = Output(config.output_path, "collect", {"roll_outs_ids", *COLLECTED}, costly=True)
    ranks.on_first(lambda: check_rows_output(output, config.data_path))
    config = ranks.on_first(lambda: within_context(config))
    prompt_format = ranks.first_then_rest(lambda: policy_format(config, config.system_prompt))
    problems = ranks.first_then_rest(lambda: read_problems(config, prompt_format, need_answers=True))
    with ExitStack() as stack:
        grader = Grader(config.grader, config.grader_timeout)
        stack.enter_context(grader.workers)
        policies = ranks.first_then_rest(
            lambda: {
                name: stack.enter_context(open_policy(name, prompt_format, config, ranks.device))
                for name in dict.fromkeys([config.policy, *config.roll_in_policies])
            }
        )
        roll_in_policies = [policies[name] for name in config.roll_in_policies or [config.policy]]
        collector = Collector(config, prompt_format, policies[config.policy], roll_in_policies, grader)
        identity = (
            config.identity,
            grader.identity,
            prompt_format.fingerprint,
            [p.identity for p in (collector.policy, *roll_in_policies)],
        )
        journal = stack.enter_context(open_journal(config.output_path, identity, ranks))

        seen: Counter[float] = Counter()
        failures: list[str] = []

        def describe(results: list[dict[str, list[Any]]]) -> str:
            seen.update(label for result in results for label in result["labels"])
            failures.extend(reason for result in results for reason in result["failures"])
            return _label_mix(seen) + (f", {len(failures):,} not graded" if failures else "")

        batch_size = max(1, config.concurrency // max(1, config.num_roll_ins or config.num_roll_outs))
        overlap = min(policy.overlap for policy in policies.values())
        work_through(problems, journal, collector.solve, describe, batch_size, overlap)
        ranks.wait_for_all()
        ranks.on_first(lambda: _write(output, config, prompt_format, problems, journal))


def _write(
    output: Output, config: CollectConfig, prompt_format: PromptFormat, problems: list[Problem], journal: Journal
) -> None:
    journal.scan()
    kept, labels, failures = [], Counter[float](), []
    for problem in problems:
        result = journal.read(problem.key)
        failures += [f"{problem.place}: {reason}" for reason in result["failures"]]
        if result["labels"] and (CORRECT in result["labels"] or not config.drop_all_failed):
            kept.append(problem)
            labels.update(result["labels"])
    if failures:
        log.warning(f"the grader failed on {len(failures):,} roll-outs, which are left out. The first: {failures[0]}")
    if not kept:
        raise RunError("no problem is left to write: every roll-out has failed, or grading it has")
    record = {
        "tokenizer_fingerprint": prompt_format.vocabulary_fingerprint,
        "prompt_format": json.dumps(prompt_format.record),
    }

    def rows() -> Iterator[Row]:
        for problem in kept:
            result = journal.read(problem.key)
            del result["failures"]
            yield {"prompt": problem.prompt, "answer": problem.answer, **problem.options, **result, **record}

    write_rows(output, rows)
    counts = f"{labels.total():,} roll-outs of {len(kept):,} problems ({len(problems) - len(kept):,} dropped)"
    log.info("Wrote %s: %s; %s", config.output_path, counts, _label_mix(labels))


def _label_mix(labels: Counter[float]) -> str:
    names = {CORRECT: "correct", INCORRECT: "incorrect", UNFINISHED: "unfinished"}
    return ", ".join(f"{labels[label] / max(1, labels.total()):.0%} {name}" for label, name in names.items())
