"""`verifier score`, or `torchrun -m verifier.score`."""

from dataclasses import dataclass
from pathlib import Path

from verifier.cli import run_command
from verifier.data.columns import Columns
from verifier.inference.config import ScorerConfig
from verifier.runtime.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(ScorerConfig, Columns):
    """Write the input's rows again, in order, with each roll-out's value. Run the same command again to continue."""

    model_path: str
    """A model folder, a hub name, or a run folder (its best checkpoint, else its newest)."""
    data_path: str
    """A hub name, a save_to_disk folder, or a file, folder or pattern of files."""
    output_path: Path
    """A .jsonl or .parquet file: a new one, an earlier output, or the input itself."""
    token_values: bool = False
    """Add each completion token's value and text too."""
    token_offsets: bool = False
    """Add where each token starts and stops in a text completion, in characters."""
    turns: bool = False
    """Add the value after each reply of the policy."""
    prompts_only: bool = False
    """Add each row's prompt_value and nothing else, so rows need no completion. It needs `train --prompt-value`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompts_only and (self.token_values or self.token_offsets or self.turns or self.steps):
            raise UserError("--prompts-only reads no completion, so it takes no flag for tokens, turns or steps")


def main(args: list[str] | None = None) -> None:
    run_command("score", ScoreConfig, _score, args)


def _score(config: ScoreConfig) -> None:
    from verifier.data.rows.preflight import advise, preflight

    if not config.prompts_only:
        preflight(config.data_path, config)
    from verifier.data.io.sources import open_source
    from verifier.data.io.writers import check_rows_output
    from verifier.inference.base import Extras
    from verifier.inference.score_file import score_file, scored_output
    from verifier.runtime.ranks import join_ranks

    with join_ranks() as ranks:
        extras = Extras(config.token_values, config.token_offsets, config.steps, config.turns, config.prompts_only)
        source = ranks.first_then_rest(lambda: open_source(config.data_path))
        output = scored_output(config.output_path, source, config, "score", config.prompts_only)
        ranks.on_first(lambda: check_rows_output(output, config.data_path))
        if not config.prompts_only:
            advise(source, config)
        score_file(config.model_path, source, output, config, config, extras, ranks)


if __name__ == "__main__":
    main()
