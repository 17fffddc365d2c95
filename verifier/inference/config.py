"""The flags of every command that runs a value model."""

from dataclasses import dataclass
from typing import Literal

from verifier.data.example import Truncation
from verifier.models.attention.kernel_names import KernelName, check_kernel_name
from verifier.runtime.errors import UserError, check_at_least

Overlong = Literal["refuse", "truncate", "skip"]
Precision = Literal["auto", "fp32", "bf16"]


@dataclass(frozen=True, kw_only=True)
class ScorerConfig:
    tokenizer_path: str | None = None
    """The tokenizer, where the model's folder has none."""
    max_length: int | None = None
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
    micro_batch_tokens: int | None = None
    """Tree tokens in one pass. By default 65,536 on a GPU (32,768 in a server) and 4,096 on a CPU."""
    prompt_suffix: str | None = None
    """Added to each prompt's last user message, unless the prompt is rendered or ids. By default the model's."""
    chat_template: str | None = None
    """A Jinja file, or chatml, in place of the chat template that the model records."""
    chat_template_kwargs: str | None = None
    """The chat template's variables as JSON, such as '{"enable_thinking": false}'. By default the model's."""

    def __post_init__(self) -> None:
        check_at_least(self, 1, "max_length", "micro_batch_tokens")
        check_kernel_name(self.attention_kernel)
        if self.truncation not in (None, "end", "middle"):
            raise UserError("truncation is end or middle")
        if self.overlong not in ("refuse", "truncate", "skip") or self.precision not in ("auto", "fp32", "bf16"):
            raise UserError("overlong is refuse, truncate or skip, and precision is auto, fp32 or bf16")
