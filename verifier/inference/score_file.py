"""Scoring a file of any size: in chunks, which ranks share and which outlive a kill."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from verifier.data.batching.token_table import CACHE_VERSION
from verifier.data.columns import SCORE_COLUMNS, Columns
from verifier.data.example import Example
from verifier.data.io.outputs import OutputFile, written_columns
from verifier.data.io.readers import Row
from verifier.data.io.sources import Source
from verifier.data.io.writers import write_rows
from verifier.data.rows.layouts import Group, read_groups
from verifier.inference.base import Extras, Score
from verifier.inference.config import ScorerConfig
from verifier.inference.encoder import Encoder
from verifier.inference.engine import Engine, load_on_every_rank
from verifier.models.io.trained_prompts import TRAINED_COLUMN, read_trained_prompts, trained_problems
from verifier.runtime.console import log, progress
from verifier.runtime.errors import UserError, located
from verifier.runtime.hardware import is_gpu
from verifier.runtime.journal import Journal, open_journal
from verifier.runtime.ranks import Ranks

_CHUNK_ROLL_OUTS = 512
_CPU_CHUNK, _GPU_CHUNK = 1 << 15, 1 << 20  # characters or ids: seconds to a minute of work


@dataclass(frozen=True)
class ScoringJob:
    source: Source
    columns: Columns
    encoder: Encoder
    engine: Engine
    extras: Extras
    trained: frozenset[int] = frozenset()
    """The problems that the model was trained on."""
    skips_trained: bool = False
    """They get no values."""

    @property
    def added_columns(self) -> list[str]:
        if self.extras.prompts_only:
            return ["prompt_value"]
        wanted = {"value": True, TRAINED_COLUMN: True, "truncated": self.encoder.overlong == "truncate"}
        wanted |= dict.fromkeys(["token_values", "token_texts", "token_mask"], self.extras.token_values)
        wanted |= {"step_values": self.columns.steps, "turn_values": self.extras.turns}
        return [name for name, added in (wanted | {"token_offsets": self.extras.offsets}).items() if added]

    def rows(self) -> Iterator[Group]:
        return read_groups(self.source, self.columns, self.extras.prompts_only)

    def skips(self, group: Group) -> bool:
        return self.skips_trained and group.problem in self.trained

    def chunks(self) -> Iterator[list[Group]]:
        chunk: list[Group] = []
        count = size = 0
        for group in filterfalse(self.skips, self.rows()):
            chunk.append(group)
            count, size = count + max(1, len(group.transcripts)), size + group.size
            if count >= _CHUNK_ROLL_OUTS or size >= (_GPU_CHUNK if is_gpu(self.engine.device) else _CPU_CHUNK):
                yield chunk
                chunk, count, size = [], 0, 0
        if chunk:
            yield chunk

    def encode(self, chunk: list[Group]) -> list[Example | None]:
        places = [group.place for group in chunk for _ in group.transcripts]
        transcripts = [transcript for group in chunk for transcript in group.transcripts]
        return self.encoder.encode(transcripts, self.extras, places)

    def score(self, chunk: list[Group]) -> dict[str, Any]:
        """The columns to add to each row, and counts for the summary."""
        encoded = self.encode(chunk)
        scores = self.engine.run(encoded, self.extras.token_values)
        rows, start = [], 0
        for group in chunk:
            stop = start + len(group.transcripts)
            added = self._added(group, encoded[start:stop], scores[start:stop])
            rows.append({name: cells[0] if group.flat else cells for name, cells in added.items()})
            start = stop
        counts = Counter("skipped" if not score else "truncated" if score.truncated else "scored" for score in scores)
        return {"rows": rows, "counts": counts}

    def _added(self, group: Group, encoded: list[Example | None], scores: list[Score | None]) -> dict[str, list[Any]]:
        """One row's new columns, with a cell for each of its roll-outs."""
        added: dict[str, list[Any]] = {"value": [score and score.value for score in scores]}
        if self.extras.prompts_only:
            return {"prompt_value": added["value"]}
        if self.columns.steps:
            steps = [len(transcript.step_ends) for transcript in group.transcripts]
            added["step_values"] = list(map(_step_values, scores, steps))
        if self.extras.turns:
            added["turn_values"] = [score and score.turn_values for score in scores]
        if self.extras.token_values:
            added["token_values"] = [score and score.token_values for score in scores]
            if prompt_format := self.encoder.prompt_format:
                added["token_texts"] = [item and prompt_format.token_texts(item.ids[item.start :]) for item in encoded]
            masks = [_token_mask(item) if item else None for item in encoded]
            if any(0 in mask for mask in masks if mask):
                added["token_mask"] = masks
        if self.extras.offsets:
            added["token_offsets"] = [score and score.offsets for score in scores]
        if self.encoder.overlong == "truncate":
            added["truncated"] = [not score or score.truncated for score in scores]
        return added

    def check(self, journal: Journal) -> int:
        """Count the rows, and read this rank's share: a bad one should show now, and not after hours of scoring."""
        rows, formats = 0, set()
        for number, chunk in enumerate(self.chunks()):
            if journal.is_mine(number) and number not in journal:
                self.encode(chunk)
            for group in chunk:
                if self.encoder.prompt_format and group.collected_in and group.collected_in not in formats:
                    formats.add(group.collected_in)
                    with located(group.place):
                        self.encoder.prompt_format.as_collected(group.collected_in)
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

    def plan_columns(self, output: OutputFile) -> dict[str, str | None]:
        """What becomes of the input's columns that this scoring's would replace, or would be mistaken for."""
        needed, names, look_written = self.added_columns, set[str](), True
        for _, row in self.source.rows(self.columns):
            names.update(row)
            look_written = look_written and _is_value(row.get(needed[0], "absent"))
        written = written_columns(self.source.files)
        if needed[0] == "value" and "value" in names:
            needed += [name for name in SCORE_COLUMNS if name not in needed and (look_written or name in written)]
        if taken := [name for name in needed if name in names and self.columns.knows(name)]:
            raise UserError(f"scoring writes a column {taken[0]!r}, and a flag names the input's: rename that one")
        return output.plan_columns(needed, names, written, look_written)

    def write(self, journal: Journal, output: OutputFile, plan: dict[str, str | None], stamp: str) -> None:
        counts: Counter[str] = Counter()
        added_columns = written_columns(self.source.files) - plan.keys() | set(self.added_columns)

        def scores() -> Iterator[Row]:
            counts.clear()
            for part in map(journal.read, range(len(journal))):
                counts.update(part["counts"])
                yield from part["rows"]

        def rows() -> Iterator[Row]:
            scored = scores()
            for group in self.rows():
                kept = {new: cell for name, cell in group.row.items() if (new := plan.get(name, name)) is not None}
                added = dict.fromkeys(self.added_columns) if self.skips(group) else next(scored)
                yield kept | added | ({TRAINED_COLUMN: group.problem in self.trained} if self.trained else {})

        if self.source.stamp != stamp:
            raise UserError(f"{self.source.name} changed while it was being scored: run again")
        journal.scan()
        known = [field for schema in self.source.schemas for field in schema if field.name not in plan]
        write_rows(output, rows, known, added_columns)
        log.info(f"Wrote {output.path}: {counts.total():,} roll-outs")
        for fate, why in (("truncated", ""), ("skipped", " or all masked")):
            if counts[fate]:
                limit = self.encoder.max_length
                log.warning(f"{counts[fate]:,} roll-outs were longer than {limit} tokens{why}, and were {fate}")


