"""The flags of every command that runs a value model."""

from dataclasses import dataclass
from typing import Annotated, Literal

from verifier.data.example import Truncation
from verifier.data.render.config import FormatConfig
from verifier.models.attention.kernel_names import KernelName
from verifier.runtime.flags import COUNT, Flags

Overlong = Literal["refuse", "truncate", "skip"]
Precision = Literal["auto", "fp32", "bf16"]


@dataclass(frozen=True, kw_only=True)
class ScorerConfig(FormatConfig, Flags):
    max_length: Annotated[int | None, COUNT] = None
    """Tokens in a sequence, the prompt included. By default the training's. With --overlong refuse, a
    sequence past that is scored with a warning, up to 16,384."""
    overlong: Overlong = "refuse"
    """For a longer sequence: stop with an error, score a part and flag it, or give no value."""
    truncation: Truncation | None = None
    """What --overlong truncate drops: by default the middle, so that the ending decides the value; or the end."""
    calibrated: bool = False
    """Apply the temperature that training fitted on validation data. It changes no ranking."""
    precision: Precision = "auto"
    """What matrix products run in; auto is bf16 on a GPU and fp32 on a CPU."""
    attention_kernel: KernelName = "auto"
    """On a GPU; auto is PyTorch's FlashAttention. The others have not been run on one: try `make gpu-check` first."""
    micro_batch_tokens: Annotated[int | None, COUNT] = None
    """Tree tokens in one pass. By default 65,536 on a GPU (32,768 in a server) and 4,096 on a CPU."""
