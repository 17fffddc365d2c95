"""The flags of `verifier serve`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from verifier.inference.config import ScorerConfig
from verifier.rl._audit_share import SHARE, share_range
from verifier.runtime.errors import UserError
from verifier.runtime.flags import COUNT, NOT_NEGATIVE


@dataclass(frozen=True, kw_only=True)
class ServeConfig(ScorerConfig):
    """Serve a value model over HTTP. If VERIFIER_API_KEY is set, requests need it as a bearer key."""

    model_path: str
    """A model folder, a hub name, or a run folder (its best checkpoint, else its newest)."""
    host: str = "127.0.0.1"
    """0.0.0.0 opens it to other machines, which needs VERIFIER_API_KEY or --allow-unauthenticated."""
    allow_unauthenticated: bool = False
    """Serve other machines with no key, on a network that you trust."""
    port: int = 8000
    """0 takes any free one."""
    policy_tokenizer_path: str | None = None
    """For the RL routes, where the policy's chat template is not the value model's."""
    grader: str | None = None
    """Audit the RL routes' rewards with this judge: math, exact or module:function. Requests then need gold answers."""
    audit_share: tuple[float, ...] = SHARE
    """Of the roll-outs, for --grader: a fixed share, or the least and the most, to follow the verifier's error."""
    audit_path: Path | None = None
    """Append the judged roll-outs to this JSONL file, which `verifier train` reads."""
    audit_seed: int | None = None
    """Makes the audit's draws repeatable. Give each replica another. By default they never repeat."""
    constant_baseline: bool = False
    """Audit a constant in place of the verifier's values, to see what the verifier is worth."""
    cache_gib: Annotated[float, NOT_NEGATIVE] = 1.0
    """Memory for keys and values, so that a prompt is computed once even across batches."""
    max_body_mib: Annotated[int, COUNT] = 32
    """A larger request gets 413."""
    max_items: Annotated[int, COUNT] = 1024
    """Roll-outs in a request; more get 413."""
    max_request_tokens: Annotated[int, COUNT] = 4_194_304
    """Tokens in a request; more get 413."""
    max_queue: Annotated[int, COUNT] = 1024
    """Requests in hand; more get 429, as do more bytes in hand than eight of the largest requests."""

    def __post_init__(self) -> None:
        super().__post_init__()
        share_range(self.audit_share)
        audits = self.audit_path or self.audit_seed is not None or self.audit_share != SHARE or self.constant_baseline
        if audits and not self.grader:
            raise UserError("--audit-share, --audit-path, --audit-seed and --constant-baseline need --grader")


def api_key() -> str:
    """Empty if there is none. It is no flag, as every user of a machine can read those."""
    return os.environ.get("VERIFIER_API_KEY", "").strip()
