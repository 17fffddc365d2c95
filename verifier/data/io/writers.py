"""Rows to a JSONL or Parquet file, which appears whole or not at all."""

import base64
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verifier.data.io.arrow import JSON, holds, unite, without_padding
from verifier.data.io.outputs import OutputFile, check_not_input
from verifier.data.io.readers import Row
from verifier.runtime.errors import UserError
from verifier.runtime.files import atomic

_ROW_GROUP_BYTES = 1 << 22
_UNFIT = (pa.ArrowException, OverflowError, UnicodeError)


def check_rows_output(output: OutputFile, data_path: str) -> None:
    if output.path.suffix.lower() not in (".jsonl", ".parquet") or output.path.is_dir():
        raise UserError(f"--output-path must name a .jsonl or a .parquet file, and is {output.path}")
    check_not_input(data_path, output.path, in_place=output.in_place)
    output.check()


def write_rows(
    output: OutputFile | Path,
    rows: Callable[[], Iterable[Row]],
    known: Iterable[pa.Field] = (),
    added: Collection[str] = (),
) -> None:
    """`rows` is called again for Parquet, first to find the types of the columns that `known` does not give.

    A bare path is for scratch files, which need no guard.
    """
    path, writing = (output.path, output.writing(added)) if isinstance(output, OutputFile) else (output, atomic(output))
    with writing as draft:
        if path.suffix.lower() == ".jsonl":
            # Half a character, which UTF-8 cannot hold, comes out as the JSON escape that it came in as.
            with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(json.dumps(row, ensure_ascii=False, default=as_text) + "\n" for row in rows())
            return
        types = _column_types(rows(), known)
        while unfit := _write_parquet(draft, rows(), types):
            types[unfit] = JSON


def _column_types(rows: Iterable[Row], known: Iterable[pa.Field]) -> dict[str, pa.DataType]:
    """Types that hold every row. A column that Parquet has no one type for is JSON."""
    given: dict[str, pa.DataType] = {}
    for field in known:
        given[field.name] = unite(given.get(field.name, field.type), field.type)
    types: dict[str, pa.DataType] = {}
    for batch in _batches(rows):
        for name in dict.fromkeys(name for row in batch for name in row):
            try:
                found = given.get(name) or pa.array([row.get(name) for row in batch]).type
            except _UNFIT:
                found = JSON
            types[name] = unite(types.get(name, found), found)
    return {name: JSON if holds(x, pa.JsonType) or "struct<>" in str(x) else x for name, x in types.items()}


def _write_parquet(path: Path, rows: Iterable[Row], types: dict[str, pa.DataType]) -> str | None:
    """Stops at a column whose type turns out not to hold a value exactly, and returns its name."""
    with pq.ParquetWriter(path, pa.schema(types)) as writer:
        group: list[pa.RecordBatch] = []
        size = 0
        for batch in _batches(rows):
            columns = []
            for name, kind in types.items():
                cells = [row.get(name) for row in batch]
                if kind == JSON:
                    texts = [
                        None if cell is None else json.dumps(without_padding(cell), default=as_text) for cell in cells
                    ]
                    columns.append(pa.array(texts, JSON))
                    continue
                try:
                    columns.append(pa.array(cells, kind))
                except _UNFIT:
                    return name
            group.append(pa.record_batch(columns, schema=writer.schema))
            if (size := size + group[-1].nbytes) > _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))
    return None


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    remaining = iter(rows)
    while batch := list(islice(remaining, 32)):
        yield batch


def as_text(value: Any) -> str:
    """For what Parquet has and JSON has not: bytes, dates and decimals."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
