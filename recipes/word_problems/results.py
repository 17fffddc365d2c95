"""The comparison of rewards, as a table and a picture."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import ttest_rel

RunName = Literal["judge", "audited", "dense", "alone", "no-reference", "constant", "stopped"]
TITLES: dict[RunName, str] = {
    "judge": "the judge on all",
    "audited": "the verifier, audited",
    "dense": "dense credit, audited",
    "alone": "the verifier alone",
    "no-reference": "a verifier with no reference, audited",
    "constant": "a constant, audited as often",
    "stopped": "the judge on all, stopped early",
}
COLOURS = dict(zip(TITLES, ["#222222", "#0072b2", "#56b4e9", "#009e73", "#cc79a7", "#d55e00", "#999999"], strict=True))
WINDOW = 5
"""Steps in a point of the curves."""


class Result(NamedTuple):
    held_out: float
    """The accuracy after the last step."""
    accuracy: list[float]
    """Of each step's roll-outs."""
    verdicts: list[float]
    """That each step's reward asked for."""

    @property
    def total_verdicts(self) -> int:
        return round(sum(self.verdicts))


def table(results: dict[RunName, list[Result]], start: float, training_labels: dict[str, int]) -> str:
    """In Markdown. Each list of results has the same seeds, in the same order."""
    accuracies = {name: np.array([run.held_out for run in runs]) for name, runs in results.items()}
    full_gain = accuracies["judge"].mean() - start if "judge" in results else 0
    rows = [
        ["reward", "accuracy", "of judging all's gain", "verdicts", "training labels", "lead over the constant"],
        ["none: before GRPO", f"{start:.1%}", "", "", "", ""],
    ]
    for name, runs in results.items():
        found = accuracies[name]
        seeds = f" ({', '.join(f'{100 * x:.1f}' for x in found)})" if len(runs) > 1 else ""
        gain = f"{(found.mean() - start) / full_gain:.0%}" if full_gain > 0 else ""
        verdicts = np.mean([run.total_verdicts for run in runs])
        lead = paired_lead(found, accuracies["constant"]) if "constant" in results and name != "constant" else ""
        labels = training_labels.get(name, 0)
        rows.append([TITLES[name], f"{found.mean():.1%}{seeds}", gain, f"{verdicts:,.0f}", f"{labels:,}", lead])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def paired_lead(accuracies: np.ndarray, baseline: np.ndarray) -> str:
    """In points, with Student's 95% interval over the seeds."""
    lead = f"{100 * (accuracies - baseline).mean():+.1f}"
    if len(baseline) == 1:
        return lead
    low, high = ttest_rel(accuracies, baseline).confidence_interval()
    return f"{lead} ({100 * low:+.1f}, {100 * high:+.1f})"


def draw(path: Path, results: dict[RunName, list[Result]], start: float) -> None:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    curves, bars = figure.subplots(1, 2)
    for row, (name, runs) in enumerate(results.items()):
        if name != "stopped":  # Its curve is the start of the judge's.
            accuracy = 100 * np.mean([run.accuracy for run in runs], 0)
            steps = np.arange(1, len(accuracy) + 1)
            curves.plot(steps, [accuracy[max(0, step - WINDOW) : step].mean() for step in steps], color=COLOURS[name])
        held_out = [100 * run.held_out for run in runs]
        verdicts = np.mean([run.total_verdicts for run in runs])
        bars.barh(f"{TITLES[name]}\n{verdicts:,.0f} verdicts", np.mean(held_out), color=COLOURS[name])
        bars.plot(held_out, [row] * len(runs), "o", color="white", markeredgecolor="black", markersize=4)
        bars.text(max(held_out) + 2, row, f"{np.mean(held_out):.0f}%", va="center")
    curves.set(title="Training roll-outs", xlabel="GRPO step", ylabel=f"% correct, last {WINDOW} steps", ylim=(0, 100))
    bars.axvline(100 * start, color="#888888", linestyle=":")
    bars.set(title="Held-out problems", xlabel="% correct (a dot for each seed; dotted: before GRPO)", xlim=(0, 105))
    bars.invert_yaxis()
    for axes in (curves, bars):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