def scored_output(path: Path, source: Source, columns: Columns, command: str, prompts_only: bool = False) -> OutputFile:
    """A file of scores looks like the input, with a column more."""
    first_row = next((row for _, row in source.rows(columns)), {})
    marks = {*first_row} - {*SCORE_COLUMNS, TRAINED_COLUMN} | {"prompt_value" if prompts_only else "value"}
    in_place = command == "score" and path.exists() and any(x.exists() and path.samefile(x) for x in source.files)
    return OutputFile(path, command, marks, in_place=in_place)


def score_file(
    model_path: str,
    source: Source,
    output: OutputFile,
    columns: Columns,
    config: ScorerConfig,
    extras: Extras,
    ranks: Ranks,
    skip_trained: bool = False,
) -> None:
    """`skip_trained` gives no values to the problems that the model was trained on, unless that is all of them."""
    encoder, engine = load_on_every_rank(model_path, config, ranks)
    encoder.check(extras)
    if warning := encoder.warning(extras):
        log.warning("%s", warning)
    if columns.reference_key and not encoder.record.reference_key:
        raise UserError(f"{model_path} was trained with no reference, so it cannot read --reference-key")
    columns = replace(columns, reference_key=columns.reference_key or encoder.record.reference_key)
    if columns.reference_key:
        log.info("The model reads a reference, from column %r", columns.reference_column)
    job, stamp = ScoringJob(source, columns, encoder, engine, extras), source.stamp
    plan = ranks.on_first(lambda: job.plan_columns(output))
    if engine.folder and not extras.prompts_only and (prompts := read_trained_prompts(engine.folder)):
        trained, problems = trained_problems(((x.problem, x.prompt) for x in job.rows()), prompts)
        job = replace(job, trained=trained, skips_trained=skip_trained and len(trained) < problems)
        if trained:
            log.info(
                f"{len(trained):,} of the {problems:,} problems were trained on, as the column {TRAINED_COLUMN} says"
            )
    identity = [
        [CACHE_VERSION, stamp, *(getattr(columns, field.name) for field in fields(Columns))],
        [engine.weights, encoder.prompt_format and encoder.prompt_format.fingerprint, engine.temperature],
        [encoder.max_length, encoder.overlong, encoder.truncation, engine.model.compute_dtype, ranks.device.type],
        [*extras, repr(encoder.record), job.skips_trained and sorted(job.trained)],
    ]
    log.info("Scoring %s", source.name)
    with open_journal(output.path, identity, ranks) as journal:
        total = ranks.run_on_all(lambda: job.check(journal))[0]
        job.work(journal, total)
        ranks.wait_for_all()
        ranks.on_first(lambda: job.write(journal, output, plan, stamp))


def _step_values(score: Score | None, steps: int) -> list[float | None] | None:
    """Always one for each step: None for a step whose end was truncated away."""
    if not score or score.step_values is None:
        return None
    return score.step_values + [None] * (steps - len(score.step_values))


def _token_mask(item: Example) -> list[int]:
    return np.isin(np.arange(item.start, len(item.ids)), item.written).astype(int).tolist()


def _is_value(cell: Any) -> bool:
    if isinstance(cell, list):
        return all(map(_is_value, cell))
    return cell is None or (isinstance(cell, float) and 0 <= cell <= 1)
