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


def labelled_rows(source: Source, columns: Columns, first_error_key: str | None) -> Iterator[tuple[Group, Labels]]:
    def labelled(group: Group) -> Group:
        error_key = first_error_key and find_column(first_error_key, group.row)
        if first_error_key and not error_key:
            names = ", ".join(map(repr, group.row))
            raise UserError(f"{group.place}: --first-error-key {first_error_key} is not among the columns {names}")
        return with_labels(group, columns, nulls=True) if _has_labels(group, columns, error_key) else group

    for group in checked_labels(map(labelled, read_groups(source, columns))):
        with located(group.place):
            labels = _outcomes(group, columns, first_error_key)
        yield group, labels


def check_outcomes(source: Source, columns: Columns, first_error_key: str | None) -> None:
    """Find faults in the labels before any time is spent on scoring."""
    for _ in labelled_rows(source, columns, first_error_key):
        pass


def _has_labels(group: Group, columns: Columns, error_key: str | None) -> bool:
    """Or must have: with no labels, the first error or the gold answer gives the outcome."""
    if key := group.layout.get("label"):
        return key != error_key
    return bool(columns.label_key or group.is_preference or not (error_key or columns.find("answer", group.row)))


def _outcomes(group: Group, columns: Columns, first_error_key: str | None) -> Labels:
    """Each roll-out's label and first error."""
    row, error_key = group.row, first_error_key and find_column(first_error_key, group.row)
    if error_key:
        errors = _first_errors(row, error_key, group)
        if _has_labels(group, columns, error_key):
            return [(item.label, error) for item, error in zip(group.transcripts, errors, strict=True)]
        return [(math.nan if error is None else float(error == NO_ERROR), error) for error in errors]
    if not _has_labels(group, columns, None):
        check_gold(row[columns.require("answer", row)])
        return [(None, None)] * len(group.transcripts)
    return list(map(_by_its_labels, group.transcripts))


def _by_its_labels(item: Transcript) -> tuple[float, int | None]:
    """A step with no label may be the first wrong one, or, at the end, the only one."""
    if not item.step_labels:
        return item.label, None
    error = first_under(map(success, item.step_labels), 0.5)
    unknown_end = error == NO_ERROR and math.isnan(item.step_labels[-1])
    before = item.step_labels[: None if error == NO_ERROR else error]
    return math.nan if unknown_end else item.label, None if any(map(math.isnan, before)) else error


def _first_errors(row: Row, key: str, group: Group) -> list[int | None]:
    cell = (literal_list(row[key]) or row[key]) if isinstance(row[key], str) else row[key]
    if is_null(cell):
        return [None] * len(group.transcripts)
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
