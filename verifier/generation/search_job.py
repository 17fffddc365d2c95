"""A search job: beam search and its plain baseline on each problem, graded, and the metrics that compare them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from verifier.data.io.outputs import Output, check_not_input
from verifier.data.io.writers import check_rows_output, write_rows
from verifier.data.labels import success
from verifier.data.reasoning import after_reasoning
from verifier.data.render.prompt_format import PromptFormat
from verifier.evaluation import selection
from verifier.evaluation.summary import with_interval
from verifier.generation.beam_search import Beam, beam_search, stopping_point
from verifier.generation.config import SearchConfig
from verifier.generation.policies.base import Policy, Request
from verifier.generation.policies.loading import open_policy, within_context
from verifier.generation.problems import Problem, read_problems, work_through
from verifier.grading.answer_groups import NO_ANSWER, AnswerGroups
from verifier.grading.grader_pool import Grader
from verifier.inference.config import ScorerConfig
from verifier.inference.engine import load_on_every_rank
from verifier.inference.scorer import Scorer
from verifier.runtime.console import log, show_table
from verifier.runtime.errors import UserError
from verifier.runtime.files import as_json
from verifier.runtime.journal import Journal, open_journal
from verifier.runtime.ranks import Ranks
from verifier.runtime.workers import Failure

_METHODS = {
    "best_of_n": "search, best by value",
    "weighted_majority": "search, weighted vote",
    "majority": "plain majority vote",
}


@dataclass(frozen=True)
class Graded:
    """One problem's final beams, or its plain samples."""

    beams: list[Beam]
    texts: list[str]
    labels: list[float | Failure] | None
    answers: np.ndarray

    @property
    def correct(self) -> np.ndarray | None:
        if self.labels is None or any(isinstance(label, Failure) for label in self.labels):
            return None
        return success(np.array(self.labels)) >= 0.5


@dataclass(frozen=True)
class Searcher:
    config: SearchConfig
    prompt_format: PromptFormat
    policy: Policy
    scorer: Scorer
    grader: Grader

    def solve(self, problems: Sequence[Problem]) -> list[dict[str, Any]]:
        config, count = self.config, self.config.num_trees
        trees = beam_search(problems, self.policy, self.scorer, config)
        forests = [trees[start : start + count] for start in range(0, len(trees), count)]
        found = self._grade(problems, [[beam for tree in forest for beam in tree.beams] for forest in forests])
        results = [
            _search_result(graded, sum(t.generated for t in forest))
            for graded, forest in zip(found, forests, strict=True)
        ]
        if config.baseline and problems[0].answer is not None:
            requests = [
                Request(
                    p.ids, config.num_blocks, config.reply_limit(p.ids, p.reference_length), (config.seed, p.number)
                )
                for p in problems
            ]
            samples = [[Beam(made.ids, ended=made.ended) for made in group] for group in self.policy.generate(requests)]
            for problem, result, plain in zip(problems, results, self._grade(problems, samples), strict=True):
                result["failures"] += _failures(plain)
                result["metrics"] |= self._baseline_metrics(problem, plain)
        return results

    def _grade(self, problems: Sequence[Problem], beams: list[list[Beam]]) -> list[Graded]:
        texts = [
            [self.prompt_format.decode(beam.ids[:-1] if beam.ended else beam.ids) for beam in group] for group in beams
        ]
        replies = [
            (text if beam.ended else None, problem.answer)
            for problem, group, group_texts in zip(problems, beams, texts, strict=True)
            for beam, text in zip(group, group_texts, strict=True)
        ]
        opened = [problem.opened for problem, group in zip(problems, beams, strict=True) for _ in group]
        labels = iter(self.grader.grade(replies, opened)) if problems[0].answer is not None else None
        answer_groups, finished = AnswerGroups(self.grader.workers), [text for text, _ in replies]
        exact = self.config.grader == "exact"
        as_written = (after_reasoning(text or "", begun) or None for text, begun in zip(finished, opened, strict=True))
        found = as_written if exact else iter(answer_groups.extract(finished, opened))
        numbers = answer_groups.number([[next(found) for _ in group] for group in beams], by_meaning=not exact)
        return [
            Graded(group, group_texts, [next(labels) for _ in group] if labels else None, answers)
            for group, group_texts, answers in zip(beams, texts, numbers, strict=True)
        ]

    def _baseline_metrics(self, problem: Problem, plain: Graded) -> dict[str, float]:
        lengths = np.array([len(beam.ids) for beam in plain.beams])
        metrics: dict[str, float] = {"plain_tokens": int(lengths.sum())}
        if (correct := plain.correct) is None:
            return metrics
        metrics["majority"] = selection.vote(plain.answers, np.ones(len(correct)), correct, len(correct))
        if self.config.stop_below is not None:
            # The rule looks only backwards, so on whole roll-outs it shows exactly what stopping saves and loses.
            prompts, references = [problem.ids] * len(lengths), [problem.reference] * len(lengths)
            values = self.scorer.token_values(prompts, [beam.ids for beam in plain.beams], references=references)
            stops = np.array(
                [stopping_point(row or (), self.config) or n for row, n in zip(values, lengths, strict=True)]
            )
            metrics["stop_tokens_saved"] = int((lengths - stops).sum())
            metrics["stop_correct_lost"] = int((correct & (stops < lengths)).sum())
            metrics["plain_correct"] = int(correct.sum())
        return metrics


