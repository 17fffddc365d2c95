"""A search job: beam search and its plain baseline on each problem, graded, and the metrics that compare them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from verifier.data.io.outputs import OutputFile, check_not_input
from verifier.data.io.writers import check_rows_output, write_rows
from verifier.data.labels import success
from verifier.data.reasoning import after_reasoning
from verifier.data.render.config import FORMAT
from verifier.evaluation import selection
from verifier.evaluation.summary import with_interval
from verifier.evaluation.votes import answer_weights
from verifier.generation.beam_search import Beam, beam_search, stopping_point
from verifier.generation.config import SearchConfig
from verifier.generation.job import GenerationJob, Graded, Result, open_job
from verifier.generation.policies.base import Continuation, Request
from verifier.generation.policies.loading import within_context
from verifier.generation.problems import Problem, read_problems
from verifier.grading.answer_groups import AnswerGroups
from verifier.inference.config import ScorerConfig
from verifier.inference.engine import load_on_every_rank
from verifier.inference.scorer import Scorer
from verifier.runtime.console import log, show_table
from verifier.runtime.errors import UserError
from verifier.runtime.files import as_json
from verifier.runtime.ranks import Ranks

_METHODS = {
    "best_of_n": "search, best by value",
    "weighted_majority": "search, weighted vote",
    "majority": "plain majority vote",
}


@dataclass(frozen=True)
class Searcher:
    config: SearchConfig
    job: GenerationJob
    scorer: Scorer

    def solve(self, problems: Sequence[Problem]) -> list[Result]:
        config, (policy,) = self.config, self.job.policies
        trees = beam_search(problems, policy, self.scorer, config)
        forests = [trees[start : start + config.num_trees] for start in range(0, len(trees), config.num_trees)]
        beams = [[beam for tree in forest for beam in tree.beams] for forest in forests]
        graded = self.job.grade(problems, [[Continuation(beam.ids, beam.ended) for beam in each] for each in beams])
        generated = [sum(tree.generated for tree in forest) for forest in forests]
        results = list(map(self._result, problems, beams, graded, generated))
        if config.baseline and problems[0].answer is not None:
            requests = [Request(p.ids, config.num_blocks, p.reply_limit, (config.seed, p.number)) for p in problems]
            samples = policy.generate(requests)
            for i, plain in enumerate(self.job.grade(problems, samples)):
                results[i]["failures"] += plain.failures
                results[i]["metrics"] |= self._baseline_metrics(problems[i], samples[i], plain)
        return results

    def _result(self, problem: Problem, beams: list[Beam], graded: Graded, generated: int) -> Result:
        values, ended = np.array([beam.value for beam in beams]), [beam.ended for beam in beams]
        ranking = values + ended  # Any beam that has ended beats any that has not.
        votes = answer_weights(self._answers(problem, graded.texts, ended), values)
        row: dict[str, Any] = {
            "completions": graded.texts,
            "value": values.tolist(),
            "finished": ended,
            "stopped": [beam.stopped for beam in beams],
            "best": int(ranking.argmax()),
            "voted": int(np.lexsort((ranking, votes))[-1]),
        }
        metrics: dict[str, float] = {"search_tokens": generated}
        if graded.labels:
            row["labels"] = graded.labels
        if graded.labels and not graded.failures:
            correct = _is_correct(graded)
            metrics |= {"best_of_n": float(correct[row["best"]]), "weighted_majority": float(correct[row["voted"]])}
        return {"row": row, "metrics": metrics, "failures": graded.failures}

    def _answers(self, problem: Problem, texts: list[str], ended: list[bool]) -> np.ndarray:
        """Numbers that are equal where the answers are. A reply that has not ended has none."""
        groups = AnswerGroups(self.job.grader.workers)
        texts = [text if has_ended else "" for text, has_ended in zip(texts, ended, strict=True)]
        if self.config.grader == "exact":
            return groups.number([[after_reasoning(x, problem.opened) or None for x in texts]], by_meaning=False)[0]
        return groups.number([groups.extract(texts, [problem.opened] * len(texts))])[0]

    def _baseline_metrics(self, problem: Problem, samples: list[Continuation], graded: Graded) -> dict[str, float]:
        if graded.failures:
            return {}
        lengths, correct = np.array([len(sample.ids) for sample in samples]), _is_correct(graded)
        answers = self._answers(problem, graded.texts, [sample.ended for sample in samples])
        majority = selection.vote(answers, np.ones(len(samples)), correct, len(samples))
        metrics = {"plain_tokens": int(lengths.sum()), "majority": majority}
        if self.config.stop_below is not None:
            # The rule looks only backwards, so on complete roll-outs it shows exactly what stopping saves and loses.
            prompts, references = [problem.ids] * len(samples), [problem.reference] * len(samples)
            values = self.scorer.token_values(prompts, [sample.ids for sample in samples], references=references)
            stops = np.array(
                [stopping_point(row or (), self.config) or n for row, n in zip(values, lengths, strict=True)]
            )
            metrics["stop_tokens_saved"] = int((lengths - stops).sum())
            metrics["stop_correct_lost"] = int((correct & (stops < lengths)).sum())
            metrics["plain_correct"] = int(correct.sum())
        return metrics

    def write(self, rows_file: OutputFile, summary_file: OutputFile) -> None:
        write_rows(rows_file, lambda: (problem.columns | result["row"] for problem, result in self.job.results()))
        summary = _summarize([result["metrics"] for _, result in self.job.results() if not result["failures"]])
        summary["grader_failures"] = self.job.report_failures("whose problems the metrics omit")
        with summary_file.writing() as draft:
            draft.write_text(as_json(summary))
        _show(summary, self.config)
        log.info("Wrote %s and %s", rows_file.path, summary_file.path.name)


def search(config: SearchConfig, ranks: Ranks) -> None:
    rows_file = OutputFile(config.output_path, "search", ["completions", "stopped", "best", "voted"], costly=True)
    summary_file = OutputFile(config.summary_path, "search", ['"n_problems"', '"grader_failures"'], costly=True)
    check_not_input(config.data_path, summary_file.path)
    check_rows_output(rows_file, config.data_path)
    summary_file.check()
    config = ranks.on_first(lambda: within_context(config))
    options = ScorerConfig.of(**{x: getattr(config, x) for x in ("max_length", "calibrated", *config.marked(FORMAT))})
    encoder, engine = load_on_every_rank(config.model_path, options, ranks, config.cache_gib)
    if warning := encoder.record.warning("a search"):
        log.warning("%s", warning)
    if (prompt_format := encoder.prompt_format) is None:
        raise UserError(f"{config.model_path} has no tokenizer: pass --tokenizer-path")
    key = encoder.record.reference_key
    problems = ranks.first_then_rest(lambda: read_problems(config, prompt_format, reference_key=key))
    seen: list[float] = []

    def describe(results: list[Result]) -> str:
        seen.extend(result["metrics"]["best_of_n"] for result in results if "best_of_n" in result["metrics"])
        return f"{np.mean(seen):.0%} correct" if seen else ""

    with open_job(config, problems, prompt_format, [config.policy], ranks, engine.weights) as job:
        searcher = Searcher(config, job, Scorer(encoder, engine))
        batch_size = max(1, config.concurrency // config.num_blocks)
        job.run(searcher.solve, describe, batch_size, lambda: searcher.write(rows_file, summary_file))


def _is_correct(graded: Graded) -> np.ndarray:
    return success(np.array(graded.labels)) >= 0.5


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
