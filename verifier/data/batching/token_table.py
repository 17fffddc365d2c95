"""Any source as a memory-mapped Arrow table of token ids. Ids in Arrow stay where they are; the rest is cached."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import filelock
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from verifier.data.columns import Columns
from verifier.data.example import Example, Span, spans_of
from verifier.data.io.arrow import arrow_rows, holds
from verifier.data.io.readers import NestedRow
from verifier.data.io.sources import Source
from verifier.data.labels import LabelScale, as_label
from verifier.data.render.encoder import encode
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.layouts import (
    COLLECTED,
    as_mask,
    check_parallel,
    check_scale,
    read_group,
    read_labelled,
    read_labels,
)
from verifier.data.rows.messages import as_content
from verifier.data.rows.problems import exactly, identify, problem_of, problem_of_place
from verifier.data.transcript import Transcript
from verifier.runtime.console import log, progress
from verifier.runtime.errors import RunError, UserError, located
from verifier.runtime.files import atomic

DATA_RULES = 4
"""A run stores it. Raise it in a release in which a row that was read before gives other ids, labels or problems."""
CACHE_VERSION = 8
_BATCH_SIZE = 1 << 20  # characters or ids that are tokenised and written together
_IDS = pa.list_(pa.list_(pa.int32()))
_SCHEMA = pa.schema(
    [
        ("roll_ins", _IDS),
        ("roll_outs", _IDS),
        ("labels", pa.list_(pa.float64())),
        ("spans", pa.list_(pa.list_(pa.float64()))),  # start, stop and label of each; null for one over the roll-out
        ("stepwise", pa.list_(pa.bool_())),
        ("pair", pa.bool_()),
        ("problem", pa.uint64()),
        ("prompt", pa.uint64()),
        ("format", pa.string()),
        ("place", pa.string()),
    ]
)


@dataclass(frozen=True)
class TokenTable:
    columns: dict[str, pa.ChunkedArray]
    """`roll_ins`, `roll_outs` and `labels`; then either the cache's other columns, or perhaps `masks`."""
    problems: Callable[[], np.ndarray]
    """[rows, 2]: numbers that are equal, in any file, for the rows of one problem, and for those of one prompt."""
    formats: pa.ChunkedArray | None
    """The prompt format, as JSON, in which `verifier collect` made each row."""
    place: Callable[[int], str]
    cache_key: str | None
    """None for a table that is in memory alone."""

    def labels(self, row: int) -> list[float]:
        """Of each of the row's roll-outs, whose lists it checks."""
        count = len(self.columns["roll_outs"][row].values or ())
        check_parallel("roll_in_ids", self.columns["roll_ins"][row].values or (), count)
        if "masks" in self.columns and (masks := self.columns["masks"][row]).is_valid:
            check_parallel("roll_outs_mask", masks, count)
        return read_labels({"labels": self.columns["labels"][row].as_py()}, "labels", count)

    @property
    def has_step_labels(self) -> bool:
        return "stepwise" in self.columns and bool(pc.any(pc.list_flatten(self.columns["stepwise"])).as_py())

    def is_pair(self, row: int) -> bool:
        return "pair" in self.columns and self.columns["pair"][row].as_py()

    def example(self, row: int, slot: int, label: float, problem: int = 0) -> Example:
        def cell(name: str) -> Any:
            cells = self.columns[name][row].values if name in self.columns else None
            return None if cells is None else cells[slot].values

        roll_in, roll_out = cell("roll_ins"), cell("roll_outs")
        if roll_in is None or roll_out is None or roll_in.null_count or roll_out.null_count:
            raise UserError("a roll-in or a roll-out is null, or holds a null")
        ids = np.concatenate([roll_in.to_numpy(), roll_out.to_numpy()], dtype=np.int64, casting="unsafe")
        if (stored := cell("spans")) is not None:
            spans = tuple(
                Span(int(start), int(stop), x) for start, stop, x in stored.to_numpy().reshape(-1, 3).tolist()
            )
            return Example(
                ids, len(roll_in), spans, problem, label, stepwise=self.columns["stepwise"][row][slot].as_py()
            )
        if (mask := cell("masks")) is not None:
            spans = spans_of(as_mask(mask.to_numpy(zero_copy_only=False), len(roll_out)), len(roll_in), label)
            return Example(ids, len(roll_in), spans, problem, label)
        return Example.of(ids, len(roll_in), label, problem)


class _TextRow(NamedTuple):
    transcripts: list[Transcript]
    problem: int
    prompt: int
    format: str | None
    place: str
    pair: bool = False


def open_token_table(
    source: Source, columns: Columns, prompt_format: PromptFormat | None, problem_rules: int = DATA_RULES
) -> TokenTable:
    """`problem_rules` are those that a run began under: its problems decide which rows it has held out."""
    flags = [getattr(columns, x.name) for x in fields(Columns)]
    key = repr([CACHE_VERSION, DATA_RULES, problem_rules, source.stamp, flags])
    if names := _id_columns(source, columns):
        return _in_place(source, columns, names, problem_rules, key)
    if prompt_format:
        key += prompt_format.fingerprint
    table = cached(f"tokens {key}", _SCHEMA, lambda: _tokenize(source, columns, prompt_format, problem_rules))
    return _as_token_table(table, key)


def _in_place(source: Source, columns: Columns, names: list[str], problem_rules: int, key: str) -> TokenTable:
    table = source.table()
    roles = ["roll_ins", "roll_outs", "labels", "masks"]
    by_role = {role: table[name] for role, name in zip(roles, names, strict=False)}
    formats = table["prompt_format"] if {*table.column_names} >= COLLECTED else None

    def problems() -> np.ndarray:
        if formats is None:  # Here, as this is called once, in the pass over all rows.
            scale = LabelScale()
            for row, labels in enumerate(by_role["labels"].to_pylist()):
                scale.check(labels, f"row {row + 1} of {source.name}")
        found = _problems(table, names, source, columns)
        if problem_rules == 1:  # Each row was a problem.
            found[:, 0] = np.arange(len(table))
        return found

    return TokenTable(by_role, problems, formats, source.place, key)


