"""The one reward, behind the server and every adapter: score, then audit, then log."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import verifier
from verifier.inference.base import Scoring
from verifier.rl._audit import SHARE, Audit, BatchJudge, Judge
from verifier.rl._batch import Batch
from verifier.runtime.errors import RunError, UserError

Verifier = str | Path | Scoring


class Rewarded(NamedTuple):
    rewards: list[float]
    values: list[float]
    """The verifier's, which are the rewards too unless there is an audit."""


class Reward:
    def __init__(self, scoring: Any, audit: Audit | None) -> None:
        """`scoring` is a `Scoring`, of which `acall` needs only `ascore`."""
        self.scoring, self.audit = scoring, audit

    def __call__(self, batch: Batch) -> Rewarded:
        values = all_scored(self.scoring.score(**batch.for_scoring()))
        return Rewarded(self.audit.rewards(values, batch) if self.audit else values, values)

    async def acall(self, batch: Batch) -> Rewarded:
        values = all_scored(await self.scoring.ascore(**batch.for_scoring()))
        return Rewarded(await self.audit.arewards(values, batch) if self.audit else values, values)

    @property
    def is_sampled(self) -> bool:
        """Whether only some roll-outs are judged, so that the stack must neither clip nor rescale the corrections."""
        return self.audit is not None and self.audit.share < 1

    def metrics(self, prefix: str) -> dict[str, float]:
        """The audit's, without those that are not yet defined."""
        return {prefix + name: number for name, number in self.audit.metrics().items()} if self.audit else {}


def make_reward(
    source: Verifier,
    judge: Judge | str | None = None,
    audit_share: float = SHARE,
    audit_path: str | Path | None = None,
    audit_seed: int | None = None,
    worker: object = None,
) -> Reward:
    """From an adapter's arguments. `worker` tells processes apart that have no rank."""
    scoring = connect(source)
    if judge is None:
        if audit_share != SHARE or audit_path or audit_seed is not None:
            raise UserError("audit_share, audit_path and audit_seed need a judge")
        return Reward(scoring, None)
    audit = Audit(_as_batch_judge(judge, scoring), audit_share, audit_path, audit_seed)
    audit.draw_apart(os.environ.get("RANK"), worker)
    return Reward(scoring, audit)


def connect(source: Verifier) -> Scoring:
    if isinstance(source, Scoring):
        return source
    if str(source).startswith(("http://", "https://")):
        return verifier.Client(str(source))
    return verifier.Scorer.from_pretrained(source)


def all_scored(values: Sequence[Any]) -> list[Any]:
    """Stacks would take a missing value for a reward of 0."""
    if any(value is None for value in values):
        raise RunError("a roll-out is over the verifier's length limit and has no value: raise it, or truncate")
    return list(values)


def group_scaling_message(cure: str) -> str:
    return (
        "advantages that are divided by their own group's deviation shrink the audit's correction, "
        f"and the policy then hacks the verifier: {cure}"
    )


def _as_batch_judge(judge: Judge | str, scoring: Scoring) -> BatchJudge:
    """A `judge` that is text names one of our graders."""
    if not isinstance(judge, str):
        return lambda batch, rows: judge(**batch.columns_at(rows))
    from verifier.rl._grader_judge import GraderJudge  # It needs math-verify, and the rest does not.

    encoder = getattr(scoring, "_encoder", None)  # A `Client` has none, and so no chat template.
    return GraderJudge(judge, fork=True, prompt_format=encoder and encoder.prompt_format)
