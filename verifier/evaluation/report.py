"""`report.html`: one file with no scripts and nothing to fetch. Users' text goes through Jinja's escaping."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2

from verifier.evaluation import audit_costs
from verifier.evaluation.comparison import comparison_rows, difference, verdict
from verifier.evaluation.excerpts import choose_excerpts
from verifier.evaluation.metrics import calibration_bin
from verifier.evaluation.outcomes import Outcomes
from verifier.evaluation.printout import mse_ratio_warning, verdict_sentences
from verifier.evaluation.scored_file import ScoredRollOut
from verifier.evaluation.summary import METHODS, groups_differ, with_interval

_COLOURS = dict(zip(METHODS, ["#1769c2", "#00917c", "#d9730d", "#a0549e", "#777"], strict=True))
_MIN_BIN_COUNT, _MIN_BIN_FRACTION = 20, 0.005
"""A calibration bin with fewer roll-outs is a dot beside the line."""


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    points: list[tuple[float, float]]
    """In the unit square."""
    band: Sequence[tuple[float, float]] = ()
    dashed: bool = False
    radii: Sequence[float] = ()
    segments: list[list[tuple[float, float]]] | None = None
    """The parts of the line that are drawn, if not all."""


@dataclass(frozen=True)
class Chart:
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_range: tuple[float, float]
    lines: list[Line]


def write_report(
    path: Path, title: str, summary: dict[str, Any], outcomes: Outcomes, roll_outs: Iterator[ScoredRollOut]
) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("verifier.evaluation", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["decimals"] = lambda number: "-" if number is None else f"{number:.3f}"
    probabilities = bool(summary["calibration"])
    page = environment.get_template("report.html").generate(
        title=title,
        summary=summary,
        verdict_sentences=verdict_sentences(summary),
        warning=mse_ratio_warning(summary),
        audit=audit_costs,
        methods={name: text for name, text in METHODS.items() if name in summary},
        with_interval=with_interval,
        among_all=summary["among_all"] if groups_differ(summary) else None,
        compared=comparison_rows(summary) if "comparison" in summary else None,
        difference=difference,
        verdict=verdict,
        selection=_selection_chart(summary),
        position=_position_chart(summary["by_position"]) if summary["by_position"] else None,
        calibration=_calibration_chart(summary["calibration"]) if probabilities else None,
        excerpts=choose_excerpts(outcomes, roll_outs, probabilities),
    )
    with path.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(page)


def _selection_chart(summary: dict[str, Any]) -> Chart:
    sizes = list(summary["best_of_n"])
    x = {n: math.log2(n) / math.log2(max(2, sizes[-1])) for n in sizes}
    lines = [Line("random pick", "#222", [(x[n], summary["random_pick_at_n"][n]) for n in sizes], dashed=True)]
    for name in filter(summary.__contains__, METHODS):
        low, high = ([(x[n], summary["intervals"][name][n][side]) for n in sizes] for side in (0, 1))
        lines.append(Line(METHODS[name], _COLOURS[name], [(x[n], summary[name][n]) for n in sizes], low + high[::-1]))
    ticks = [(x[n], str(n)) for n in sizes if n.bit_count() == 1 or n == sizes[-1]]
    return Chart("roll-outs to choose among, N", ticks, _y_range(lines), lines)


def _position_chart(buckets: list[dict[str, Any]]) -> Chart:
    x = [(i + 0.5) / len(buckets) for i in range(len(buckets))]
    lines = [
        Line("chance", "#222", [(0, 0.5), (1, 0.5)], dashed=True),
        Line("AUROC", _COLOURS["best_of_n"], [(at, b["metrics"]["auroc"]) for at, b in zip(x, buckets, strict=True)]),
    ]
    ticks = [(at, f"{b['start']}+") for at, b in zip(x, buckets, strict=True)]
    return Chart("tokens into the roll-out", ticks, _y_range(lines), lines)


def _calibration_chart(bins: list[dict[str, float]]) -> Chart:
    radii = [1.5 + 6 * math.sqrt(b["count"] / max(other["count"] for other in bins)) for b in bins]
    enough = max(_MIN_BIN_COUNT, _MIN_BIN_FRACTION * sum(b["count"] for b in bins))
    points = [(b["value"], b["correct"]) for b in bins]
    full = {int(calibration_bin(b["value"])): (b["value"], b["correct"]) for b in bins if b["count"] >= enough}
    segments = [[full[left], full[right]] for left, right in pairwise(full) if right - left == 1]
    lines = [
        Line("perfect", "#222", [(0, 0), (1, 1)], dashed=True),
        Line("mean label", _COLOURS["best_of_n"], points, radii=radii, segments=segments),
    ]
    return Chart("value at the last token", [(i / 4, f"{i / 4:g}") for i in range(5)], (0, 1), lines)


def _y_range(lines: list[Line]) -> tuple[float, float]:
    """Whole fifths that hold every line."""
    heights = [y for line in lines for _, y in [*line.points, *line.band]]
    low = min(math.floor(min(heights) * 5), 4)
    return low / 5, max(math.ceil(max(heights) * 5), low + 1) / 5
