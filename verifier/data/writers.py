"""Rows to a JSONL or Parquet file, which appears whole or not at all."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verifier.data.readers import Row
from verifier.runtime.errors import UserError
from verifier.runtime.files import atomic

_ROW_GROUP_BYTES = 1 << 22


def check_output_path(path: Path) -> None:
    if path.suffix.lower() not in (".jsonl", ".parquet") or path.is_dir():
        raise UserError(f"--output-path must name a .jsonl or a .parquet file, and is {path}")


def write_rows(path: Path, rows: Callable[[], Iterable[Row]], known: pa.Schema | None = None) -> None:
    """`rows` is called twice for Parquet, first to find the types of the columns that `known` does not give."""
    with atomic(path) as draft:
        if path.suffix.lower() == ".jsonl":
            # Half a character, which UTF-8 cannot hold, comes out as the JSON escape that it came in as.
            with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(json.dumps(row, ensure_ascii=False, default=_as_text) + "\n" for row in rows())
            return
        schema = parquet_schema(rows(), known)
        with pq.ParquetWriter(draft, schema) as writer:
            group: list[pa.RecordBatch] = []
            size = 0
            for batch in _batches(rows()):
                group.append(pa.RecordBatch.from_pylist(batch, schema))
                if (size := size + group[-1].nbytes) > _ROW_GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(group))
                    group, size = [], 0
            if group:
                writer.write_table(pa.Table.from_batches(group))


def parquet_schema(rows: Iterable[Row], known: pa.Schema | None = None) -> pa.Schema:
    """Types that hold every row. A column that has none is refused."""
    given = {field.name: field for field in known or ()}
    fields: dict[str, pa.Field] = {}
    for batch in _batches(rows):
        for name in dict.fromkeys(name for row in batch for name in row):
            try:
                found = given.get(name) or pa.field(name, pa.array([row.get(name) for row in batch]).type)
                schemas = [pa.schema([fields.get(name, found)]), pa.schema([found])]
                fields[name] = pa.unify_schemas(schemas, promote_options="permissive")[0]
            except (pa.ArrowException, OverflowError, UnicodeError) as error:
                raise UserError(f"column {name!r} has no one Parquet type ({error}): write .jsonl") from error
    for name, field in fields.items():
        if "struct<>" in str(field.type):
            raise UserError(f"column {name!r} holds an object with no fields, which Parquet cannot: write .jsonl")
    return pa.schema(fields.values())


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    remaining = iter(rows)
    while batch := list(islice(remaining, 32)):
        yield batch


def _as_text(value: Any) -> str:
    """For what Parquet has and JSON has not: bytes, dates and decimals."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
