"""The flags of `verifier select`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from verifier.data.columns import Columns
from verifier.runtime.flags import COUNT, FINITE, Flags


@dataclass(frozen=True, kw_only=True)
class SelectConfig(Columns, Flags):
    """Write each problem's best roll-out as `prompt`, `completion` and `value`, which TRL's trainers read."""

    data_path: str
    """The output of `verifier score`."""
    output_path: Path
    """A .jsonl or .parquet file, outside the input."""
    by: Literal["value", "vote"] = "value"
    """vote takes the highest-valued roll-out of the answer with the largest sum of values."""
    top: Annotated[int, COUNT] = 1
    """Picks for each problem."""
    min_value: Annotated[float | None, FINITE] = None
    """Drop the picks whose value is below this."""
    pairs: bool = False
    """Write `prompt`, `chosen` and `rejected`, for DPO: the pick, and the roll-out of the lowest value."""
    as_messages: bool = False
    """Write plain text as messages, so that TRL applies the policy's chat template."""
    tokenizer_path: str | None = None
    """Turns roll-outs that are token ids alone into text."""
