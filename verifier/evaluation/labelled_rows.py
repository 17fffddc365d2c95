"""Each row's labels and first errors, read the same way before scoring and after it."""

import math
from collections.abc import Iterator

from verifier.data.columns import Columns
from verifier.data.io.csv_file import literal_list
from verifier.data.io.readers import Row
from verifier.data.io.sources import Source
from verifier.data.labels import is_null, success
from verifier.data.rows.labelling import checked_labels, with_labels
from verifier.data.rows.layouts import Group, read_groups
from verifier.data.rows.messages import check_parallel
from verifier.data.transcript import Transcript
from verifier.evaluation.first_errors import NO_ERROR, as_first_error, first_under
from verifier.grading.graders import check_gold
from verifier.runtime.errors import UserError, located

Labels = list[tuple[float | None, int | None]]
"""Each roll-out's label and first error."""


def labelled_rows(source: Source, columns: Columns, first_error_key: str | None) -> Iterator[tuple[Group, Labels]]:
    """With no column of labels, the first error gives the outcome. Else it is None, to be graded by the gold answer."""

    def has_labels(group: Group) -> bool:
        error_key = _error_column(group, first_error_key)
        if key := group.layout.get("label"):
            return key != error_key
        return bool(columns.label_key or group.is_preference or not (error_key or columns.find("answer", group.row)))

    groups = (with_labels(x, columns, nulls=True) if has_labels(x) else x for x in read_groups(source, columns))
    for group in checked_labels(groups):
        labels: Labels
        with located(group.place):
            if error_key := _error_column(group, first_error_key):
                errors = _first_errors(group, error_key)
                by_error = [math.nan if error is None else float(error == NO_ERROR) for error in errors]
                outcomes = [item.label for item in group.transcripts] if has_labels(group) else by_error
                labels = list(zip(outcomes, errors, strict=True))
            elif has_labels(group):
                labels = list(map(_by_its_labels, group.transcripts))
            else:
                check_gold(group.row[columns.require("answer", group.row)])
                labels = [(None, None)] * len(group.transcripts)
        yield group, labels


def optionally_labelled_rows(source: Source, columns: Columns) -> Iterator[tuple[Group, Labels]]:
    """A missing label is NaN. Nothing is kept from row to row."""
    for group in read_groups(source, columns):
        if "label" in group.layout or columns.label_key:
            group = with_labels(group, columns, nulls=True)
        yield group, [(item.label, None) for item in group.transcripts]


def _error_column(group: Group, name: str | None) -> str | None:
    if name and not find_column(name, group.row):
        names = ", ".join(map(repr, group.row))
        raise UserError(f"{group.place}: --first-error-key {name} is not among the columns {names}")
    return name and find_column(name, group.row)


def _by_its_labels(item: Transcript) -> tuple[float, int | None]:
    """A step with no label may be the first wrong one, or, at the end, the only one."""
    if not item.step_labels:
        return item.label, None
    error = first_under(map(success, item.step_labels), 0.5)
    unknown_end = error == NO_ERROR and math.isnan(item.step_labels[-1])
    before = item.step_labels[: None if error == NO_ERROR else error]
    return math.nan if unknown_end else item.label, None if any(map(math.isnan, before)) else error


def _first_errors(group: Group, key: str) -> list[int | None]:
    cell = group.row[key]
    if is_null(cell):
        return [None] * len(group.transcripts)
    cell = (literal_list(cell) or cell) if isinstance(cell, str) else cell
    cells = cell if isinstance(cell, list) else [cell]
    check_parallel(key, cells, len(group.transcripts))
    with located(f"column {key!r}"):
        return [
            None if is_null(given) else as_first_error(given, len(item.step_ends))
            for item, given in zip(group.transcripts, cells, strict=True)
        ]


def find_column(name: str, row: Row) -> str | None:
    """By the rule that finds every other column."""
    return Columns(label_key=name).find("label", row)