def search(config: SearchConfig, ranks: Ranks) -> dict[str, Any]:
    rows_file = Output(config.output_path, "search", ["completions", "stopped", "best", "voted"], costly=True)
    summary_file = Output(config.summary_path, "search", ['"n_problems"', '"grader_failures"'], costly=True)
    check_not_input(config.data_path, summary_file.path)
    check_rows_output(rows_file, config.data_path)
    summary_file.check()
    config = ranks.on_first(lambda: within_context(config))
    options = ScorerConfig(
        tokenizer_path=config.tokenizer_path,
        max_length=config.max_length,
        calibrated=config.calibrated,
        prompt_suffix=config.prompt_suffix,
        chat_template=config.chat_template,
        chat_template_kwargs=config.chat_template_kwargs,
    )
    encoder, engine = load_on_every_rank(config.model_path, options, ranks, config.cache_gib)
    if warning := encoder.record.warning("a search"):
        log.warning("%s", warning)
    if (prompt_format := encoder.prompt_format) is None:
        raise UserError(f"{config.model_path} has no tokenizer: pass --tokenizer-path")
    key = encoder.record.reference_key
    problems = ranks.first_then_rest(
        lambda: read_problems(config, prompt_format, need_answers=False, reference_key=key)
    )
    with ExitStack() as stack:
        grader = Grader(config.grader, config.grader_timeout)
        stack.enter_context(grader.workers)
        policy = ranks.first_then_rest(
            lambda: stack.enter_context(open_policy(config.policy, prompt_format, config, ranks.device))
        )
        searcher = Searcher(config, prompt_format, policy, Scorer(encoder, engine), grader)
        identity = config.identity, prompt_format.fingerprint, policy.identity, engine.weights, grader.identity
        journal = stack.enter_context(open_journal(config.output_path, identity, ranks))
        seen: list[float] = []

        def describe(results: list[dict[str, Any]]) -> str:
            seen.extend(result["metrics"]["best_of_n"] for result in results if "best_of_n" in result["metrics"])
            return f"{np.mean(seen):.0%} correct" if seen else ""

        batch_size = max(1, config.concurrency // config.num_blocks)
        work_through(problems, journal, searcher.solve, describe, batch_size, policy.overlap)
        ranks.wait_for_all()
        return ranks.on_first(lambda: _write(rows_file, summary_file, config, problems, journal))


def _failures(graded: Graded) -> list[str]:
    return [label.reason for label in graded.labels or () if isinstance(label, Failure)]


def _search_result(found: Graded, generated: int) -> dict[str, Any]:
    values = np.array([beam.value for beam in found.beams])
    ranking = values + [beam.ended for beam in found.beams]  # Any beam that has ended beats any that has not.
    votes = [values[found.answers == answer].sum() if answer != NO_ANSWER else -1 for answer in found.answers]
    row = {
        "completions": found.texts,
        "value": values.tolist(),
        "finished": [beam.ended for beam in found.beams],
        "stopped": [beam.stopped for beam in found.beams],
        "best": int(ranking.argmax()),
        "voted": int(np.lexsort((ranking, votes))[-1]),
    }
    if found.labels is not None:
        row["labels"] = [None if isinstance(x, Failure) else x if x % 1 else int(x) for x in found.labels]
    metrics: dict[str, float] = {"search_tokens": generated}
    if (correct := found.correct) is not None:
        metrics |= {"best_of_n": float(correct[row["best"]]), "weighted_majority": float(correct[row["voted"]])}
    return {"row": row, "metrics": metrics, "failures": _failures(found)}


def _write(
    rows_file: Output, summary_file: Output, config: SearchConfig, problems: list[Problem], journal: Journal
) -> dict[str, Any]:
    journal.scan()
    write_rows(
        rows_file,
        lambda: ({"prompt": p.prompt, "answer": p.answer, **p.options, **journal.read(p.key)["row"]} for p in problems),
    )
    metrics, failures = [], []
    for problem in problems:
        result = journal.read(problem.key)
        failures += [f"{problem.place}: {reason}" for reason in result["failures"]]
        metrics += [] if result["failures"] else [result["metrics"]]
    if failures:
        log.warning(f"the grader failed {len(failures):,} times; the metrics omit those problems. First: {failures[0]}")
    summary = _summarize(metrics) | {"grader_failures": len(failures)}
    with summary_file.writing() as draft:
        draft.write_text(as_json(summary))
    _show(summary, config)
    log.info("Wrote %s and %s", config.output_path, config.summary_path.name)
    return summary


def _summarize(metrics: list[dict[str, float]]) -> dict[str, Any]:
    columns = {name: np.array([row[name] for row in metrics]) for name in (metrics[0] if metrics else ())}
    summary: dict[str, Any] = {"n_problems": len(metrics), "intervals": {}}
    accuracies = {name: columns.pop(name) for name in _METHODS if name in columns}
    if "majority" in accuracies:
        accuracies |= {
            f"{name}_gain": accuracies[name] - accuracies["majority"] for name in ("best_of_n", "weighted_majority")
        }
    for name, per_problem in accuracies.items():
        bounds = (-1, 1) if name.endswith("_gain") else (0, 1)
        summary[name], *summary["intervals"][name], _ = selection.estimate(per_problem.tolist(), bounds)
    return summary | {name: int(counts.sum()) for name, counts in columns.items()}


def _show(summary: dict[str, Any], config: SearchConfig) -> None:
    def cell(name: str) -> str | None:
        return with_interval(summary[name], summary["intervals"][name]) if name in summary else None

    rows = [
        [title, cell(name), cell(f"{name}_gain"), summary["plain_tokens" if name == "majority" else "search_tokens"]]
        for name, title in _METHODS.items()
        if name in summary
    ]
    if rows:
        title = f"Search on {summary['n_problems']:,} problems at N = {config.num_blocks}, with 95% intervals"
        show_table(title, ["", "accuracy", "gain on the vote", "tokens"], rows)
    if "stop_tokens_saved" in summary:
        log.info(
            f"On the plain roll-outs, stopping below {config.stop_below} saves {summary['stop_tokens_saved']:,} of "
            f"{summary['plain_tokens']:,} tokens, and loses {summary['stop_correct_lost']:,} of "
            f"{summary['plain_correct']:,} correct roll-outs."
        )
