"""Several scorings' metrics side by side, with a paired bootstrap interval on each difference."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from verifier.evaluation import metrics, selection
from verifier.evaluation.matching import Side
from verifier.evaluation.outcomes import Outcomes
from verifier.evaluation.pairs import Pairs
from verifier.runtime.console import log, printable, show_table


def compare(sides: list[Side], outcomes: Outcomes, left_out: Collection[int], flattered: bool) -> dict[str, Any]:
    """`sides` are aligned, and `outcomes` holds the roll-outs that all have a value for, less those `left_out`.

    `flattered`: a side was trained on some of them, so no difference gets an interval, or a verdict.
    """
    targets, problems = outcomes.targets, outcomes.problems
    scores = [side.values[outcomes.order] for side in sides]
    groups = metrics.by_problem(problems)
    best_of_n = {}
    for n in selection.sizes_to_try([len(group) for group in groups]):
        large = [group for group in groups if len(group) >= n]
        best_of_n[n] = _paired([[selection.best_of_n(x[group], targets[group], n) for group in large] for x in scores])

    notes = []
    for side in sides:
        if lacking := int(np.isnan(np.delete(side.values, list(left_out))).sum()):
            notes.append(f"{side.name} has no value for {lacking:,} roll-outs, which are left out of every side.")
        if side.truncated:
            notes.append(f"{side.name} scored only the start of {side.truncated:,} roll-outs.")
        if not side.probabilities:
            notes.append(f"mse_ratio is not compared, as the scores of {side.name} are not all from 0 to 1.")
    if outcomes.first_errors is not None:
        notes.append("The process F1 is not compared, as its threshold depends on the scale.")
    mse_ratio = None
    if all(side.probabilities for side in sides):
        mse_ratio = _pooled([partial(metrics.mse_ratio, x, targets) for x in scores], problems)
    compared = {
        "auroc_within": _paired([metrics.aurocs_within(x, targets, problems) for x in scores]),
        "auroc_last": _pooled([Pairs(x, targets).auroc for x in scores], problems),
        "mse_ratio": mse_ratio and mse_ratio | {"lower_is_better": True},
    }
    for metric in filter(None, [*compared.values(), *best_of_n.values()]) if flattered else ():
        metric["intervals"] = [None] * len(sides)
    return {"names": [side.name for side in sides], **compared, "best_of_n": best_of_n, "notes": notes}


def _paired(per_problem: list[list[float]]) -> dict[str, Any] | None:
    """From [sides, problems]. Resampling each problem's difference draws the same problems for both sides."""
    table = np.array(per_problem)
    if not table.size:
        return None
    estimates = [selection.estimate(gains.tolist(), _either_way(gains)) for gains in table - table[0]]
    return _metric(table.mean(1).round(12).tolist(), [(x.low, x.high) for x in estimates], table.shape[1])


def _pooled(measures: list[Callable[[np.ndarray], Any]], problems: np.ndarray) -> dict[str, Any] | None:
    """For a metric that is no mean over problems. Each side's measure gives it from the roll-outs' weights."""
    if None in (values := [measure(np.ones(len(problems), int)) for measure in measures]):
        return None
    count, rng = int(problems.max()) + 1, np.random.default_rng(0)
    resamples: list[list[float]] = []
    while len(resamples) < selection.RESAMPLES:
        draws = np.bincount(rng.integers(count, size=count), minlength=count)
        if None not in (resample := [measure(draws[problems]) for measure in measures]):
            resamples.append(resample)
    table = np.array(resamples).T
    intervals = [
        selection.interval(value - values[0], gains, count, _either_way(gains))
        for value, gains in zip(values, table - table[0], strict=True)
    ]
    return _metric(values, intervals, count)


def _either_way(gains: np.ndarray) -> tuple[float, float]:
    """If neither side is better, the largest difference that was seen could as well have had the other sign."""
    largest = float(np.abs(gains).max())
    return -largest, largest


def _metric(values: list[float], intervals: Sequence[Sequence[float]], problems: int) -> dict[str, Any]:
    """One problem resamples only to itself, which would look like certainty, so it gets no interval."""
    return {
        "problems": problems,
        "values": values,
        "differences": [None, *(value - values[0] for value in values[1:])],
        "intervals": [None, *(list(interval) if problems > 1 else None for interval in intervals[1:])],
    }


def comparison_rows(summary: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The metrics to show, by title."""
    comparison = summary["comparison"]
    rows = {"AUROC within": comparison["auroc_within"], "AUROC pooled": comparison["auroc_last"]}
    for n, metric in comparison["best_of_n"].items():
        if n > 1 and (n.bit_count() == 1 or n == summary["headline_n"]):
            rows[f"best of {n}"] = metric
    rows["mse_ratio"] = comparison["mse_ratio"]
    return {title: metric for title, metric in rows.items() if metric}


def difference(metric: dict[str, Any], side: int) -> str:
    interval = metric["intervals"][side]
    return f"{metric['differences'][side]:+.3f}" + (f" ({interval[0]:+.3f}, {interval[1]:+.3f})" if interval else "")


def verdict(metric: dict[str, Any], side: int) -> str:
    low, high = metric["intervals"][side] or (0, 0)
    if metric.get("lower_is_better"):
        low, high = -high, -low
    return "better" if low > 0 else "worse" if high < 0 else "unclear"


def show_comparison(summary: dict[str, Any]) -> None:
    names = summary["comparison"]["names"]
    for side in range(1, len(names)):
        rows = [
            [title, row["values"][0], row["values"][side], difference(row, side), verdict(row, side), row["problems"]]
            for title, row in comparison_rows(summary).items()
        ]
        title = f"#{side + 1} against #1, with paired 95% intervals\n#1: {names[0]}\n#{side + 1}: {names[side]}"
        show_table(printable(title), ["", "#1", f"#{side + 1}", "difference", "", "problems"], rows)
    for note in summary["comparison"]["notes"]:
        log.info(note)
