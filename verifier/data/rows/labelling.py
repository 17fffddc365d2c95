"""The labels of a row's roll-outs, and the checks on them that need every row."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from verifier.data.columns import Columns
from verifier.data.io.sources import Source
from verifier.data.labels import LabelScale, as_label, is_null, outcome_of_steps
from verifier.data.rows.hints import find_label
from verifier.data.rows.layouts import Group, read_groups
from verifier.data.rows.messages import check_parallel, is_list_of
from verifier.data.rows.preferences import labels_by_verdict
from verifier.data.rows.problems import DATA_RULES
from verifier.data.transcript import Transcript
from verifier.runtime.console import log, warn_once
from verifier.runtime.errors import UserError, located


def read_labelled(source: Source, columns: Columns, problem_rules: int = DATA_RULES) -> Iterator[Group]:
    """What training learns from. A null label is a fault, except where a harness or a judge gave no outcome."""
    groups = read_groups(source, columns, problem_rules=problem_rules)
    unjudged = 0
    for group in checked_labels(with_labels(x, columns, "trial_of" in x.row or columns.steps) for x in groups):
        judged = [item for item in group.transcripts if not math.isnan(item.label)]
        unjudged += len(group.transcripts) - len(judged)
        yield replace(group, transcripts=judged)
    if unjudged:
        log.warning("%s: %d roll-outs have no reward, or are tied, and are left out", source.name, unjudged)


def with_labels(group: Group, columns: Columns, nulls: bool) -> Group:
    """With `nulls`, a roll-out whose label is null keeps NaN."""
    if "chosen" in group.layout:
        return group
    with located(group.place):
        key = group.layout.get("label") or find_label(group.row, columns)
        cell, items = group.row[key], group.transcripts
        cells: Any
        if "a" in group.layout and not isinstance(cell, list):
            cells, nulls = labels_by_verdict(cell, group.layout) or [None, None], True
        elif nulls and is_null(cell):
            cells = [None] * len(items)
        elif columns.steps and group.flat and isinstance(cell, list) and not is_list_of(cell, list):
            cells = cell if len(cell) == 1 < len(items[0].step_ends) else [cell]
        elif not isinstance(cells := cell, list):
            if len(items) > 1:
                raise UserError(
                    f"the row has {len(items)} roll-outs, but one entry in column {key!r}. "
                    "If they are one solution's steps, pass --steps"
                )
            cells = [cell]
        check_parallel(key, cells, len(items))
        with located(f"column {key!r}"):
            return replace(group, transcripts=[_labelled(*pair, nulls) for pair in zip(items, cells, strict=True)])


def _labelled(item: Transcript, cell: Any, nulls: bool) -> Transcript:
    if not item.step_ends or not isinstance(cell, list):
        return item if nulls and is_null(cell) else item._replace(label=as_label(cell))
    if len(cell) != len(item.step_ends):
        raise UserError(f"a solution has {len(item.step_ends)} steps, and must have a label for each")
    labels = tuple(math.nan if is_null(label) else as_label(label) for label in cell)
    known = [label for label in labels if not math.isnan(label)]
    return item._replace(label=outcome_of_steps(known), step_labels=labels) if known else item


def checked_labels(groups: Iterable[Group]) -> Iterator[Group]:
    """The same groups. Rewards on another scale are refused, and copies with different labels are named."""
    scale, conflicts = LabelScale(), []
    first_seen: dict[int, tuple[float, str]] = {}
    for group in groups:
        # Where we wrote the row, or it says that the roll-out was cut off, its 2 does mean unfinished.
        if "label" in group.layout and not (group.collected_in or group.is_preference):
            all_ended = all(item.finished for item in group.transcripts)
            scale.check(group.row[group.layout["label"]] if all_ended else None, group.place)
        for item in (item for item in group.transcripts if not math.isnan(item.label)):
            texts = (x.tobytes() if isinstance(x, np.ndarray) else str(x) for x in item[:3])
            label, place = first_seen.setdefault(
                hash((*texts, item.reference, group.problem, group.is_preference and group.place)),
                (item.label, group.place),
            )
            if label != item.label:
                conflicts.append((group.place, item.label, label, place))
        yield group
    if conflicts:
        warn_once(
            "{}: a roll-out has the label {:g}, and an identical one has {:g} in {}".format(*conflicts[0])
            + f" ({len(conflicts):,} such in all). If each was logged once for each grader or filter, keep one's rows"
        )
