"""Audits: each roll-out goes to the true judge with probability p, and is then rewarded with v + (y - v) / p.

That is the doubly robust estimator. Its expectation is the true reward y whatever the value v gets wrong, so the policy
gains nothing by fooling the verifier, and a good verifier lowers the variance. p may depend on all earlier verdicts.
"""

import math
import random
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from verifier.data.transcript import Transcript
from verifier.rl._audit_file import AuditFile
from verifier.rl._audit_log import MIN_FOR_WARNINGS, AuditLog
from verifier.rl._audit_metrics import Verdict
from verifier.rl._audit_share import KEPT_VERDICTS, Share, error_ratio, share_range
from verifier.rl._batch import RewardBatch
from verifier.runtime.errors import RunError

Judge = Callable[..., Any]
"""As a TRL reward function: from `prompts=`, `completions=` and other columns to a list of numbers, sync or async."""


class BatchJudge(NamedTuple):
    verdicts: Callable[[RewardBatch, list[int]], Any]
    """A number or None for each of these rows, or an awaitable of that list."""
    check: Callable[[RewardBatch], object] = lambda batch: None
    """Refuses a batch that could not be judged in full."""
    lowest: float = math.inf
    """What a wrong answer gets, if that is known before any verdict."""


class Draw(NamedTuple):
    rows: list[int]
    p: float
    """With which they were drawn. Other calls may move the share before their verdicts are in."""


class Audit:
    """Threads may share one. With no `seed` it draws on the system's entropy, so no copy or restart repeats it."""

    def __init__(
        self,
        judge: BatchJudge,
        share: Share,
        path: str | Path | None = None,
        seed: int | None = None,
        warn: Callable[[str], None] = warnings.warn,
        baseline: bool = False,
    ) -> None:
        self.judge, self._check, self._seed = judge.verdicts, judge.check, seed
        self.least, self.most = share_range(share)
        self.share = self.least
        self._random = random.SystemRandom() if seed is None else random.Random(seed)
        self._log, self._file, self._lock = AuditLog(warn, baseline), AuditFile(path), threading.Lock()
        self._latest: deque[tuple[float, float]] = deque(maxlen=KEPT_VERDICTS)  # (value, label), failures too
        self._lowest, self._highest = judge.lowest, 1.0

    def seed_by_place(self, *place: object) -> None:
        """Audits with one seed draw differently in different places, such as ranks."""
        self._random.seed(repr((self._seed, *place)))

    def metrics(self) -> dict[str, float]:
        return {"share": self.share} | self._log.metrics()

    def constant(self, transcripts: Sequence[Transcript]) -> list[float]:
        """The baseline's values: the best guess that reads no roll-out."""
        return [self._log.mean_label] * len(transcripts)

    def draw(self, batch: RewardBatch) -> Draw:
        """Neither a roll-out's text nor an earlier visit has a say. Validation is judged in full."""
        # Stacks skip or retry a call that raises, so a fault must fail every call, and not only those with a verdict.
        self._check(batch)
        with self._lock:
            self._file.flush()
        rows, p = range(len(batch.roll_outs)), self.share
        return Draw([row for row in rows if row in batch.validation or self._random.random() < p], p)

    def correct(self, values: Sequence[float], batch: RewardBatch, draw: Draw, answer: Any) -> list[float]:
        """The rewards, given the judge's `answer` for the rows that were drawn."""
        given, rewards, verdicts = _by_row(draw.rows, answer), list(values), {}
        with self._lock:
            self._lowest, self._highest = min([self._lowest, *given.values()]), max([self._highest, *given.values()])
            for row in draw.rows:
                # If a failure kept v, the policy could get round the audit by making the judge fail.
                y = given.get(row, self._lowest if self._lowest <= 0 else -1)
                if row in batch.validation:  # It must not reach the next verifier's training.
                    rewards[row] = y
                    continue
                rewards[row] += (y - values[row]) / draw.p
                label = max(0, y) / self._highest
                self._latest.append((values[row], label))
                if row in given:
                    verdicts[row] = Verdict(values[row], y, label, draw.p, batch.step)
            if draw.rows:
                self._follow_errors()
                self._log.record(list(verdicts.values()), len(draw.rows) - len(given), any_verdict=bool(given))
                self._file.append(batch, verdicts)
        return rewards

    def _follow_errors(self) -> None:
        if self.least < self.most and self._latest:
            ratio = error_ratio(*zip(*self._latest, strict=True))
            self.share = min(self.most, max(self.least, ratio**2))
            if len(self._latest) >= MIN_FOR_WARNINGS:
                self._log.explain_share(self.share, min(self.most, max(0.25, 2 * self.least)), ratio)


def _by_row(rows: list[int], answer: Any) -> dict[int, float]:
    """Without those for which the judge gave no finite number."""
    try:
        given = {row: float(y) for row, y in zip(rows, answer, strict=True) if y is not None}
    except (TypeError, ValueError) as error:
        raise RunError(f"the judge must return a number or None for each of its {len(rows)} roll-outs") from error
    return {row: y for row, y in given.items() if math.isfinite(y)}
