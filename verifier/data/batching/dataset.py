"""A data set's roll-outs: a small cached index in memory, over tokens that stay on disk."""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from verifier.data.batching.packing import common_prefix
from verifier.data.batching.sampler import Index
from verifier.data.batching.token_table import TokenTable, cached
from verifier.data.example import Example, Truncation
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
        ("first", np.int32),  # the first token that has a label; `length` if none has
        ("label", np.float32),
        ("fraction", np.float32),  # any of its labels that is one, else 0
        ("pair", np.bool_),
        ("max_id", np.int64),
        ("digest", np.uint64),
        ("identity", np.uint64),  # the problem's, in any file
        ("prompt", np.uint64),  # the same by the prompt alone
    ]
)
"""One entry a roll-out, by problem and then by tokens, so that neighbours share the longest prefixes."""
_SCHEMA = pa.schema([(name, pa.from_numpy_dtype(INDEX[name])) for name in INDEX.names or ()])


@dataclass(frozen=True, eq=False)
class RollOuts:
    """A selection of the tables' roll-outs. A roll-out is named by its place in `index`."""

    tables: tuple[TokenTable, ...]
    """One, unless this is a mixture. The index numbers their rows one after another."""
    index: dict[str, np.ndarray]
    selected: np.ndarray
    max_length: int
    truncation: Truncation = "end"
    source_sizes: tuple[int, ...] = ()
    """In a mixture, how many of the selected are of each source."""
    first_rows: tuple[int, ...] = (0,)

    def __len__(self) -> int:
        return len(self.selected)

    @property
    def has_step_labels(self) -> bool:
        return any(table.has_step_labels for table in self.tables)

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
        problems, labels, rows, pair = (self.index[x][self.selected] for x in ("problem", "label", "row", "pair"))
        return Index(problems, labels, np.where(pair, problems[-1] + 1 + rows, problems), pair)

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        return np.minimum(self.index["length"][ids], self.max_length).astype(np.int64)

    def shared(self, first: int, second: int) -> int:
        """How many tokens two roll-outs have in common at least, for first <= second, without reading them."""
        if self.index["problem"][first] != self.index["problem"][second]:
            return 0
        lengths, both = self.index["length"], [first, second]
        most = min(int(lengths[first]), self.max_length)
        if self.truncation == "middle" and lengths[both].max() > self.max_length:
            most = min(most, int(self.index["start"][both].min()))  # Each goes on from another place.
        return int(self.index["shared"][first + 1 : second + 1].min(initial=most))

    def example(self, roll_out: int) -> Example:
        table, row = self._row_of(roll_out)
        slot, label, problem = (self.index[name][roll_out].item() for name in ("slot", "label", "problem"))
        return table.example(row, slot, label, problem).cut(self.max_length, self.truncation)

    def place(self, roll_out: int) -> str:
        table, row = self._row_of(roll_out)
        return table.place(row)

    def _row_of(self, roll_out: int) -> tuple[TokenTable, int]:
        row = int(self.index["row"][roll_out])
        source = bisect(self.first_rows, row) - 1
        return self.tables[source], row - self.first_rows[source]

    def by_source(self) -> list["RollOuts"]:
        """A mixture's sources, or else the one."""
        parts = np.split(self.selected, np.cumsum(self.source_sizes[:-1], dtype=int))
        return [replace(self, selected=selected, source_sizes=()) for selected in parts]

    def only(self, problems: np.ndarray) -> "RollOuts":
        return replace(self, selected=self.selected[np.isin(self.index["problem"][self.selected], problems)])

    def split(self, count: int) -> tuple["RollOuts", "RollOuts"]:
        """`count` whole problems, and the rest. They are the same for every seed, so that runs compare."""
        chosen = np.random.RandomState(0).permutation(self.problems)[:count]
        return self.only(chosen), self.only(np.setdiff1d(self.problems, chosen))


def load_roll_outs(
    table: TokenTable, name: str, max_length: int, vocabulary: int, soft_labels: bool, truncation: Truncation = "end"
) -> RollOuts:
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
        refuse(
            index["fraction"] > 0,
            "fraction",
            "label {:g} is not 0, 1 or 2. Fractions need --num-labels 1, no pairs, and no saved head with 3 labels.",
        )

    kept_first = "start" if truncation == "middle" else "first"
    empty, no_room = index["first"] == index["length"], index[kept_first] >= max_length
    usable = ~empty & ~no_room
    if not usable.any():
        refuse(
            no_room,
            kept_first,
            f"no supervised token in any row: this roll-in alone has {{}}, and --max-length is {max_length}",
        )
        refuse(empty, "start", "no supervised token in any row: every roll-out is empty or masked")
        raise UserError(f"{name} holds no roll-outs")
    notes = {
        "skipped, as they are empty or all masked": empty,
        f"skipped, as the roll-in fills --max-length {max_length}": no_room & ~empty,
        f"truncated to --max-length {max_length}": usable & (index["length"] > max_length),
    }
    for note, which in notes.items():
        if which.any():
            log.warning("%s: %d of %d roll-outs %s", name, which.sum(), len(which), note)
    return RollOuts((table,), index, np.flatnonzero(usable), max_length, truncation)


def _build_index(table: TokenTable) -> Iterator[pa.RecordBatch]:
    """The only pass over the tokens. It works on whole arrays, a problem at a time."""
    identities, prompts = table.problems().T
    _, first_row, inverse = np.unique(identities, return_index=True, return_inverse=True)
    rows = np.argsort(first_row[inverse], kind="stable")
    problems = np.split(rows, np.flatnonzero(np.diff(inverse[rows])) + 1)
    entries: list[tuple] = []
    with progress(len(problems), every=10) as report:
        for problem, members in enumerate(problems):
            found = [entry for row in members.tolist() for entry in _read_row(table, row)]
            previous = np.empty(0, np.int32)
            for tokens, row, slot, facts in sorted(found, key=lambda entry: entry[:3]):
                sequence = np.frombuffer(tokens, np.int32)
                entry = {"problem": problem, "row": row, "slot": slot, **facts}
                entry |= {"identity": identities[row], "prompt": prompts[row]}
                entry["shared"], previous = common_prefix(previous, sequence), sequence
                entries.append(tuple(entry[name] for name in _SCHEMA.names))
            if len(entries) >= 65536 or problem == len(problems) - 1:
                batch, entries = np.array(entries, INDEX), []
                yield pa.record_batch([batch[name] for name in _SCHEMA.names], schema=_SCHEMA)
            report(problem, f"indexed {problem:,} of {len(problems):,} problems")


def _read_row(table: TokenTable, row: int) -> list[tuple[bytes, int, int, dict[str, Any]]]:
    entries = []
    try:
        for slot, label in enumerate(table.labels(row)):
            example = table.example(row, slot, label)
            ids, spans = example.ids, example.spans
            if ids.min(initial=0) < 0:
                raise UserError(f"token id {ids.min()} is outside the vocabulary")
            tokens = ids.astype(np.int32).tobytes()
            supervision = "" if example.is_plain else repr([spans, example.stepwise])
            facts = {
                "start": example.start,
                "length": len(ids),
                "first": spans[0].start if spans else len(ids),
                "label": label,
                "fraction": max(x % 1 for x in (label, *(span.label for span in spans))),
                "pair": table.is_pair(row),
                "max_id": ids.max(initial=0),
                "digest": xxhash.xxh3_64_intdigest(tokens + supervision.encode()),
            }
            entries.append((tokens, row, slot, facts))
    except UserError:
        with located(table.place(row)):
            raise
    return entries