def _id_columns(source: Source, columns: Columns) -> list[str]:
    """The columns of the tokens layout, if the source can be read in place."""
    schemas = source.schemas
    if not schemas or any(schema != schemas[0] for schema in schemas):
        return []
    names: list[Any] = [columns.find(role, schemas[0].names) for role in ("prompt", "completion", "label", "mask")]
    if not all(names[:3]) or columns.steps:
        return []
    types = [schemas[0].field(name).type for name in filter(None, names)]
    if all(map(_holds_id_lists, types[:2] + types[3:])) and not holds(types[2], pa.JsonType):
        return names[: len(types)]
    return []


def _problems(table: pa.Table, names: list[str], source: Source, columns: Columns) -> np.ndarray:
    problems = np.empty((len(table), 2), np.uint64)
    rows = arrow_rows(table.drop_columns(names).append_column("", table[names[2]]).to_batches(max_chunksize=256))
    for number, (row, roll_ins) in enumerate(zip(rows, table[names[0]], strict=True)):
        cells = (cell.values for cell in roll_ins.values or () if cell.is_valid)
        ids = [cell.to_numpy() for cell in cells if not cell.null_count]
        try:
            found = identify(NestedRow(row), ids, columns)
            problems[number] = [identity or problem_of_place(f"{source.name} {number}") for identity in found]
        except UserError:
            with located(source.place(number)):
                raise
    return problems


def token_table_of(transcripts: list[Transcript], prompt_format: PromptFormat | None) -> TokenTable:
    """A table in memory, with a row for each labelled transcript."""
    rows, scale = [], LabelScale()
    for number, transcript in enumerate(transcripts):
        place = f"item {number}"
        scale.check(transcript.label if transcript.finished else None, place)
        with located(place):
            checked = transcript._replace(label=as_label(transcript.label))
            problem = problem_of(as_content(transcript.prompt))
            rows.append(_TextRow([checked], problem, problem, None, place))
    return _as_token_table(pa.Table.from_batches([_record_batch(rows, prompt_format)]), None)


def _as_token_table(table: pa.Table, key: str | None) -> TokenTable:
    columns = dict(zip(table.column_names, table.columns, strict=True))

    def problems() -> np.ndarray:
        return np.stack([table["problem"].to_numpy(), table["prompt"].to_numpy()], axis=1)

    return TokenTable(columns, problems, table["format"], lambda row: columns["place"][row].as_py(), key)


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


def _tokenize(
    source: Source, columns: Columns, prompt_format: PromptFormat | None, problem_rules: int
) -> Iterator[pa.RecordBatch]:
    log.info("Tokenising %s", source.name)
    rows: list[_TextRow] = []
    size, scale, unjudged = 0, LabelScale(), 0
    with progress(None, every=10) as report:
        for number, (place, row) in enumerate(source.rows(columns)):
            with located(place):
                group = read_group(row, columns)
                crashed = "trial_of" in row and "label" in row and row["label"] is None
                group = replace(group, transcripts=[] if crashed else read_labelled(row, group, columns))
            check_scale(scale, row, columns, place)
            unjudged += "trial_of" in row and not group.transcripts
            made_in = str(row["prompt_format"]) if row.keys() >= COLLECTED else None
            problem = group.problem or problem_of_place(place)
            if problem_rules == 1:  # Only a prompt that was the same to the last space joined rows.
                shared = group.shared_prompt and group.prompts
                problem = problem_of_place(exactly(group.prompts[0]) if shared else place)
            rows.append(_TextRow(group.transcripts, problem, group.prompt or problem, made_in, place, group.pair))
            if (size := size + group.size) >= _BATCH_SIZE:
                yield _record_batch(rows, prompt_format)
                rows, size = [], 0
                report(number, f"tokenised {number + 1:,} rows")
    if unjudged:
        log.warning("%s: %d trials have no reward, and are left out", source.name, unjudged)
    yield _record_batch(rows, prompt_format)


def _record_batch(rows: list[_TextRow], prompt_format: PromptFormat | None) -> pa.RecordBatch:
    transcripts = [item for row in rows for item in row.transcripts]
    examples = list(encode(prompt_format, transcripts, [row.place for row in rows for _ in row.transcripts]))
    offsets = np.cumsum([0, *(len(row.transcripts) for row in rows)], dtype=np.int32)
    each_roll_out = [
        pa.array([example.ids[: example.start].astype(np.int32) for example in examples], _IDS.value_type),
        pa.array([example.ids[example.start :].astype(np.int32) for example in examples], _IDS.value_type),
        pa.array([item.label for item in transcripts], pa.float64()),
        pa.array([None if x.is_plain else np.ravel(x.spans).tolist() for x in examples], pa.list_(pa.float64())),
        pa.array([example.stepwise for example in examples], pa.bool_()),
    ]
    each_row = ([getattr(row, name) for row in rows] for name in _SCHEMA.names[len(each_roll_out) :])
    lists = [pa.ListArray.from_arrays(offsets, column) for column in each_roll_out]
    return pa.record_batch([*lists, *each_row], schema=_SCHEMA)


def _holds_id_lists(kind: pa.DataType) -> bool:
    inner = getattr(getattr(kind, "value_type", None), "value_type", None)
    return inner is not None and pa.types.is_integer(inner)
