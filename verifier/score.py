"""`verifier score`, or `torchrun -m verifier.score`."""

from dataclasses import dataclass
from pathlib import Path

from verifier.cli import run_command
from verifier.data.columns import Columns
from verifier.inference.config import ScorerConfig


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(ScorerConfig, Columns):
    """Write the input's rows again, in order, with each roll-out's value. Run the same command again to continue."""

    model_path: str
    """A model folder, a hub name, or a run folder (its best checkpoint, else its newest)."""
    data_path: str
    """A hub name, a save_to_disk folder, or a file, folder or pattern of files."""
    output_path: Path
    """A .jsonl or .parquet file."""
    token_values: bool = False
    """Add each completion token's value and text too."""
    token_offsets: bool = False
    """Add where each token starts and stops in a text completion, in characters."""
    turns: bool = False
    """Add the value after each reply of the policy."""


def main(args: list[str] | None = None) -> None:
    run_command("score", ScoreConfig, _score, args)


def _score(config: ScoreConfig) -> None:
    from verifier.data.rows.preflight import preflight

    preflight(config.data_path, config)
    from verifier.inference.score_file import score_file
    from verifier.runtime.ranks import join_ranks

    with join_ranks() as ranks:
        paths = config.model_path, config.data_path, config.output_path
        score_file(*paths, config, config, config.token_values, ranks, config.token_offsets, config.turns)


if __name__ == "__main__":
    main()
