"""Scoring a file of any size: in chunks, which ranks share and which outlive a kill."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from verifier.console import log, progress
from verifier.data.columns import Columns
from verifier.data.layouts import Group, located, read_group, typed_row
from verifier.data.readers import Row
from verifier.data.sources import Source, choose_split, open_splits
from verifier.data.writers import check_output_path, parquet_schema, write_rows
from verifier.errors import UserError
from verifier.inference.config import ScorerConfig
from verifier.inference.encoder import Encoded, Encoder
from verifier.inference.engine import Engine, load_engine
from verifier.models.folders import find_model, weights_fingerprint
from verifier.parts import open_parts
from verifier.ranks import Ranks

ADDED = ("value", "token_values", "token_texts", "truncated")
_CHUNK_ROLL_OUTS = 512
_CHUNK_SIZE = {"cpu": 1 << 15, "cuda": 1 << 20}  # characters or ids: seconds to a minute of work


class Entry(NamedTuple):
    place: str
    row: Row
    group: Group


@dataclass(frozen=True)
class Job:
    source: Source
    columns: Columns
    encoder: Encoder
    engine: Engine
    token_values: bool

    def chunks(self) -> Iterator[list[Entry]]:
        chunk: list[Entry] = []
        count = size = 0
        for place, row in self.source.rows():
            with located(place):
                row = typed_row(row, self.columns)
                group = read_group(row, self.columns)
            chunk.append(Entry(place, row, group))
            count, size = count + max(1, len(group.completions)), size + group.size
            if count >= _CHUNK_ROLL_OUTS or size >= _CHUNK_SIZE[self.engine.device.type]:
                yield chunk
                chunk, count, size = [], 0, 0
        if chunk:
            yield chunk

    def encode(self, chunk: list[Entry]) -> list[Encoded | None]:
        places = [entry.place for entry in chunk for _ in entry.group.completions]
        return self.encoder.encode([triple for entry in chunk for triple in entry.group.triples], places)

    def score(self, chunk: list[Entry]) -> dict[str, Any]:
        """The columns to add to each row, and counts for the summary."""
        encoded = self.encode(chunk)
        scores = self.engine.run(encoded, self.token_values)
        added: dict[str, list[Any]] = {"value": [score and score.value for score in scores]}
        if self.token_values:
            added["token_values"] = [score and score.token_values for score in scores]
            if prompt_format := self.encoder.prompt_format:
                added["token_texts"] = [item and prompt_format.token_texts(item.ids[item.start :]) for item in encoded]
        if self.encoder.overlong == "truncate":
            added["truncated"] = [not score or score.truncated for score in scores]

        rows, start = [], 0
        for entry in chunk:
            stop = start + len(entry.group.completions)
            rows.append(
                {name: cells[start] if entry.group.flat else cells[start:stop] for name, cells in added.items()}
            )
            start = stop
        counts = Counter("skipped" if not score else "truncated" if score.truncated else "whole" for score in scores)
        return {"rows": rows, "counts": counts}


def score_file(
    model_path: str,
    data_path: str,
    output: Path,
    columns: Columns,
    config: ScorerConfig,
    token_values: bool,
    ranks: Ranks,
) -> None:
    check_output_path(output)
    source = ranks.first_then_rest(lambda: choose_split(open_splits(data_path), "train"))
    folder = ranks.first_then_rest(lambda: find_model(model_path))
    encoder, engine = ranks.first_then_rest(lambda: load_engine(folder, config, ranks.device))
    job = Job(source, columns, encoder, engine, token_values)
    stamp = source.stamp
    identity = [
        [stamp, *(getattr(columns, field.name) for field in fields(Columns))],
        [weights_fingerprint(folder), encoder.prompt_format and encoder.prompt_format.fingerprint],
        [encoder.max_length, encoder.overlong, engine.model.compute_dtype, ranks.device.type, token_values],
    ]
    known = pa.schema([field for field in source.schema or () if field.name not in ADDED])
    log.info("Scoring %s with %s", source.name, folder)

    with open_parts(output, identity, ranks) as parts:

        def check() -> int:
            """A bad row should show now, and not after hours of scoring."""
            rows = 0
            for number, chunk in enumerate(job.chunks()):
                if number == 0:
                    _warn_about(chunk[0], columns)
                if parts.is_mine(number) and number not in parts:
                    job.encode(chunk)
                rows += len(chunk)
            if not rows:
                raise UserError(f"{source.name} holds no rows")
            if ranks.first and output.suffix.lower() == ".parquet":
                parquet_schema((entry.row for chunk in job.chunks() for entry in chunk), known)
            return rows

        def work() -> None:
            began, seen, resumed = time.monotonic(), 0, 0
            with progress(total, every=10) as report:
                for number, chunk in enumerate(job.chunks()):
                    seen += len(chunk)
                    if parts.is_mine(number) and number in parts:
                        resumed = seen
                    elif parts.is_mine(number):
                        parts.write({number: job.score(chunk)})
                        left = (time.monotonic() - began) * (total - seen) / (seen - resumed)
                        report(seen, f"scored {seen:,} of {total:,} rows  ETA {timedelta(seconds=round(left))}")

        counts: Counter[str] = Counter()

        def scored_rows() -> Iterator[Row]:
            counts.clear()
            parts.scan()
            for number, chunk in enumerate(job.chunks()):
                part = parts.read(number)
                counts.update(part["counts"])
                for entry, added in zip(chunk, part["rows"], strict=True):
                    yield {name: cell for name, cell in entry.row.items() if name not in ADDED} | added
            if source.stamp != stamp:
                raise UserError(f"{source.name} changed while it was being scored: run again")

        total = ranks.together(check)[0]
        ranks.together(work)
        ranks.on_first(lambda: write_rows(output, scored_rows, known))
    log.info(f"Wrote {output}: {total:,} rows, {counts.total():,} roll-outs")
    for fate in ("truncated", "skipped"):
        if counts[fate]:
            log.warning(f"{counts[fate]:,} roll-outs were longer than {encoder.max_length} tokens, and were {fate}")


def _warn_about(first: Entry, columns: Columns) -> None:
    if stale := [name for name in ADDED if name in first.row]:
        log.warning("the input has columns of an earlier scoring, which are replaced: %s", ", ".join(stale))
    label = columns.find("label", first.row)
    if label and len(first.group.completions) > 1 and not isinstance(first.row[label], list):
        log.warning("%s has one label and a list of completions. If that is a list of steps, pass --steps", first.place)
