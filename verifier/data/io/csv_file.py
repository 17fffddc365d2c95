"""CSV: finding the separator and the header, and reading the lists that cells spell out."""

import ast
import csv
import io
import json
import re
import tokenize
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from verifier.data.columns import CONTENT_ROLES, SCORE_COLUMNS, Columns
from verifier.data.limits import MAX_CELL, MAX_TEXT, check_nesting
from verifier.runtime.console import warn_once
from verifier.runtime.errors import UserError

_HEAD = 100  # lines in which the header is looked for
_MESSAGES = re.compile(r"""\s*(\[\s*(array\()?){0,3}\{\s*['"](role|content)['"]\s*:.*[]}]\s*""", re.DOTALL)
_LIST = re.compile(r"""\s*\[\s*(['"[{].*|(array|list)\(.*|([-\d.\s]|True|False)+)]\s*""", re.DOTALL)
TOTAL = re.compile(r"\W{0,4}((grand |sub-?)?totals?|sum|average|avg|mean|overall)\W{0,4}", re.IGNORECASE)
_NUMBER = re.compile(r"[-+\d.,%\s]*")


class _Header(NamedTuple):
    usual_names: int
    width: int
    number: int
    separator: str


def read_csv(file: str, lines: Iterator[str], columns: Columns) -> Iterator[tuple[int, Any]]:
    """Each row's number with its cells by name, or with `...` for one that is empty or is not below the header."""
    csv.field_size_limit(MAX_CELL)
    head = list(islice(lines, _HEAD))
    found = max((_find_header(head, mark, columns) for mark in ",;\t|"), key=lambda header: header[:2])
    first = next(islice(csv.reader(head, delimiter=found.separator), found.number - 1, None), [])
    spaced = all(cell.startswith(" ") for cell in first[1:])  # Otherwise a leading space is text.
    header: list[str] = []
    records = csv.reader(chain(head, lines), delimiter=found.separator, skipinitialspace=spaced, strict=True)
    try:
        for number, cells in enumerate(records, 1):
            if number == found.number:
                header = _column_names(cells)
            if number <= found.number or not (filled := [cell for cell in cells if cell.strip()]):
                yield number, ...
            elif TOTAL.fullmatch(filled[0]) and all(map(_NUMBER.fullmatch, filled[1:])):
                warn_once(f"{file}, row {number}: this is a spreadsheet's total, and is not read")
                yield number, ...
            elif any(cells[len(header) :]) or any(header[len(cells) :]):
                raise UserError(
                    f"{len(cells)} cells under the {len(header)} columns {', '.join(map(repr, header))}. "
                    f"A header must name the columns, and a cell that holds {found.separator!r} needs quotes."
                )
            else:
                named = enumerate(zip(header, cells, strict=False), 1)
                row = {name or f"column {i}": cell for i, (name, cell) in named if name or cell}
                yield number, _typed_row(row, columns)
    except csv.Error as error:
        raise UserError(f"a quote is out of place, or a cell is too long ({error})") from None


def _find_header(head: list[str], separator: str, columns: Columns) -> _Header:
    """The first row that names a column that we know, or that is no comment and is as wide as the row below."""
    records = enumerate(csv.reader(head, delimiter=separator), 1)
    rows = [(number, cells) for number, cells in records if any(cell.strip() for cell in cells)]
    for (number, cells), (_, below) in pairwise([*rows, (0, [])]):
        names, width = sum(map(columns.knows, cells)), sum(bool(cell.strip()) for cell in cells)
        like_a_table = width > max(1, len(cells) / 2) and len(cells) == len(below) and not cells[0].startswith("#")
        if names or like_a_table:
            return _Header(names, width, number, separator)
    return _Header(0, 1, rows[0][0] if rows else 1, separator)


def _column_names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"two columns are called {twice[0]!r}")
    return names


def _typed_row(row: dict[str, str], columns: Columns) -> dict[str, Any]:
    """With the lists and messages that its cells spell out. A completion such as `[1, 2]` stays text."""
    typed: dict[str, Any] = dict(row)
    for key in filter(None, (columns.find(role, row) for role in ("label", "finished", "mask"))):
        typed[key] = _typed_cell(row[key], expect_list=True)
    for key in row.keys() & SCORE_COLUMNS if "value" in row else ():
        typed[key] = literal_list(row[key]) or row[key].strip() or None
    keys = {role: columns.find(role, row) for role in ("question", "prompt")}
    with suppress(UserError):  # A file of problems has no completions. Whoever needs them says so.
        keys |= {role: key for role, key in columns.layout(row).items() if role in CONTENT_ROLES}
    if completion := keys.pop("completion", None):
        name, labels = completion.strip().lower(), typed.get(columns.find("label", row) or "")
        typed[completion] = _typed_cell(row[completion], columns.steps or isinstance(labels, list) or name[-1] == "s")
        if name in ("completions", "roll_outs_ids") and isinstance(typed[completion], str):
            raise UserError(
                f'column {completion!r} must hold a list, such as ["a", "b"]; for one text call it completion'
            )
    for key in filter(None, keys.values()):
        typed[key] = _typed_cell(row[key], expect_list=key.strip().lower().endswith("ids"))
    if chat := keys.get("messages"):
        typed[chat] = literal(row[chat]) or row[chat]
    return typed


def _typed_cell(cell: str, expect_list: bool) -> Any:
    """The messages that a cell spells, or the list where one is expected. Any other cell is text."""
    is_messages = bool(_MESSAGES.fullmatch(cell))
    found = literal(cell) if is_messages or cell.lstrip().startswith("[") else None
    first = found[0] if isinstance(found, list) and found else found
    is_message = isinstance(first, dict) and ("role" in first or first.keys() >= {"from", "value"})
    if is_message or (isinstance(found, list) and expect_list):
        return found
    if found is None and (is_messages or (expect_list and _LIST.fullmatch(cell))):
        raise UserError(
            f"{cell[:40]!r}... is a list in neither JSON nor Python. Dataset.to_csv and NumPy write lists with no "
            "commas, and shorten long ones: save the data as JSONL or Parquet"
        )
    return cell


def literal_list(cell: str) -> list[Any] | None:
    return found if isinstance(found := literal(cell), list) else None


def literal(cell: str) -> list[Any] | dict[str, Any] | None:
    """What a cell spells in JSON or, as pandas writes it, in Python."""
    for parse in (json.loads, _python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(parsed := parse(cell.strip()), list | dict):
                check_nesting(parsed)
                return parsed
    return None


def _python_literal(text: str) -> Any:
    """Python would glue ['a' 'b'] into one text. Its parser takes a hundred bytes for each character."""
    parsed = ast.literal_eval(text) if len(text) <= 2 * MAX_TEXT else None
    tokens = tokenize.generate_tokens(io.StringIO(text if parsed else "").readline)
    kinds = (token.type for token in tokens if token.type != tokenize.NL)
    return None if (tokenize.STRING, tokenize.STRING) in pairwise(kinds) else parsed
