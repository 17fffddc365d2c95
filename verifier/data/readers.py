"""Streaming readers for each file format. They guess no types, so text stays text and a fault names its row."""

import codecs
import csv
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ijson
import pyarrow as pa
import pyarrow.parquet as pq

from verifier.runtime.errors import UserError

Row = dict[str, Any]
Rows = Iterator[tuple[int, Any]]


class CsvRow(dict[str, Any]):
    """A row whose cells are all text, whatever they stand for."""


def read_file(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row with its number, as an editor or a spreadsheet would show it."""
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise UserError(f"{path} does not end in one of {', '.join(READERS)}")
    try:
        for number, row in reader(path):
            if not isinstance(row, dict):
                raise UserError(f"{path}, row {number}: expected an object with named columns")
            yield number, row
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"cannot read {path}: {error}") from error


def _read_jsonl(path: Path) -> Rows:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(f"{path}, row {number}: not JSON: {error.msg} at character {error.pos + 1}") from None


def _read_json(path: Path) -> Rows:
    """An array of rows, or rows one after another."""
    number = 0
    with path.open("rb") as file:
        head = file.peek()
        if head.startswith(codecs.BOM_UTF8):
            head = head[len(file.read(len(codecs.BOM_UTF8))) :]
        prefix = "item" if head.lstrip().startswith(b"[") else ""
        try:
            for number, row in enumerate(ijson.items(file, prefix, multiple_values=True, use_float=True), 1):
                yield number, row
        except ijson.JSONError as error:
            raise UserError(f"{path}, row {number + 1}: not UTF-8 JSON: {str(error).splitlines()[0]}") from None


def _read_csv(path: Path) -> Rows:
    csv.field_size_limit(sys.maxsize)
    with path.open(encoding="utf-8-sig") as file:  # This also turns CRLF inside a cell into LF.
        first = next((line for line in file if line.strip(' \t\n,;|"') and not _is_separator_hint(line)), "")
        separator = max(",;\t|", key=lambda mark: len(next(csv.reader([first], delimiter=mark), [])))
        spaced = first.count(f"{separator} ") == first.count(separator)  # Otherwise a leading space is text.
        file.seek(0)
        header: list[str] = []
        number = 0
        try:
            for number, cells in enumerate(
                csv.reader(file, delimiter=separator, skipinitialspace=spaced, strict=True), 1
            ):
                if not any(cell.strip() for cell in cells) or (
                    not header and _is_separator_hint(separator.join(cells))
                ):
                    continue
                if not header:
                    header = _column_names(cells, f"{path}, row {number}")
                elif any(cells[len(header) :]) or any(header[len(cells) :]):
                    raise UserError(
                        f"{path}, row {number}: {len(cells)} cells under the {len(header)} columns "
                        f"{', '.join(map(repr, header))}. The first row must name the columns, "
                        f"and a cell that holds {separator!r} needs quotes."
                    )
                else:
                    named = zip(header, cells, strict=False)
                    yield (
                        number,
                        CsvRow({name or f"column {i}": x for i, (name, x) in enumerate(named, 1) if name or x}),
                    )
        except csv.Error as error:
            raise UserError(f"{path}, row {number + 1}: a quote is out of place ({error})") from None


def _is_separator_hint(line: str) -> bool:
    """Excel's first line, `sep=;`."""
    return line.lower().startswith("sep=") and len(line.strip()) <= 5


def _column_names(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{place}: two columns are called {twice[0]!r}")
    return names


def _read_parquet(path: Path) -> Rows:
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield from enumerate((row for batch in file.iter_batches(16) for row in batch.to_pylist()), 1)


READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
