"""Any source as a memory-mapped Arrow table of token ids. Ids in Arrow stay where they are; the rest is cached."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path

import datasets
import filelock
import numpy as np
import pyarrow as pa
import xxhash

from verifier.data.columns import Columns
from verifier.data.layouts import COLLECTED, located, read_group, read_labels, typed_row
from verifier.data.prompt_format import PromptFormat, render, tokenize
from verifier.data.sources import Source
from verifier.runtime.console import log, progress
from verifier.runtime.errors import RunError, UserError
from verifier.runtime.files import atomic

CACHE_VERSION = 2
_BATCH_SIZE = 1 << 21  # characters or ids that are tokenised and written together
_IDS = pa.list_(pa.list_(pa.int32()))
_SCHEMA = pa.schema(
    [
        ("roll_ins", _IDS),
        ("roll_outs", _IDS),
        ("labels", pa.list_(pa.float64())),
        ("problem", pa.uint64()),
        ("format", pa.string()),
        ("place", pa.string()),
    ]
)


@dataclass(frozen=True)
class TokenTable:
    """Each column has one entry a row; the first three are lists with one entry a roll-out."""

    roll_ins: pa.ChunkedArray
    roll_outs: pa.ChunkedArray
    labels: pa.ChunkedArray
    problems: np.ndarray
    """Rows with the same number here are one problem."""
    formats: pa.ChunkedArray | None
    """The prompt format, as JSON, in which `verifier collect` made each row."""
    place: Callable[[int], str]
    cache_key: str

    def parts(self, row: int, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """One roll-in and its roll-out, as views of the file."""
        roll_in, roll_out = (column[row].values[slot].values for column in (self.roll_ins, self.roll_outs))
        if roll_in is None or roll_out is None or roll_in.null_count or roll_out.null_count:
            raise UserError("a roll-in or a roll-out is null, or holds a null")
        return roll_in.to_numpy(), roll_out.to_numpy()


def open_token_table(source: Source, columns: Columns, prompt_format: PromptFormat | None) -> TokenTable:
    key = repr([CACHE_VERSION, source.stamp, [getattr(columns, field.name) for field in fields(Columns)]])
    if schema := source.schema:
        with located(source.name):
            names = [columns.require(role, schema.names) for role in ("prompt", "completion", "label")]
        if all(_holds_id_lists(schema.field(name).type) for name in names[:2]):
            table = source.table()
            formats = table["prompt_format"] if {*table.column_names} >= COLLECTED else None
            roll_ins, roll_outs, labels = (table[name] for name in names)
            return TokenTable(roll_ins, roll_outs, labels, np.arange(len(table)), formats, source.place, key)

    key += prompt_format.fingerprint if prompt_format else ""
    table = cached(f"tokens {key}", _SCHEMA, lambda: _tokenize(source, columns, prompt_format))
    roll_ins, roll_outs, labels, problems, formats, places = table.columns
    return TokenTable(roll_ins, roll_outs, labels, problems.to_numpy(), formats, lambda row: places[row].as_py(), key)


def cached(key: str, schema: pa.Schema, make: Callable[[], Iterator[pa.RecordBatch]]) -> pa.Table:
    """The table that `make` yields, memory-mapped. One process makes it, once, while any others wait."""
    path = Path(datasets.config.HF_DATASETS_CACHE) / "verifier" / f"{xxhash.xxh3_128_hexdigest(key.encode())}.arrow"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    with atomic(path) as draft, pa.ipc.new_file(str(draft), schema) as writer:
                        for batch in make():
                            writer.write_batch(batch)
        return pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    except (OSError, pa.ArrowInvalid) as error:
        raise RunError(f"cannot use the cache {path}: {error}. HF_DATASETS_CACHE sets its folder.") from error


def _tokenize(source: Source, columns: Columns, prompt_format: PromptFormat | None) -> Iterator[pa.RecordBatch]:
    log.info("Tokenising %s", source.name)
    rows: list[tuple[list[float], int, str | None, str]] = []
    parts: list = []
    size = 0
    with progress(None, every=10) as report:
        for number, (place, row) in enumerate(source.rows()):
            with located(place):
                row = typed_row(row, columns)
                group = read_group(row, columns)
                labels = read_labels(row, columns.require("label", row), len(group.completions))
                rendered = [part for triple in group.triples for part in render(prompt_format, *triple)]
            made_in = str(row["prompt_format"]) if row.keys() >= COLLECTED else None
            rows.append((labels, group.problem or number, made_in, place))
            parts += rendered
            size += sum(map(len, rendered))
            if size >= _BATCH_SIZE:
                yield _record_batch(rows, tokenize(prompt_format, parts))
                rows, parts, size = [], [], 0
                report(number, f"tokenised {number + 1:,} rows")
    yield _record_batch(rows, tokenize(prompt_format, parts))


def _record_batch(rows: list[tuple[list[float], int, str | None, str]], ids: list[np.ndarray]) -> pa.RecordBatch:
    offsets = np.cumsum([0, *(len(row[0]) for row in rows)], dtype=np.int32)
    nested = [pa.ListArray.from_arrays(offsets, pa.array(ids[i::2], _IDS.value_type)) for i in range(2)]
    return pa.record_batch([*nested, *([row[i] for row in rows] for i in range(4))], schema=_SCHEMA)


def _holds_id_lists(kind: pa.DataType) -> bool:
    inner = getattr(getattr(kind, "value_type", None), "value_type", None)
    return inner is not None and pa.types.is_integer(inner)
