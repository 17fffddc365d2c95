"""Scoring a file of any size: in chunks, which ranks share and which outlive a kill."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from verifier.data.batching.token_table import CACHE_VERSION
from verifier.data.columns import SCORE_COLUMNS, Columns
from verifier.data.example import Example
from verifier.data.io.outputs import check_not_input
from verifier.data.io.readers import Row
from verifier.data.io.sources import Source, choose_split, open_splits
from verifier.data.io.writers import check_output_path, write_rows
from verifier.data.rows.layouts import COLLECTED, Group, read_group, read_prompt_group
from verifier.inference.base import Extras, Score
from verifier.inference.config import ScorerConfig
from verifier.inference.encoder import Encoder
from verifier.inference.engine import Engine, load_on_every_rank
from verifier.models.io.trained_prompts import read_trained_prompts
from verifier.runtime.console import log, progress
from verifier.runtime.errors import UserError, located
from verifier.runtime.hardware import is_gpu
from verifier.runtime.journal import Journal, open_journal
from verifier.runtime.ranks import Ranks

_CHUNK_ROLL_OUTS = 512
_CPU_CHUNK, _GPU_CHUNK = 1 << 15, 1 << 20  # characters or ids: seconds to a minute of work


class InputRow(NamedTuple):
    place: str
    row: Row
    group: Group


@dataclass(frozen=True)
class ScoringJob:
    source: Source
    columns: Columns
    encoder: Encoder
    engine: Engine
    extras: Extras
    left_out: frozenset[int] = frozenset()
    """Problems."""

    def chunks(self) -> Iterator[list[InputRow]]:
        chunk: list[InputRow] = []
        count = size = 0
        for place, row in self.source.rows(self.columns):
            with located(place):
                group = (read_prompt_group if self.extras.prompts_only else read_group)(row, self.columns)
            if group.problem in self.left_out:
                continue
            chunk.append(InputRow(place, row, group))
            count, size = count + max(1, len(group.completions)), size + group.size
            if count >= _CHUNK_ROLL_OUTS or size >= (_GPU_CHUNK if is_gpu(self.engine.device) else _CPU_CHUNK):
                yield chunk
                chunk, count, size = [], 0, 0
        if chunk:
            yield chunk

    def trained_problems(self) -> tuple[frozenset[int], int]:
        """Those that the model was trained on, and the number of all. Trials of two tasks can begin alike by chance,
        so a problem counts if most of its rows have a prompt that was trained on.
        """
        prompts = read_trained_prompts(self.engine.folder) if self.engine.folder else set()
        lead: Counter[int] = Counter()
        for chunk in self.chunks() if prompts else ():
            for _, _, group in chunk:
                if group.problem:
                    lead[group.problem] += 1 if group.prompt in prompts else -1
        return frozenset(problem for problem, count in lead.items() if count > 0), len(lead)

    def encode(self, chunk: list[InputRow]) -> list[Example | None]:
        places = [entry.place for entry in chunk for _ in entry.group.completions]
        transcripts = [transcript for entry in chunk for transcript in entry.group.transcripts]
        return self.encoder.encode(transcripts, self.extras, places)

    def score(self, chunk: list[InputRow]) -> dict[str, Any]:
        """The columns to add to each row, and counts for the summary."""
        encoded = self.encode(chunk)
        scores = self.engine.run(encoded, self.extras.token_values)
        rows, start = [], 0
        for entry in chunk:
            stop = start + len(entry.group.completions)
            added = self._added(entry, encoded[start:stop], scores[start:stop])
            rows.append({name: cells[0] if entry.group.flat else cells for name, cells in added.items()})
            start = stop
        counts = Counter("skipped" if not score else "truncated" if score.truncated else "scored" for score in scores)
        return {"rows": rows, "counts": counts}

    def _added(
        self, entry: InputRow, encoded: list[Example | None], scores: list[Score | None]
    ) -> dict[str, list[Any]]:
        """One row's new columns, with a cell for each of its roll-outs."""
        added: dict[str, list[Any]] = {"value": [score and score.value for score in scores]}
        if self.extras.prompts_only:
            return {"prompt_value": added["value"]}
        if self.columns.steps:
            steps = [len(transcript.step_ends) for transcript in entry.group.transcripts]
            added["step_values"] = list(map(_step_values, scores, steps))
        if self.extras.turns:
            added["turn_values"] = [score and score.turn_values for score in scores]
        if self.extras.token_values:
            added["token_values"] = [score and score.token_values for score in scores]
            if prompt_format := self.encoder.prompt_format:
                added["token_texts"] = [item and prompt_format.token_texts(item.ids[item.start :]) for item in encoded]
            masks = [_token_mask(item) if item else None for item in encoded]
            if "token_mask" in entry.row or any(0 in mask for mask in masks if mask):
                added["token_mask"] = masks
        if self.extras.offsets:
            added["token_offsets"] = [x.offsets.tolist() if x and x.offsets is not None else None for x in encoded]
        if self.encoder.overlong == "truncate":
            added["truncated"] = [not score or score.truncated for score in scores]
        return added

    def check(self, journal: Journal) -> int:
        """Count the rows, and read this rank's share: a bad one should show now, and not after hours of scoring."""
        rows, formats = 0, set()
        for number, chunk in enumerate(self.chunks()):
            if number == 0 and not self.extras.prompts_only:
                _warn_about(chunk[0], self.columns)
            if journal.is_mine(number) and number not in journal:
                self.encode(chunk)
            for place, row, _ in chunk:
                if self.encoder.prompt_format and row.keys() >= COLLECTED and str(row["prompt_format"]) not in formats:
                    formats.add(str(row["prompt_format"]))
                    with located(place):
                        self.encoder.prompt_format.as_collected(row["prompt_format"])
            rows += len(chunk)
        if not rows:
            raise UserError(f"{self.source.name} holds no rows")
        return rows

    def work(self, journal: Journal, total: int) -> None:
        began, seen, resumed = time.monotonic(), 0, 0
        with progress(total, every=10) as report:
            for number, chunk in enumerate(self.chunks()):
                seen += len(chunk)
                if journal.is_mine(number) and number in journal:
                    resumed = seen
                elif journal.is_mine(number):
                    journal.write({number: self.score(chunk)})
                    left = (time.monotonic() - began) * (total - seen) / (seen - resumed)
                    report(seen, f"scored {seen:,} of {total:,} rows  ETA {timedelta(seconds=round(left))}")

    def write(self, journal: Journal, output: Path, stamp: str) -> None:
        counts: Counter[str] = Counter()

        def rows() -> Iterator[Row]:
            counts.clear()
            for number, chunk in enumerate(self.chunks()):
                part = journal.read(number)
                counts.update(part["counts"])
                for entry, added in zip(chunk, part["rows"], strict=True):
                    stale = SCORE_COLUMNS if "value" in entry.row and "value" in added else ()
                    yield {name: cell for name, cell in entry.row.items() if name not in stale} | added

        if self.source.stamp != stamp:
            raise UserError(f"{self.source.name} changed while it was being scored: run again")
        journal.scan()
        write_rows(
            output,
            rows,
            [
                field
                for schema in self.source.schemas
                for field in schema
                if field.name not in (*SCORE_COLUMNS, "prompt_value")
            ],
        )
        log.info(f"Wrote {output}: {counts.total():,} roll-outs")
        for fate, why in (("truncated", ""), ("skipped", " or all masked")):
            if counts[fate]:
                limit = self.encoder.max_length
                log.warning(f"{counts[fate]:,} roll-outs were longer than {limit} tokens{why}, and were {fate}")


