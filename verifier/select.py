"""`verifier select`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from verifier.cli import run_command
from verifier.data.columns import Columns
from verifier.runtime.errors import UserError, check_at_least


@dataclass(frozen=True, kw_only=True)
class SelectConfig(Columns):
    """Write each problem's best roll-out as `prompt`, `completion` and `value`, which TRL's trainers read."""

    data_path: str
    """The output of `verifier score`."""
    output_path: Path
    """A .jsonl or .parquet file, outside the input."""
    by: Literal["value", "vote"] = "value"
    """vote takes the highest-valued roll-out of the answer with the largest sum of values."""
    top: int = 1
    """Picks for each problem."""
    min_value: float | None = None
    """Drop the picks whose value is below this."""
    pairs: bool = False
    """Write `prompt`, `chosen` and `rejected`, for DPO: the pick, and the roll-out of the lowest value."""
    as_messages: bool = False
    """Write plain text as messages, so that TRL applies the policy's chat template."""
    tokenizer_path: str | None = None
    """Turns roll-outs that are token ids alone into text."""

    def __post_init__(self) -> None:
        check_at_least(self, 1, "top")
        if self.min_value is not None and math.isnan(self.min_value):
            raise UserError("--min-value must be a number")


def main(args: list[str] | None = None) -> None:
    run_command("select", SelectConfig, _select, args)


def _select(config: SelectConfig) -> None:
    from verifier.data.io.outputs import Output
    from verifier.data.io.sources import choose_split, open_splits
    from verifier.data.io.writers import check_rows_output
    from verifier.evaluation.pick_rows import RowFormat, write_picks
    from verifier.evaluation.picks import Rule, choose_picks
    from verifier.runtime.files import claim

    source, path = choose_split(open_splits(config.data_path), "train"), config.output_path
    output = Output(path, "select", ["prompt", "value", "chosen" if config.pairs else "completion"])
    check_rows_output(output, config.data_path)
    decode = None
    if config.tokenizer_path:
        from verifier.data.render.prompt_format import PromptFormat
        from verifier.models.io.folders import find_model

        if not (prompt_format := PromptFormat.load(find_model(config.tokenizer_path, weights=False))):
            raise UserError(f"{config.tokenizer_path} has no tokenizer")
        decode = prompt_format.decode
    lock = claim(path.parent, f".{path.name}.lock")
    try:
        picks = choose_picks(
            source, config, Rule(config.by == "vote", config.top, config.min_value, config.pairs), decode
        )
        write_picks(picks, source, config, RowFormat(config.as_messages or picks.has_messages, decode), output)
    finally:
        lock.release()


if __name__ == "__main__":
    main()
