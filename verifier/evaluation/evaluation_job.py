"""From one or several scored files of the same roll-outs to the summary and the report."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from verifier.data.columns import Columns
from verifier.data.io.outputs import OutputFile
from verifier.data.io.sources import Source
from verifier.evaluation.comparison import compare, show_comparison
from verifier.evaluation.labelled_rows import labelled_rows
from verifier.evaluation.matching import Side, aligned, read_side, shared_roll_outs
from verifier.evaluation.outcomes import gather_outcomes
from verifier.evaluation.printout import show_summary
from verifier.evaluation.report import write_report
from verifier.evaluation.scored_file import ScoredRollOut, read_scored
from verifier.evaluation.summary import summarize
from verifier.evaluation.trained import find_trained
from verifier.runtime.console import log
from verifier.runtime.files import as_json


@dataclass(frozen=True)
class EvaluationJob:
    names: list[str]
    """One for each side."""
    columns: Columns
    first_error_key: str | None
    step_threshold: float
    skip_trained: bool
    _sources: dict[int, Source] = field(default_factory=dict)
    _sides: dict[int, Side] = field(default_factory=dict)

    def add(self, side: int, source: Source) -> None:
        self._sources[side] = source
        if len(self.names) > 1:
            self._sides[side] = read_side(self.names[side], self._read(side))

    def run(self, title: str, summary_file: OutputFile, report_file: OutputFile) -> dict[str, Any]:
        sides = [aligned(self._sides[0], self._sides[i]) if i else self._sides[0] for i in sorted(self._sides)]

        def roll_outs() -> Iterator[ScoredRollOut]:
            return shared_roll_outs(self._read(0), sides) if sides else self._read(0)

        trained = find_trained([self._sources[i] for i in sorted(self._sources)], self.columns)
        skipping = trained and self.skip_trained and trained.problems < trained.of_problems
        left_out = trained.roll_outs if trained and skipping else frozenset()
        flattered = bool(trained) and not skipping
        outcomes = gather_outcomes(roll_outs(), self.step_threshold, left_out)
        summary = summarize(outcomes, not sides or sides[0].probabilities, flattered)
        if trained:
            fate = "which flatters every metric here" if flattered else "and are left out"
            summary["notes"].insert(
                0, f"{trained.problems:,} of the {trained.of_problems:,} problems were trained on, {fate}."
            )
        if sides:
            summary["comparison"] = compare(sides, outcomes, left_out, flattered)
        with summary_file.writing() as summary_draft:  # Neither appears unless both could be written.
            summary_draft.write_text(as_json(summary))
            with report_file.writing() as report_draft:
                write_report(report_draft, title, summary, outcomes, roll_outs())
        show_summary(summary)
        if sides:
            show_comparison(summary)
        log.info("Wrote %s and %s", report_file.path, summary_file.path.name)
        return summary

    def _read(self, side: int) -> Iterator[ScoredRollOut]:
        compared = len(self.names) > 1
        needed = ["value", "step_values"] if self.first_error_key and not compared else ["value"]
        rows = labelled_rows(self._sources[side], self.columns, self.first_error_key)
        return (item for _, item in read_scored(rows, self.columns, compared, needed))
