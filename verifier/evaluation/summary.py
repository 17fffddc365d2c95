"""The metrics of `summary.json`, from a scored file's outcomes."""

from dataclasses import asdict
from typing import Any

import numpy as np

from verifier.evaluation import metrics, selection
from verifier.evaluation.first_errors import process_metrics
from verifier.evaluation.outcomes import Outcomes
from verifier.evaluation.votes import why_no_votes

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
    "graded": "{:,} roll-outs had no label, and were graded against the gold answer.",
    "not_graded": "{:,} roll-outs are left out, as grading them failed or ran out of time.",
    "answer_failures": "Reading answers failed or timed out {:,} times; those abstain or are compared as text.",
}


def summarize(outcomes: Outcomes, probabilities: bool = True, flattered: bool = False) -> dict[str, Any]:
    """`flattered`: the model was trained on some of these problems, so doing well on them shows nothing."""
    values, targets, problems = outcomes.values, outcomes.targets, outcomes.problems
    groups = metrics.by_problem(problems)
    within = metrics.aurocs_within(values, targets, problems)
    length, length_scores = _length_baseline(outcomes, groups)
    notes = [text.format(outcomes.counts[name]) for name, text in _NOTES.items() if outcomes.counts[name]]
    if (targets % 1).any():
        notes.append("Some labels are fractions, so an accuracy is a mean label, and pass@N is the best label of N.")

    scores = {"best_of_n": values, "best_by_length": length_scores, "pass_at_n": targets}
    weights = {"majority": np.ones(len(values))} | ({"weighted_majority": values} if probabilities else {})
    if reason := why_no_votes(outcomes.answers, outcomes.marked, targets, problems):
        notes.append(f"The votes are left out: {reason}.")
        weights = {}

    def accuracy(method: str, group: np.ndarray, n: int) -> float:
        if method in scores:
            return selection.best_of_n(scores[method][group], targets[group], n)
        return selection.vote(outcomes.answers[group], weights[method][group], targets[group], n)

    sizes = selection.sizes_to_try([len(group) for group in groups])
    curves = {
        name: {n: selection.estimate([accuracy(name, group, n) for group in groups if len(group) >= n]) for n in sizes}
        for name in scores | weights
    }
    among_all = {name: [accuracy(name, group, len(group)) for group in groups] for name in curves}
    if len({len(group) for group in groups}) > 1:
        notes.append(
            "Problems differ in their number of roll-outs; each N uses the problems that have at least N, "
            'which may be easier or harder than the rest. N = "all" uses every roll-out of every problem.'
        )

    last, calibration = {}, []
    if probabilities:
        last = metrics.summarize(metrics.logit(values), targets)
        calibration = metrics.calibration_sums(values, targets).T.tolist()
    else:
        notes.append(
            "The first side's scores are not all from 0 to 1, so what needs probabilities is left out: "
            "calibration, mse_ratio, the weighted vote, and all by token, step or turn."
        )
    buckets = metrics.by_position(outcomes.token_scores, targets) if outcomes.token_scores else []
    within_estimate = selection.estimate(within) if within else None
    gains = np.subtract(within, metrics.aurocs_within(length_scores, targets, problems))
    over_length = selection.estimate(gains.tolist(), bounds=(-1, 1)) if within else None
    process = {}
    if outcomes.first_errors is not None:
        process = process_metrics(outcomes.first_errors) | {"step_threshold": outcomes.step_threshold}
        if process["process_f1"] is None:
            notes.append("The F1 needs solutions both with and without an error.")
    return {
        "verdict": _verdict(within_estimate, None if flattered else over_length),
        "includes_trained": flattered,
        **process,
        "n_problems": len(groups),
        "n_rollouts": len(values),
        "n_problems_with_both_outcomes": len(within),
        "auroc_last": metrics.auroc(values, targets),
        "auroc_within": within_estimate and within_estimate.mean,
        "mse_ratio": metrics.mse_ratio(values, targets) if probabilities else None,
        "random_pick": curves["pass_at_n"][1].mean,
        **{name: {n: point.mean for n, point in curve.items()} for name, curve in curves.items()},
        "intervals": {
            "auroc_within": within_estimate and [within_estimate.low, within_estimate.high],
            "gain_over_length": over_length and [over_length.low, over_length.high],
            **{name: {n: [point.low, point.high] for n, point in curve.items()} for name, curve in curves.items()},
        },
        "problems_at_n": {n: point.problems for n, point in curves["pass_at_n"].items()},
        "random_pick_at_n": {
            n: float(np.mean([targets[group].mean() for group in groups if len(group) >= n])) for n in sizes
        },
        "headline_n": selection.usual_size([len(group) for group in groups]),
        "among_all": _among_all(among_all, [targets[group].mean() for group in groups]),
        "last_token": last,
        "calibration": [{"count": int(n), "value": v / n, "correct": t / n} for n, v, t in calibration if n],
        "by_position": [asdict(bucket) for bucket in buckets],
        "length": length,
        "notes": notes,
    }


def _among_all(accuracies: dict[str, list[float]], at_random: list[float]) -> dict[str, Any]:
    """Choosing among all of each problem's roll-outs, so that no problem is left out for having fewer."""
    estimates = {name: selection.estimate(each) for name, each in accuracies.items()}
    gains = np.subtract(accuracies["best_of_n"], at_random)
    estimates["gain_over_random"] = selection.estimate(gains.tolist(), bounds=(-1, 1))
    return {
        **{name: estimate.mean for name, estimate in estimates.items()},
        "intervals": {name: [estimate.low, estimate.high] for name, estimate in estimates.items()},
    }


def _verdict(within: selection.Estimate | None, over_length: selection.Estimate | None) -> str:
    if within and over_length and within.low > 0.5 and over_length.low > 0:
        return "better"
    return "worse" if within and within.high < 0.5 else "unclear"


def _length_baseline(outcomes: Outcomes, groups: list[np.ndarray]) -> tuple[dict[str, Any], np.ndarray]:
    """Length as a score, in whichever direction does better here."""
    lengths, targets = outcomes.lengths, outcomes.targets
    within, pooled = metrics.aurocs_within(lengths, targets, outcomes.problems), metrics.auroc(lengths, targets)
    longer = np.mean(within or [pooled or 0]) > 0.5
    scores = lengths if longer else -lengths
    within = metrics.aurocs_within(scores, targets, outcomes.problems)
    correlations = [
        r for group in groups if (r := metrics.spearman(outcomes.values[group], lengths[group])) is not None
    ]
    return {
        "unit": outcomes.length_unit,
        "prefers": "longer" if longer else "shorter",
        "auroc_last": metrics.auroc(scores, targets),
        "auroc_within": float(np.mean(within)) if within else None,
        "value_correlation": metrics.spearman(outcomes.values, lengths),
        "value_correlation_within": float(np.mean(correlations)) if correlations else None,
    }, scores


def groups_differ(summary: dict[str, Any]) -> bool:
    return len(set(summary["problems_at_n"].values())) > 1


def with_interval(mean: float | None, interval: list[float]) -> str:
    return "-" if mean is None else f"{mean:.3f} ({interval[0]:.2f}, {interval[1]:.2f})"
