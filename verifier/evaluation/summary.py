"""The figures of `summary.json`, from a scored file's outcomes."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from verifier.evaluation import metrics, selection
from verifier.evaluation.first_errors import process_figures
from verifier.evaluation.outcomes import Outcomes
from verifier.grading.answer_groups import NO_ANSWER
from verifier.runtime.console import log, show_table

METHODS = {
    "best_of_n": "best by value",
    "weighted_majority": "weighted vote",
    "majority": "majority vote",
    "best_by_length": "length alone",
    "pass_at_n": "pass@N",
}
_NOTES = {
    "without_value": "{:,} roll-outs have no value and are left out.",
    "without_label": "{:,} roll-outs have a null label and are left out.",
    "truncated": "{:,} roll-outs were truncated before scoring.",
    "without_first_error": "{:,} solutions have no labelled first error and are left out of the F1.",
    "without_step_values": "{:,} solutions have a step with no value and are left out of the F1.",
    "graded": "{:,} roll-outs had no label, and math-verify graded them against the gold answer.",
    "not_graded": "{:,} roll-outs are left out, as grading them failed or ran out of time.",
    "answer_failures": "math-verify failed or timed out {:,} times; those answers abstain or are compared as text.",
}


def summarize(outcomes: Outcomes, probabilities: bool = True) -> dict[str, Any]:
    values, correct, problems = outcomes.values, outcomes.correct, outcomes.problems
    groups = metrics.by_problem(problems)
    within = metrics.aurocs_within(values, correct, problems)
    length, length_scores = _length_baseline(outcomes, groups)
    notes = [text.format(outcomes.counts[name]) for name, text in _NOTES.items() if outcomes.counts[name]]

    methods: dict[str, Callable[[np.ndarray, int], float]] = {
        "best_of_n": lambda own, n: selection.best_of_n(values[own], correct[own], n),
        "best_by_length": lambda own, n: selection.best_of_n(length_scores[own], correct[own], n),
        "pass_at_n": lambda own, n: selection.pass_at_n(correct[own], n),
    }
    answers = outcomes.answers
    if (answered := np.mean(answers != NO_ANSWER)) >= 0.5:
        methods["majority"] = lambda own, n: selection.vote(answers[own], np.ones(len(own)), correct[own], n)
        if probabilities:
            methods["weighted_majority"] = lambda own, n: selection.vote(answers[own], values[own], correct[own], n)
    else:
        notes.append(f"The votes are left out: an answer could be extracted from only {answered:.0%} of the roll-outs.")
    sizes = selection.sizes_to_try([len(own) for own in groups])
    curves = {
        name: {n: selection.estimate([method(own, n) for own in groups if len(own) >= n]) for n in sizes}
        for name, method in methods.items()
    }
    if len({len(own) for own in groups}) > 1:
        notes.append("Problems differ in their number of roll-outs; each N uses the problems that have at least N.")

    last, calibration = {}, []
    if probabilities:
        last = metrics.summarize(metrics.logit(values), outcomes.targets)
        calibration = metrics.calibration_sums(values, outcomes.targets).T.tolist()
    else:
        notes.append(
            "The first side's scores are not all from 0 to 1, so what needs probabilities is left out: "
            "calibration, the weighted vote, and the metrics by token and by step."
        )
    buckets = metrics.by_position(outcomes.token_scores, outcomes.targets) if outcomes.token_scores else []
    within_estimate = selection.estimate(within) if within else None
    process = {}
    if outcomes.first_errors is not None:
        process = process_figures(outcomes.first_errors) | {"step_threshold": outcomes.step_threshold}
        if process["process_f1"] is None:
            notes.append("The F1 needs solutions both with and without an error.")
    return {
        **process,
        "n_problems": len(groups),
        "n_rollouts": len(values),
        "n_problems_with_both_outcomes": len(within),
        "auroc_last": metrics.auroc(values, correct),
        "auroc_within": within_estimate and within_estimate.mean,
        "random_pick": curves["pass_at_n"][1].mean,
        **{name: {n: point.mean for n, point in curve.items()} for name, curve in curves.items()},
        "intervals": {
            "auroc_within": within_estimate and [within_estimate.low, within_estimate.high],
            **{name: {n: [point.low, point.high] for n, point in curve.items()} for name, curve in curves.items()},
        },
        "problems_at_n": {n: point.problems for n, point in curves["pass_at_n"].items()},
        "random_pick_at_n": {
            n: float(np.mean([correct[own].mean() for own in groups if len(own) >= n])) for n in sizes
        },
        "headline_n": selection.usual_size([len(own) for own in groups]),
        "last_token": last,
        "calibration": [{"count": int(n), "value": v / n, "correct": t / n} for n, v, t in calibration if n],
        "by_position": [asdict(bucket) for bucket in buckets],
        "length": length,
        "notes": notes,
    }


def _length_baseline(outcomes: Outcomes, groups: list[np.ndarray]) -> tuple[dict[str, Any], np.ndarray]:
    """Length as a score, in whichever direction does better here."""
    lengths, correct = outcomes.lengths, outcomes.correct
    within, pooled = metrics.aurocs_within(lengths, correct, outcomes.problems), metrics.auroc(lengths, correct)
    longer = np.mean(within or [pooled or 0]) > 0.5
    scores = lengths if longer else -lengths
    within = metrics.aurocs_within(scores, correct, outcomes.problems)
    correlations = [r for own in groups if (r := metrics.spearman(outcomes.values[own], lengths[own])) is not None]
    return {
        "unit": outcomes.length_unit,
        "prefers": "longer" if longer else "shorter",
        "auroc_last": metrics.auroc(scores, correct),
        "auroc_within": float(np.mean(within)) if within else None,
        "value_correlation": metrics.spearman(outcomes.values, lengths),
        "value_correlation_within": float(np.mean(correlations)) if correlations else None,
    }, scores


def show_summary(summary: dict[str, Any]) -> None:
    length, intervals = summary["length"], summary["intervals"]
    if summary["by_position"]:
        rows = [[f"{b['start']}-{b['stop']}", b["tokens"], b["figures"]["auroc"]] for b in summary["by_position"]]
        show_table("AUROC by position", ["position", "tokens", "AUROC"], rows)
    show_table(
        f"Ranking {summary['n_rollouts']:,} roll-outs of {summary['n_problems']:,} problems",
        ["", "value", f"length alone ({length['prefers']})"],
        [
            ["AUROC, last token", summary["auroc_last"], length["auroc_last"]],
            [
                "AUROC, within problems",
                with_interval(summary["auroc_within"], intervals["auroc_within"]),
                length["auroc_within"],
            ],
            ["correlation with length", length["value_correlation"]],
        ],
    )
    headline = summary["headline_n"]
    sizes = [n for n in summary["best_of_n"] if n.bit_count() == 1 and n < headline] + [headline]
    sizes = sizes[1:][-3:] or sizes
    rows = [
        [title, *(with_interval(summary[name][n], intervals[name][n]) for n in sizes)]
        for name, title in METHODS.items()
        if name in summary
    ]
    for title, name in (("random pick", "random_pick_at_n"), ("problems", "problems_at_n")):
        rows.append([title, *(summary[name][n] for n in sizes)])
    title = "Accuracy when choosing among N, with 95% intervals"
    show_table(title, ["", *(f"N = {n}" for n in sizes)], rows)
    if "process_f1" in summary:
        rows = [
            ["accuracy, with an error", summary["process_accuracy_with_error"], summary["n_with_error"]],
            ["accuracy, without an error", summary["process_accuracy_without_error"], summary["n_without_error"]],
            ["process F1", summary["process_f1"], summary["n_with_error"] + summary["n_without_error"]],
        ]
        title = f"Finding the first wrong step, as the first valued under {summary['step_threshold']:g}"
        show_table(title, ["", "value", "solutions"], rows)
    for note in summary["notes"]:
        log.info(note)


def with_interval(mean: float | None, interval: list[float]) -> str:
    return "-" if mean is None else f"{mean:.3f} ({interval[0]:.2f}, {interval[1]:.2f})"
