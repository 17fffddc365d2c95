"""A data set's roll-outs: a small cached index in memory, over tokens that stay on disk."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import xxhash

from verifier.data.example import Example
from verifier.data.labels import UNFINISHED
from verifier.data.layouts import check_parallel, read_labels
from verifier.data.packing import common_prefix
from verifier.data.sampler import Index
from verifier.data.token_table import TokenTable, cached
from verifier.runtime.console import log, progress
from verifier.runtime.errors import UserError, located

INDEX = np.dtype(
    [
        ("problem", np.int32),
        ("row", np.int32),
        ("slot", np.int32),  # where in its row
        ("start", np.int32),  # the roll-in's length
        ("length", np.int32),  # with the roll-in
        ("shared", np.int32),  # tokens in common with the entry before, if that is of the same problem
        ("label", np.float32),
        ("max_id", np.int64),
        ("digest", np.uint64),
        ("identity", np.uint64),  # the problem's, in any file
    ]
)
"""One entry a roll-out, by problem and then by tokens, so that neighbours share the longest prefixes."""
_SCHEMA = pa.schema([(name, pa.from_numpy_dtype(INDEX[name])) for name in INDEX.names or ()])


@dataclass(frozen=True, eq=False)
class RollOuts:
    """A selection of a table's roll-outs. A roll-out is named by its place in `index`."""

    table: TokenTable
    index: dict[str, np.ndarray]
    selected: np.ndarray
    max_length: int

    def __len__(self) -> int:
        return len(self.selected)

    @cached_property
    def problems(self) -> np.ndarray:
        return np.unique(self.index["problem"][self.selected])

    @cached_property
    def fingerprint(self) -> str:
        """Of the tokens, labels and grouping alone, so that the data may move."""
        digest = xxhash.xxh3_64()
        for name in ("problem", "start", "label", "digest"):
            digest.update(self.index[name][self.selected])
        return digest.hexdigest()

    @cached_property
    def sampler_index(self) -> Index:
        """Of the selected roll-outs."""
        return Index(self.index["problem"][self.selected], self.index["label"][self.selected])

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        return np.minimum(self.index["length"][ids], self.max_length).astype(np.int64)

    def shared(self, first: int, second: int) -> int:
        """How many tokens two roll-outs have in common at least, for first <= second, without reading them."""
        if self.index["problem"][first] != self.index["problem"][second]:
            return 0
        whole = min(int(self.index["length"][first]), self.max_length)
        return int(self.index["shared"][first + 1 : second + 1].min(initial=whole))

    def example(self, roll_out: int) -> Example:
        roll_in, rest = self.table.parts(int(self.index["row"][roll_out]), int(self.index["slot"][roll_out]))
        ids = np.concatenate([roll_in, rest], dtype=np.int64, casting="unsafe")
        label, problem = float(self.index["label"][roll_out]), int(self.index["problem"][roll_out])
        return Example.of(ids, len(roll_in), label, problem).cut(self.max_length)

    def split(self, count: int) -> tuple["RollOuts", "RollOuts"]:
        """`count` whole problems, and the rest. They are the same for every seed, so that runs compare."""
        chosen = np.random.RandomState(0).permutation(self.problems)[:count]
        inside = np.isin(self.index["problem"][self.selected], chosen)
        return replace(self, selected=self.selected[inside]), replace(self, selected=self.selected[~inside])


def load_roll_outs(table: TokenTable, name: str, max_length: int, vocabulary: int, soft_labels: bool) -> RollOuts:
    """Every roll-out that has a token to learn from, after checking them all."""
    if table.cache_key:
        entries = cached(f"index {table.cache_key}", _SCHEMA, lambda: _build_index(table))
    else:
        entries = pa.Table.from_batches(_build_index(table), _SCHEMA)
    index = {field: entries[field].to_numpy() for field in entries.column_names}

    def refuse(wrong: np.ndarray, field: str, message: str) -> None:
        if wrong.any():
            first = np.flatnonzero(wrong)[index["row"][wrong].argmin()]
            raise UserError(f"{table.place(int(index['row'][first]))}: {message.format(index[field][first])}")

    refuse(index["max_id"] >= vocabulary, "max_id", f"token id {{}} is outside the vocabulary of {vocabulary}")
    if not soft_labels:
        fraction = ~np.isin(index["label"], [0, 1, UNFINISHED])
        refuse(fraction, "label", "label {:g} is not 0, 1 or 2. Fractions need --num-labels 1, without pairs.")

    empty, no_room = index["start"] == index["length"], index["start"] >= max_length
    usable = ~empty & ~no_room
    if not usable.any():
        refuse(
            no_room,
            "start",
            f"no supervised token in any row: this roll-in alone has {{}}, and --max-length is {max_length}",
        )
        refuse(empty, "start", "no supervised token in any row: every roll-out is empty")
        raise UserError(f"{name} holds no roll-outs")
    notes = {
        "skipped, as they are empty": empty,
        f"skipped, as the roll-in fills --max-length {max_length}": no_room & ~empty,
        f"truncated to --max-length {max_length}": usable & (index["length"] > max_length),
    }
    for note, which in notes.items():
        if which.any():
            log.warning("%s: %d of %d roll-outs %s", name, which.sum(), len(which), note)
    return RollOuts(table, index, np.flatnonzero(usable), max_length)


def _build_index(table: TokenTable) -> Iterator[pa.RecordBatch]:
    """The only pass over the tokens. It works on whole arrays, a problem at a time."""
    identities = table.problems()
    _, first_row, inverse = np.unique(identities, return_index=True, return_inverse=True)
    rows = np.argsort(first_row[inverse], kind="stable")
    problems = np.split(rows, np.flatnonzero(np.diff(inverse[rows])) + 1)
    entries: list[tuple] = []
    with progress(len(problems), every=10) as report:
        for problem, members in enumerate(problems):
            found = [entry for row in members.tolist() for entry in _read_row(table, row)]
            previous = np.empty(0, np.int32)
            for tokens, row, slot, start, label, max_id in sorted(found):
                sequence = np.frombuffer(tokens, np.int32)
                shared, digest = common_prefix(previous, sequence), xxhash.xxh3_64_intdigest(tokens)
                entries.append(
                    (problem, row, slot, start, len(sequence), shared, label, max_id, digest, identities[row])
                )
                previous = sequence
            if len(entries) >= 65536 or problem == len(problems) - 1:
                batch, entries = np.array(entries, INDEX), []
                yield pa.record_batch([batch[name] for name in _SCHEMA.names], schema=_SCHEMA)
            report(problem, f"indexed {problem:,} of {len(problems):,} problems")


def _read_row(table: TokenTable, row: int) -> list[tuple[bytes, int, int, int, float, int]]:
    entries = []
    try:
        count = len(table.roll_outs[row].values or ())
        check_parallel("roll_in_ids", table.roll_ins[row].values or (), count)
        for slot, label in enumerate(read_labels({"labels": table.labels[row].as_py()}, "labels", count)):
            roll_in, roll_out = table.parts(row, slot)
            sequence = np.concatenate([roll_in, roll_out])
            if sequence.min(initial=0) < 0:
                raise UserError(f"token id {sequence.min()} is outside the vocabulary")
            tokens = sequence.astype(np.int32, copy=False).tobytes()
            entries.append((tokens, row, slot, len(roll_in), label, int(sequence.max(initial=0))))
    except UserError:
        with located(table.place(row)):
            raise
    return entries
