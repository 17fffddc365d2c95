"""Streaming readers for each file format. They guess no types, so text stays text and a fault names its row."""

import codecs
import io
import json
import lzma
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ijson
import pyarrow as pa
import pyarrow.parquet as pq

from verifier.data.columns import Columns
from verifier.data.io.arrow import arrow_rows
from verifier.data.io.csv_file import read_csv
from verifier.data.io.harnesses import trials_in
from verifier.data.io.harnesses.inspect_ai import logs_in_archive
from verifier.data.limits import MAX_CELL, MAX_NESTING, MAX_ROW, TOO_DEEP, check_nesting
from verifier.runtime.errors import UserError

Row = dict[str, Any]
Rows = Iterator[tuple[int, Any]]
"""Each row with its number, as an editor or a spreadsheet would show it. An empty row is `...`."""
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": None}


class NestedRow(dict[str, Any]):
    """A key such as `doc.problem` or `choices.0` reaches into objects and lists."""

    def __missing__(self, key: str) -> Any:
        value: Any = dict(self)
        try:
            for part in key.split("."):
                value = value[int(part)] if isinstance(value, list) else value[part]
        except (LookupError, TypeError, ValueError):
            raise KeyError(key) from None
        return value


def format_of(path: Path) -> str:
    """The suffix, less that of a compression."""
    return Path(path.stem if path.suffix.lower() in COMPRESSIONS else path.name).suffix.lower()


def read_file(path: Path, columns: Columns) -> Iterator[tuple[int, Row]]:
    if (reader := READERS.get(format_of(path))) is None:
        raise UserError(f"{path} does not end in one of {', '.join(READERS)}")
    return checked(str(path), reader(path, columns))


def checked(name: str, rows: Rows) -> Iterator[tuple[int, Row]]:
    """The rows that are not empty. A reader's fault is in the row after the last that it gave."""
    done = 0
    try:
        for number, row in rows:
            if row is not ...:
                if not isinstance(row, dict):
                    raise UserError("expected an object with named columns")
                check_nesting(row)
                yield number, NestedRow(row)
            done = number
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException) as error:
        raise UserError(f"cannot read {name}: {error}") from error
    except json.JSONDecodeError as error:
        raise UserError(f"{name}, row {done + 1}: not JSON: {error.msg} at character {error.pos + 1}") from None
    except RecursionError:
        raise UserError(f"{name}, row {done + 1}: {TOO_DEEP}") from None
    except ValueError as error:  # Python's own refusal of a very long integer goes on with advice to programmers.
        raise UserError(f"{name}, row {done + 1}: {str(error).partition('; use sys.')[0]}") from None


def _open(path: Path) -> io.BufferedReader:
    if (suffix := path.suffix.lower()) not in COMPRESSIONS:
        return path.open("rb")
    stream: Any = lzma.open(path) if suffix == ".xz" else pa.input_stream(path, COMPRESSIONS[suffix])  # noqa: SIM115
    return io.BufferedReader(stream)


def _lines(path: Path, limit: int) -> Iterator[str]:
    with io.TextIOWrapper(_open(path), encoding="utf-8-sig") as file:  # This also turns CRLF into LF.
        for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
            if len(line) > limit:
                raise UserError(f"line {number} is over the limit of {limit:,} characters")
            yield line


def _read_jsonl(path: Path, columns: Columns) -> Rows:
    for number, line in enumerate(_lines(path, MAX_ROW), 1):
        if number == 1 and line.lstrip().startswith("["):
            raise UserError("the file is one JSON array, and not a row on each line: give it a name that ends in .json")
        for row in trials_in(json.loads(line), path, columns) if line.strip() else [...]:
            yield number, row


def _read_json(path: Path, columns: Columns) -> Rows:
    """An array of rows, or rows one after another."""
    with _open(path) as file:
        head = file.peek()
        if head.startswith(codecs.BOM_UTF8):
            head = head[len(file.read(len(codecs.BOM_UTF8))) :]
        prefix = "item" if head.lstrip().startswith(b"[") else ""
        try:
            objects = ijson.items(ijson.parse(_json_events(file)), prefix)
            yield from enumerate((row for found in objects for row in trials_in(found, path, columns)), 1)
        except ijson.JSONError as error:
            raise UserError(f"not UTF-8 JSON: {str(error).splitlines()[0]}") from None


def _json_events(file: io.BufferedReader) -> Iterator[tuple[str, Any]]:
    """Nesting and a string's length are checked here, since ijson's time grows with the square of each."""
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True, use_float=True)
    depth = pending = 0
    while True:
        # Within a long string the blocks double, so that it is scanned only a few times.
        block, fault = file.read(max(1 << 16, pending)), None
        try:
            parser.send(block) if block else parser.close()
        except ijson.JSONError as error:
            fault = error  # The rows before it come first, so that its own row is named.
        if (pending := 0 if events else pending + len(block)) >= MAX_CELL:
            raise UserError(f"a string is over the limit of {MAX_CELL:,} bytes")
        for event, value in events:
            if (depth := depth + event.startswith("start") - event.startswith("end")) > MAX_NESTING + 1:
                raise UserError(TOO_DEEP)
            yield event, value
        if fault:
            raise fault
        if not block:
            return
        events.clear()


def _read_csv(path: Path, columns: Columns) -> Rows:
    return read_csv(str(path), _lines(path, MAX_CELL), columns)


def _read_parquet(path: Path, columns: Columns) -> Rows:
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if any(group.total_byte_size > MAX_ROW * max(1, group.num_rows) for group in groups):
            raise UserError(f"this row or a later one is over the limit of {MAX_ROW:,} bytes")
        yield from enumerate(arrow_rows(file.iter_batches(16)), 1)


def _read_inspect_archive(path: Path, columns: Columns) -> Rows:
    return enumerate((row for log in logs_in_archive(path) for row in trials_in(log, path, columns)), 1)


READERS: dict[str, Callable[[Path, Columns], Rows]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
    ".eval": _read_inspect_archive,
}