def score_file(
    model_path: str,
    data_path: str,
    output: Path,
    columns: Columns,
    config: ScorerConfig,
    extras: Extras,
    ranks: Ranks,
    skip_trained: bool = False,
) -> str | None:
    """Returns what a reader of the output should know about problems that the model was trained on."""
    check_output_path(output)
    check_not_input(data_path, output, in_place=True)
    source = ranks.first_then_rest(lambda: choose_split(open_splits(data_path), "train"))
    encoder, engine = load_on_every_rank(model_path, config, ranks)
    encoder.check(extras)
    if warning := encoder.warning(extras):
        log.warning("%s", warning)
    job, stamp = ScoringJob(source, columns, encoder, engine, extras), source.stamp
    trained, problems = job.trained_problems()
    note = f"{len(trained):,} of the {problems:,} problems were trained on" if trained else None
    if note and skip_trained:
        if len(trained) == problems:
            raise UserError(f"{note}, so --skip-trained leaves none")
        job, note = replace(job, left_out=trained), f"{note}, and are left out"
    elif note:
        note += ", which flatters the model. `evaluate --model-path ... --skip-trained` leaves them out"
    if note:
        log.warning("%s", note)
    identity = [
        [CACHE_VERSION, stamp, *(getattr(columns, field.name) for field in fields(Columns))],
        [engine.weights, encoder.prompt_format and encoder.prompt_format.fingerprint, engine.temperature],
        [encoder.max_length, encoder.overlong, encoder.truncation, engine.model.compute_dtype, ranks.device.type],
        [*extras, repr(encoder.record), skip_trained],
    ]
    log.info("Scoring %s", source.name)
    with open_journal(output, identity, ranks) as journal:
        total = ranks.together(lambda: job.check(journal))[0]
        job.work(journal, total)
        ranks.wait_for_all()
        ranks.on_first(lambda: job.write(journal, output, stamp))
    return note


def _step_values(score: Score | None, steps: int) -> list[float | None] | None:
    """Always one for each step: None for a step whose end was truncated away."""
    if not score or score.step_values is None:
        return None
    return score.step_values + [None] * (steps - len(score.step_values))


def _token_mask(item: Example) -> list[int]:
    return np.isin(np.arange(item.start, len(item.ids)), item.written).astype(int).tolist()


def _warn_about(first: InputRow, columns: Columns) -> None:
    if "value" in first.row:
        stale = ", ".join(name for name in SCORE_COLUMNS if name in first.row)
        log.warning("the input has columns of an earlier scoring, which give way to this one's: %s", stale)
    label = None if first.group.pair else columns.find("label", first.row)
    if label and len(first.group.completions) > 1 and not isinstance(first.row[label], list):
        log.warning("%s has one label and a list of completions. If that is a list of steps, pass --steps", first.place)
