"""Streaming readers for each file format. They guess no types, so text stays text and a fault names its row."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verifier.errors import UserError

Row = dict[str, Any]
Rows = Iterator[tuple[int, Any]]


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


def _read_parquet(path: Path) -> Rows:
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield from enumerate((row for batch in file.iter_batches(16) for row in batch.to_pylist()), 1)


READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _read_jsonl,
    ".parquet": _read_parquet,
}
