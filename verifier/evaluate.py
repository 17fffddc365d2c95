"""`verifier evaluate`."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from verifier.cli import run_command
from verifier.data.columns import Columns
from verifier.inference.config import ScorerConfig
from verifier.runtime.console import log
from verifier.runtime.errors import UserError, flag
from verifier.runtime.files import write_json


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(ScorerConfig, Columns):
    """Show whether values pick out correct roll-outs: a verdict and tables here, and summary.json and report.html."""

    data_path: str
    """Roll-outs with labels or gold answers: the output of `verifier score`, unless --model-path is given."""
    output_dir: Path
    """Where the report goes."""
    model_path: str | None = None
    """Score the data with this model first, into scored.jsonl in the output folder."""
    skip_trained: bool = False
    """Leave out the problems that --model-path was trained on, so that its training file gives the held-out ones."""
    compare: tuple[str, ...] = ()
    """Other scored files of the same roll-outs, or models to score them with, to set beside the first. Any scale."""
    first_error_key: str | None = None
    """With --steps, the column of each solution's first wrong step, counted from 0, or -1 if there is none."""
    step_threshold: float = 0.5
    """With --steps, the first step valued under this is the predicted first error."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [flag(field.name) for field in fields(ScorerConfig) if getattr(self, field.name) != field.default]
        if given and not self.model_path and not any(map(_is_model, self.compare)):
            raise UserError(f"{given[0]} applies while scoring: add --model-path, or pass it to `verifier score`")
        if self.skip_trained and (self.compare or not self.model_path):
            raise UserError("--skip-trained needs --model-path, and takes no --compare")
        if not self.steps and (self.first_error_key or self.step_threshold != EvaluateConfig.step_threshold):
            raise UserError("--first-error-key and --step-threshold need --steps")
        if not 0 <= self.step_threshold <= 1:
            raise UserError(f"--step-threshold must be from 0 to 1, and is {self.step_threshold}")


def _is_model(name: str) -> bool:
    """A folder or a hub name. A name with a data file's suffix is a file even if it is missing."""
    from verifier.data.io.readers import READERS, format_of

    path = Path(name).expanduser()
    return path.is_dir() or not (path.is_file() or format_of(path) in READERS)


def main(args: list[str] | None = None) -> None:
    run_command("evaluate", EvaluateConfig, evaluate, args)


def evaluate(config: EvaluateConfig) -> dict[str, Any]:
    from verifier.data.io.outputs import check_not_input
    from verifier.data.io.sources import choose_split, open_splits
    from verifier.data.rows.advice import advise
    from verifier.data.rows.preflight import preflight
    from verifier.evaluation.comparison import compare, show_comparison
    from verifier.evaluation.labelled_rows import check_outcomes
    from verifier.evaluation.matching import aligned, read_side, shared_roll_outs
    from verifier.evaluation.outcomes import gather_outcomes
    from verifier.evaluation.printout import show_summary
    from verifier.evaluation.report import write_report
    from verifier.evaluation.scored_file import ScoredRollOut, read_scored
    from verifier.evaluation.summary import summarize

    def read(path: str) -> Iterator[ScoredRollOut]:
        source = choose_split(open_splits(path), "train")
        return read_scored(source, config, config.first_error_key, any_scale=bool(config.compare))

    preflight(config.data_path, config)
    source = choose_split(open_splits(config.data_path), "train")
    names = [config.model_path or config.data_path, *config.compare]
    to_score = {0: config.output_dir / "scored.jsonl"} if config.model_path else {}
    to_score |= {i: config.output_dir / f"scored-{i + 1}.jsonl" for i, x in enumerate(names) if i and _is_model(x)}
    report, summary_path = config.output_dir / "report.html", config.output_dir / "summary.json"
    check_not_input(config.data_path, summary_path, report, *(path for i, path in to_score.items() if i))
    for name in (name for name in config.compare if not _is_model(name)):
        check_not_input(name, summary_path, report, *to_score.values())
    config.output_dir.mkdir(parents=True, exist_ok=True)
    advise(source, config)
    # Files are read first, so that their faults show before any time is spent on scoring.
    files = {i: read_side(x, read(x)) for i, x in enumerate(names) if config.compare and i not in to_score}
    notes = []
    if to_score:
        from verifier.inference.base import Extras
        from verifier.inference.score_file import score_file
        from verifier.runtime.ranks import join_ranks

        check_outcomes(source, config, config.first_error_key)
        with join_ranks() as ranks:
            for i, path in to_score.items():
                shown = i == 0  # Only the first side's tokens and turns are in the report.
                extras = Extras(token_values=shown, steps=config.steps, turns=shown)
                if note := score_file(
                    names[i], config.data_path, path, config, config, extras, ranks, config.skip_trained
                ):
                    notes.append(f"{names[i]}: {note}.")
        if not ranks.first:
            return {}
        if config.model_path:
            source = open_splits(str(to_score[0]))["train"]

    sides = []
    if config.compare:
        first, *others = (files.get(i) or read_side(x, read(str(to_score[i]))) for i, x in enumerate(names))
        sides = [first, *(aligned(first, other) for other in others)]

    def roll_outs() -> Iterator[ScoredRollOut]:
        found = read_scored(source, config, config.first_error_key, any_scale=bool(sides))
        return shared_roll_outs(found, sides) if sides else found

    outcomes = gather_outcomes(roll_outs(), config.step_threshold)
    summary = summarize(outcomes, probabilities=not sides or sides[0].probabilities)
    summary["notes"][:0] = notes
    if sides:
        summary["comparison"] = compare(sides, outcomes)
    write_json(summary_path, summary)
    write_report(report, Path(config.data_path).name, summary, outcomes, roll_outs())
    show_summary(summary)
    if sides:
        show_comparison(summary)
    log.info("Wrote %s and summary.json", report)
    return summary


if __name__ == "__main__":
    main()
