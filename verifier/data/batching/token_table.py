"""Any source as a memory-mapped Arrow table of token ids. Ids in Arrow stay where they are; the rest is cached."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import datasets
import filelock
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from verifier.data.columns import Columns
from verifier.data.example import Example, Span, spans_of
from verifier.data.io.sources import Source
from verifier.data.labels import LabelScale, as_label
from verifier.data.render.encoder import encode
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.id_columns import id_columns, problems_of_ids
from verifier.data.rows.labelling import read_labelled
from verifier.data.rows.layouts import Group
from verifier.data.rows.messages import as_content, as_mask, check_parallel
from verifier.data.rows.problems import DATA_RULES, problem_of, problem_of_place
from verifier.data.transcript import Transcript
from verifier.runtime.console import log, progress
from verifier.runtime.errors import RunError, UserError, located
from verifier.runtime.files import atomic

CACHE_VERSION = 9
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
        labels = cell if isinstance(cell := self.columns["labels"][row].as_py(), list) else [cell]
        check_parallel("labels", labels, count)
        return list(map(as_label, labels))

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


def open_token_table(
    source: Source, columns: Columns, prompt_format: PromptFormat | None, problem_rules: int = DATA_RULES
) -> TokenTable:
    """`problem_rules` are those that a run began under: its problems decide which rows it has held out."""
    flags = [getattr(columns, x.name) for x in fields(Columns)]
    key = repr([CACHE_VERSION, DATA_RULES, problem_rules, source.stamp, flags])
    if found := id_columns(source, columns):
        formats = found.pop("format", None)
        return TokenTable(found, lambda: problems_of_ids(source, columns, problem_rules), formats, source.place, key)
    if prompt_format:
        key += prompt_format.fingerprint
    groups = read_labelled(source, columns, problem_rules)
    table = cached(
        f"tokens {key}", _SCHEMA, lambda: _tokenize(source.name, groups, prompt_format, columns.reference_key)
    )
    return _as_token_table(table, key)


def token_table_of(
    transcripts: list[Transcript], prompt_format: PromptFormat | None, reference_key: str | None
) -> TokenTable:
    """A table in memory, with a row for each labelled transcript."""
    groups, scale = [], LabelScale()
    for number, transcript in enumerate(transcripts):
        place = f"item {number}"
        scale.check(transcript.label if transcript.finished else None, place)
        with located(place):
            checked = transcript._replace(label=as_label(transcript.label))
            problem = problem_of(as_content(transcript.prompt))
            groups.append(Group(place, {}, {}, [checked], True, problem, problem))
    return _as_token_table(pa.Table.from_batches([_record_batch(groups, prompt_format, reference_key)]), None)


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
    name: str, groups: Iterator[Group], prompt_format: PromptFormat | None, reference_key: str | None
) -> Iterator[pa.RecordBatch]:
    log.info("Tokenising %s", name)
    batch: list[Group] = []
    size = 0
    with progress(None, every=10) as report:
        for number, group in enumerate(groups):
            batch.append(group)
            if (size := size + group.size) >= _BATCH_SIZE:
                yield _record_batch(batch, prompt_format, reference_key)
                batch, size = [], 0
                report(number, f"tokenised {number + 1:,} rows")
    yield _record_batch(batch, prompt_format, reference_key)


def _record_batch(groups: list[Group], prompt_format: PromptFormat | None, reference_key: str | None) -> pa.RecordBatch:
    transcripts = [item for group in groups for item in group.transcripts]
    places = [group.place for group in groups for _ in group.transcripts]
    examples = list(encode(prompt_format, transcripts, places, reference_key=reference_key))
    offsets = np.cumsum([0, *(len(group.transcripts) for group in groups)], dtype=np.int32)
    each_roll_out = [
        pa.array([example.ids[: example.start].astype(np.int32) for example in examples], _IDS.value_type),
        pa.array([example.ids[example.start :].astype(np.int32) for example in examples], _IDS.value_type),
        pa.array([item.label for item in transcripts], pa.float64()),
        pa.array([None if x.is_plain else np.ravel(x.spans).tolist() for x in examples], pa.list_(pa.float64())),
        pa.array([example.stepwise for example in examples], pa.bool_()),
    ]
    problems = [group.problem or problem_of_place(group.place) for group in groups]
    each_row = [
        [group.is_preference for group in groups],
        problems,
        [group.prompt or problem for group, problem in zip(groups, problems, strict=True)],
        [group.collected_in for group in groups],
        [group.place for group in groups],
    ]
    lists = [pa.ListArray.from_arrays(offsets, column) for column in each_roll_out]
    return pa.record_batch([*lists, *each_row], schema=_SCHEMA)
