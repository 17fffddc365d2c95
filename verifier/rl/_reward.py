"""The one reward, behind the server and every adapter: score, then audit, then log."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import verifier
from verifier.data.transcript import Transcript
from verifier.inference.base import Extras, Score, Scoring, as_async
from verifier.rl._audit import Audit, BatchJudge, Judge
from verifier.rl._audit_share import SHARE, Share
from verifier.rl._batch import RewardBatch
from verifier.runtime.errors import RunError, UserError

_T = TypeVar("_T")
Verifier = str | Path | Scoring
ScoreFunction = Callable[[Sequence[Transcript]], Sequence[float | None] | Awaitable[Sequence[float | None]]]


class Rewarded(NamedTuple):
    rewards: list[float]
    values: list[float]
    """The verifier's, which are the rewards too unless there is an audit."""


class Reward:
    def __init__(self, score: ScoreFunction, audit: Audit | None, reference_key: Callable[[], str | None]) -> None:
        self._score, self.audit, self._ask_reference_key = score, audit, reference_key

    @cached_property
    def reference_key(self) -> str | None:
        """Asked for at the first call, as a server need not be up before that."""
        return self._ask_reference_key()

    def __call__(self, batch: RewardBatch) -> Rewarded:
        """A sync judge runs in the caller's thread, as it may set a signal for its time limit."""
        batch = batch.with_references(self.reference_key)
        values = all_scored(_result(self._score, batch.scored or batch.roll_outs))
        if not self.audit:
            return Rewarded(values, values)
        draw = self.audit.draw(batch)
        verdicts = _result(self.audit.judge, batch, draw.rows) if draw.rows else []
        return Rewarded(self.audit.correct(values, batch, draw, verdicts), values)

    async def acall(self, batch: RewardBatch) -> Rewarded:
        batch = batch.with_references(self.reference_key)
        values = all_scored(await _async_result(self._score, batch.scored or batch.roll_outs))
        if not self.audit:
            return Rewarded(values, values)
        draw = self.audit.draw(batch)
        verdicts = await _async_result(self.audit.judge, batch, draw.rows) if draw.rows else []
        return Rewarded(self.audit.correct(values, batch, draw, verdicts), values)

    def metrics(self, prefix: str) -> dict[str, float]:
        """The audit's, without those that are not yet defined."""
        return {prefix + name: number for name, number in self.audit.metrics().items()} if self.audit else {}


class Constant(Scoring):
    """Stands where a verifier would, for the baseline, whose values come from the audit."""

    def _details(self, transcripts: list[Transcript], extras: Extras) -> list[Score | None]:
        raise UserError("the constant baseline has no values without an audit")


def make_reward(
    source: Verifier,
    judge: Judge | str | None = None,
    audit_share: Share = SHARE,
    audit_path: str | Path | None = None,
    audit_seed: int | None = None,
    worker: object = None,
) -> Reward:
    """From an adapter's arguments. `worker` tells processes apart that have no rank."""
    scoring = connect(source)
    baseline = isinstance(scoring, Constant)
    if judge is None:
        if audit_share != SHARE or audit_path or audit_seed is not None or baseline:
            raise UserError("audit_share, audit_path, audit_seed and the constant baseline need a judge")
        return Reward(scoring.score_transcripts, None, scoring.reference_key)
    audit = Audit(_as_batch_judge(judge, scoring), audit_share, audit_path, audit_seed, baseline=baseline)
    audit.seed_by_place(os.environ.get("RANK"), worker)
    return Reward(audit.constant if baseline else scoring.score_transcripts, audit, scoring.reference_key)


def connect(source: Verifier) -> Scoring:
    if isinstance(source, Scoring):
        return source
    if source == "constant":
        return Constant()
    if "://" in str(source):
        return verifier.Client(str(source))
    return verifier.Scorer.from_pretrained(source)


def all_scored(values: Sequence[_T | None]) -> list[_T]:
    """Stacks would take a missing value for a reward of 0."""
    if any(value is None for value in values):
        raise RunError("a roll-out is over the verifier's length limit and has no value: raise it, or truncate")
    return [value for value in values if value is not None]


def group_scaling_message(cure: str, audit: Audit | None = None) -> str:
    defended = audit and audit.most == 1
    result = "its share then rises, which costs verdicts" if defended else "the policy then hacks the verifier"
    return f"advantages that are divided by their group's deviation shrink the audit's correction, and {result}: {cure}"


def _as_batch_judge(judge: Judge | str, scoring: Scoring) -> BatchJudge:
    """A `judge` that is text names one of our graders."""
    if not isinstance(judge, str):
        return BatchJudge(lambda batch, rows: judge(**batch.columns_at(rows)))
    from verifier.rl._grader_judge import grader_judge  # It needs math-verify, and the rest does not.

    return grader_judge(judge, fork=True, prompt_format=scoring.prompt_format)


def _result(function: Callable[..., _T | Awaitable[_T]], *args: Any) -> _T:
    result: Any = function(*args)
    if inspect.iscoroutine(result):
        return asyncio.run_coroutine_threadsafe(result, _event_loop(os.getpid())).result()
    return result


async def _async_result(function: Callable[..., _T | Awaitable[_T]], *args: Any) -> _T:
    result: Any = function(*args) if inspect.iscoroutinefunction(function) else await as_async(function)(*args)
    return await result if inspect.isawaitable(result) else result


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for all calls, since an async judge's connections belong to a loop. A fork needs a new one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="judge", daemon=True).start()
    return loop
