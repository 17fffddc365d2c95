"""The flags of every command that runs a value model."""

from dataclasses import dataclass
from typing import Literal

from verifier.errors import UserError, check_at_least

Overlong = Literal["refuse", "truncate", "skip"]
Precision = Literal["auto", "fp32", "bf16"]


@dataclass(frozen=True, kw_only=True)
class ScorerConfig:
    tokenizer_path: str | None = None
    """The tokenizer, where the model's folder has none."""
    max_length: int | None = None
    """Tokens in a sequence, the prompt included. By default 16,384, or the backbone's limit if that is lower."""
    overlong: Overlong = "refuse"
    """For a longer sequence: stop with an error, score its start and flag it, or give no value."""
    precision: Precision = "auto"
    """What matrix products run in; auto is bf16 on a GPU and fp32 on a CPU."""
    micro_batch_tokens: int | None = None
    """Tree tokens in one pass. By default 65,536 on a GPU and 4,096 on a CPU."""

    def __post_init__(self) -> None:
        check_at_least(self, 1, "max_length", "micro_batch_tokens")
        if self.overlong not in ("refuse", "truncate", "skip") or self.precision not in ("auto", "fp32", "bf16"):
            raise UserError("overlong is refuse, truncate or skip, and precision is auto, fp32 or bf16")
