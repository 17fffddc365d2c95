"""Each row's labels and first errors, read the same way before scoring and after it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from verifier.data.columns import Columns
from verifier.data.io.csv_file import spelt_list
from verifier.data.io.readers import Row
from verifier.data.io.sources import Source
from verifier.data.labels import LabelScale, success
from verifier.data.rows.layouts import Group, check_parallel, check_scale, read_group, read_labelled
from verifier.data.transcript import Transcript
from verifier.evaluation.first_errors import NO_ERROR, as_first_error, first_under
from verifier.grading.graders import check_gold
from verifier.runtime.errors import UserError, located

Labels = list[tuple[float | None, int | None]]


def labelled_rows(
    source: Source, columns: Columns, first_error_key: str | None
) -> Iterator[tuple[str, Row, Group, Labels]]:
    scale = LabelScale()
    for place, row in source.rows(columns):
        with located(place):
            group = read_group(row, columns)
            labels = _labels(row, group, columns, first_error_key)
        check_scale(scale, row, columns, place)
        yield place, row, group, labels


def check_outcomes(source: Source, columns: Columns, first_error_key: str | None) -> None:
    """Find faults in the labels before any time is spent on scoring."""
    for _ in labelled_rows(source, columns, first_error_key):
        pass


def _labels(row: Row, group: Group, columns: Columns, first_error_key: str | None) -> Labels:
    """Each roll-out's outcome and first error. With no labels, the first error or the gold answer gives the outcome."""
    label_key = columns.require("label", row) if columns.label_key else columns.find("label", row)
    if first_error_key:
        if not (error_key := find_column(first_error_key, row)):
            raise UserError(f"--first-error-key {first_error_key} is not among the columns {', '.join(map(repr, row))}")
        errors = _first_errors(row, error_key, group)
        if label_key in (None, error_key):
            return [(math.nan if error is None else float(error == NO_ERROR), error) for error in errors]
        return [(item.label, error) for item, error in zip(_labelled(row, group, columns), errors, strict=True)]
    if not label_key and not group.pair and (answer_key := columns.find("answer", row)):
        check_gold(row[answer_key])
        return [(None, None)] * len(group.transcripts)
    return [
        (item.label, first_under(success(np.array(item.step_labels)), 0.5) if item.step_labels else None)
        for item in _labelled(row, group, columns)
    ]


def _labelled(row: Row, group: Group, columns: Columns) -> list[Transcript]:
    """`read_labelled`, except that a null leaves the label NaN."""
    if group.pair:
        return read_labelled(row, group, columns)
    cell = row[key := columns.require("label", row)]
    if _is_null(cell) or (group.flat and isinstance(cell, list) and cell and all(map(_is_null, cell))):
        return group.transcripts
    if group.flat or not isinstance(cell, list):
        return read_labelled(row, group, columns)
    check_parallel(key, cell, len(group.transcripts))
    return [
        _labelled({key: given}, replace(group, transcripts=[item], flat=True), columns)[0]
        for item, given in zip(group.transcripts, cell, strict=True)
    ]


def _first_errors(row: Row, key: str, group: Group) -> list[int | None]:
    cell = (spelt_list(row[key]) or row[key]) if isinstance(row[key], str) else row[key]
    if _is_null(cell):
        return [None] * len(group.transcripts)
    cells = cell if isinstance(cell, list) else [cell]
    check_parallel(key, cells, len(group.transcripts))
    with located(f"column {key!r}"):
        return [
            None if _is_null(given) else as_first_error(given, len(item.step_ends))
            for item, given in zip(group.transcripts, cells, strict=True)
        ]


def find_column(name: str, row: Row) -> str | None:
    """By the rule that finds every other column."""
    return Columns(label_key=name).find("label", row)


def _is_null(cell: Any) -> bool:
    return cell is None or cell == "" or (isinstance(cell, float) and math.isnan(cell))
