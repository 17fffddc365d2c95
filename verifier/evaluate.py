"""`verifier evaluate`."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from verifier.cli import run_command
from verifier.data.columns import Columns
from verifier.inference.config import ScorerConfig
from verifier.runtime.errors import UserError, flag
from verifier.runtime.files import claim
from verifier.runtime.flags import FRACTION

if TYPE_CHECKING:
    from verifier.data.io.sources import Source


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(ScorerConfig, Columns):
    """Show whether values pick out correct roll-outs: a verdict and tables here, and summary.json and report.html."""

    data_path: str
    """Roll-outs with labels or gold answers: the output of `verifier score`, unless --model-path is given."""
    output_dir: Path
    """Where the report goes."""
    model_path: str | None = None
    """Score the data with this model first, into scored.jsonl in the output folder."""
    skip_trained: bool = True
    """Leave out the problems that the model was trained on. With them, the verdict is never `better`."""
    compare: tuple[str, ...] = ()
    """Other scored files of the same roll-outs, or models to score them with, to set beside the first. Any scale."""
    first_error_key: str | None = None
    """With --steps, the column of each solution's first wrong step, counted from 0, or -1 if there is none."""
    step_threshold: Annotated[float, FRACTION] = 0.5
    """With --steps, the first step valued under this is the predicted first error."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [flag(field.name) for field in fields(ScorerConfig) if getattr(self, field.name) != field.default]
        if given and not self.model_path and not any(map(_is_model, self.compare)):
            raise UserError(f"{given[0]} applies while scoring: add --model-path, or pass it to `verifier score`")
        if not self.steps and (self.first_error_key or self.step_threshold != EvaluateConfig.step_threshold):
            raise UserError("--first-error-key and --step-threshold need --steps")


def _is_model(name: str) -> bool:
    """A folder or a hub name. A name with a data file's suffix is a file even if it is missing."""
    from verifier.data.io.readers import READERS, format_of

    path = Path(name).expanduser()
    return path.is_dir() or not (path.is_file() or format_of(path) in READERS)


def main(args: list[str] | None = None) -> None:
    run_command("evaluate", EvaluateConfig, evaluate, args)


def evaluate(config: EvaluateConfig) -> dict[str, Any]:
    from verifier.data.io.outputs import OutputFile, check_folder, check_not_input
    from verifier.data.io.sources import open_source
    from verifier.data.rows.preflight import advise, preflight
    from verifier.evaluation.evaluation_job import EvaluationJob
    from verifier.evaluation.labelled_rows import labelled_rows

    preflight(config.data_path, config)
    source, folder = open_source(config.data_path), config.output_dir
    names = [config.model_path or config.data_path, *config.compare]
    to_score = {0: folder / "scored.jsonl"} if config.model_path else {}
    to_score |= {i: folder / f"scored-{i + 1}.jsonl" for i, name in enumerate(names) if i and _is_model(name)}
    summary = OutputFile(folder / "summary.json", "evaluate", ['"n_rollouts"', '"auroc_within"'])
    report = OutputFile(folder / "report.html", "evaluate", ["<title>Verifier report"])
    check_folder(folder, "evaluate", ())
    for name in (config.data_path, *(name for name in config.compare if not _is_model(name))):
        check_not_input(name, summary.path, report.path, *to_score.values())

    with ExitStack() as stack:
        if first_rank := os.environ.get("RANK", "0") == "0":
            stack.enter_context(claim(folder, ".evaluate.lock"))
            summary.check()
            report.check()
        advise(source, config)
        job = EvaluationJob(names, config, config.first_error_key, config.step_threshold, config.skip_trained)
        # Files and labels are read first, so that their faults show before any time is spent on scoring.
        for i, name in enumerate(names):
            if i not in to_score:
                job.add(i, open_source(name) if i else source)
        if to_score:
            for _ in labelled_rows(source, config, config.first_error_key):
                pass
            _score(config, source, [(names[i], path, i == 0) for i, path in to_score.items()])
        if not first_rank:
            return {}
        for i, path in to_score.items():
            job.add(i, open_source(str(path)))
        return job.run(Path(config.data_path).name, summary, report)


def _score(config: EvaluateConfig, source: "Source", models: list[tuple[str, Path, bool]]) -> None:
    """Each model has its output's path, and whether the report shows its tokens and turns."""
    from verifier.inference.base import Extras
    from verifier.inference.score_file import score_file, scored_output
    from verifier.runtime.ranks import join_ranks

    outputs = [scored_output(path, source, config, "evaluate") for _, path, _ in models]
    with join_ranks() as ranks:
        for output in outputs:
            ranks.on_first(output.check)
        for (model, _, shown), output in zip(models, outputs, strict=True):
            extras = Extras(token_values=shown, steps=config.steps, turns=shown)
            score_file(model, source, output, config, config, extras, ranks, config.skip_trained)


if __name__ == "__main__":
    main()
