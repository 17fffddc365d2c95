"""The flags of every command that runs a value model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from verifier.models.kernel_names import KernelName, check_kernel_name
from verifier.runtime.errors import UserError, check_at_least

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
    chat_template_kwargs: str | None = None
    """The chat template's variables as JSON, such as '{"enable_thinking": false}'. By default the model's."""

    def __post_init__(self) -> None:
        check_at_least(self, 1, "max_length", "micro_batch_tokens")
        check_kernel_name(self.attention_kernel)
        if self.overlong not in ("refuse", "truncate", "skip") or self.precision not in ("auto", "fp32", "bf16"):
            raise UserError("overlong is refuse, truncate or skip, and precision is auto, fp32 or bf16")


@dataclass(frozen=True, kw_only=True)
class ServeConfig(ScorerConfig):
    """Serve a value model over HTTP. If VERIFIER_API_KEY is set, requests need it as a bearer key."""

    model_path: str
    """A model folder, a hub name, or a run folder (its best checkpoint, else its newest)."""
    host: str = "127.0.0.1"
    """0.0.0.0 opens it to other machines."""
    port: int = 8000
    """0 takes any free one."""
    policy_tokenizer_path: str | None = None
    """For the RL routes, where the policy's chat template is not the value model's."""
    grader: str | None = None
    """Audit the RL routes' rewards with this judge: math, exact or module:function. Requests then need gold answers."""
    audit_share: float = 0.125
    """The share of roll-outs that go to --grader."""
    audit_path: Path | None = None
    """Append the judged roll-outs to this JSONL file, which `verifier train` reads."""
    cache_gib: float = 1.0
    """Memory for keys and values, so that a prompt is computed once even across batches."""
    max_body_mib: int = 32
    """A larger request gets 413."""
    max_items: int = 1024
    """Roll-outs in a request; more get 413."""
    max_request_tokens: int = 4_194_304
    """Tokens in a request; more get 413."""
    max_queue: int = 1024
    """Requests in hand; more get 429, as do more bytes in hand than eight of the largest requests."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least(self, 1, "max_body_mib", "max_items", "max_request_tokens", "max_queue")
        check_at_least(self, 0, "cache_gib")
        if not self.grader and (self.audit_path or self.audit_share != ServeConfig.audit_share):
            raise UserError("--audit-share and --audit-path need --grader")
