"""`verifier evaluate`."""

from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any

from verifier.cli import run_command
from verifier.data.columns import Columns
from verifier.inference.config import ScorerConfig
from verifier.runtime.console import log
from verifier.runtime.errors import UserError, flag, located
from verifier.runtime.files import write_json


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(ScorerConfig, Columns):
    """Show whether values pick out correct roll-outs: a table here, and summary.json and report.html."""

    data_path: str
    """Roll-outs with labels or gold answers: the output of `verifier score`, unless --model-path is given."""
    output_dir: Path
    """Where the report goes."""
    model_path: str | None = None
    """Score the data with this model first, into scored.jsonl in the output folder."""
    first_error_key: str | None = None
    """With --steps, the column of each solution's first wrong step, counted from 0, or -1 if there is none."""
    step_threshold: float = 0.5
    """With --steps, the first step valued under this is the predicted first error."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [flag(field.name) for field in fields(ScorerConfig) if getattr(self, field.name) != field.default]
        if given and not self.model_path:
            raise UserError(f"{given[0]} applies while scoring: add --model-path, or pass it to `verifier score`")
        if not self.steps and (self.first_error_key or self.step_threshold != EvaluateConfig.step_threshold):
            raise UserError("--first-error-key and --step-threshold need --steps")
        if not 0 <= self.step_threshold <= 1:
            raise UserError(f"--step-threshold must be from 0 to 1, and is {self.step_threshold}")


def main(args: list[str] | None = None) -> None:
    run_command("evaluate", EvaluateConfig, evaluate, args)


def evaluate(config: EvaluateConfig) -> dict[str, Any]:
    from verifier.data.layouts import say_how_lists_are_read
    from verifier.data.outputs import check_not_input
    from verifier.data.preflight import preflight
    from verifier.data.sources import choose_split, open_splits
    from verifier.evaluation.outcomes import gather_outcomes
    from verifier.evaluation.report import write_report
    from verifier.evaluation.scored_file import check_outcomes, read_scored
    from verifier.evaluation.summary import show_summary, summarize

    preflight(config.data_path, config)
    source = choose_split(open_splits(config.data_path), "train")
    check_not_input(config.data_path, *(config.output_dir / name for name in ("summary.json", "report.html")))
    config.output_dir.mkdir(parents=True, exist_ok=True)
    for place, row in islice(source.rows(), 1):
        with located(place):
            say_how_lists_are_read(row, config)
    if config.model_path:
        from verifier.inference.score_file import score_file
        from verifier.runtime.ranks import join_ranks

        check_outcomes(source, config, config.first_error_key)
        scored = config.output_dir / "scored.jsonl"
        with join_ranks() as ranks:
            score_file(config.model_path, config.data_path, scored, config, config, token_values=True, ranks=ranks)
        if not ranks.first:
            return {}
        source = open_splits(str(scored))["train"]

    outcomes = gather_outcomes(read_scored(source, config, config.first_error_key), config.step_threshold)
    summary = summarize(outcomes)
    write_json(config.output_dir / "summary.json", summary)
    report = config.output_dir / "report.html"
    roll_outs = read_scored(source, config, config.first_error_key)
    write_report(report, Path(config.data_path).name, summary, outcomes, roll_outs)
    show_summary(summary)
    log.info("Wrote %s and summary.json", report)
    return summary


if __name__ == "__main__":
    main()
