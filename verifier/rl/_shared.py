"""What the adapters share."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import verifier
from verifier.inference.base import Scoring
from verifier.rl._audit import SHARE, Audit, Judge
from verifier.runtime.errors import RunError, UserError

Verifier = str | Path | Scoring


def connect(source: Verifier) -> Scoring:
    if isinstance(source, Scoring):
        return source
    if str(source).startswith(("http://", "https://")):
        return verifier.Client(str(source))
    return verifier.Scorer.from_pretrained(source)


def make_audit(judge: Judge | str | None, share: float, path: str | Path | None, worker: object = None) -> Audit | None:
    """A `judge` that is text names one of our graders. `worker` tells processes apart that have no rank."""
    if judge is None:
        if share != SHARE or path:
            raise UserError("audit_share and audit_path need a judge")
        return None
    if isinstance(judge, str):
        from verifier.rl._grader_judge import GraderJudge  # It needs math-verify, and the rest does not.

        judge = GraderJudge(judge, fork=True)
    return Audit(judge, share, (os.environ.get("RANK"), worker), path)


def refuse_group_scaling(audit: Audit, setting: str) -> None:
    if audit.share < 1:
        raise UserError(
            "advantages that are divided by their own group's deviation shrink the audit's correction, "
            f"and the policy then hacks the verifier: set {setting}"
        )


def rewards(values: Sequence[Any]) -> list[Any]:
    """Stacks would take a missing value for a reward of 0."""
    if any(value is None for value in values):
        raise RunError("a roll-out is over the verifier's length limit and has no value: raise it, or truncate")
    return list(values)


def shares_tokenizer(scoring: Scoring, tokenizer: Any) -> bool:
    """Whether the value model knows every id that a policy with this tokenizer may write, and by the same meaning."""
    try:
        scoring.check_tokenizer(tokenizer)
    except UserError:
        return False
    own = scoring.tokenizer()
    return own is not None and tokenizer.get_vocab().keys() - own.get_vocab().keys() <= {tokenizer.pad_token}
