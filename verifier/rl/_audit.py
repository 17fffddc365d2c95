"""Audits: each roll-out goes to the true judge with probability p, and is then rewarded with v + (y - v) / p.

That is the doubly robust estimator. Its expectation is the true reward y whatever the value v gets wrong, so the policy
gains nothing by fooling the verifier, and a good verifier lowers the variance.
"""

import math
import random
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from verifier.rl._audit_log import AuditLog
from verifier.rl._batch import RewardBatch
from verifier.runtime.errors import RunError, UserError

Judge = Callable[..., Any]
"""As a TRL reward function: from `prompts=`, `completions=` and other columns to a list of numbers, sync or async."""
BatchJudge = Callable[[RewardBatch, list[int]], Any]
"""The same for some rows of a batch."""
SHARE = 0.125


class Audit:
    """Threads may share one. With no `seed` it draws on the system's entropy, so no copy or restart repeats it."""

    def __init__(
        self,
        judge: BatchJudge,
        share: float,
        path: str | Path | None = None,
        seed: int | None = None,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        if not 0 < share <= 1:
            raise UserError(f"the audit share must be above 0 and at most 1, and is {share}")
        self.share, self.judge, self._seed = share, judge, seed
        self._random = random.SystemRandom() if seed is None else random.Random(seed)
        self._log = AuditLog(share, path, warn)
        self._wrong = 0.0
        """What a wrong answer earns: 0, unless the judge has given less."""

    def seed_by_place(self, *place: object) -> None:
        """Audits with one seed draw differently in different places, such as ranks."""
        self._random.seed(repr((self._seed, *place)))

    def metrics(self) -> dict[str, float]:
        return self._log.metrics()

    def draw(self, batch: RewardBatch) -> list[int]:
        """Neither a roll-out's text nor an earlier visit has a say. Validation is judged in full."""
        if check := getattr(self.judge, "check", None):
            check(batch)
        rows = range(len(batch.roll_outs))
        return [row for row in rows if row in batch.validation or self._random.random() < self.share]

    def correct(self, values: Sequence[float], batch: RewardBatch, rows: list[int], answer: Any) -> list[float]:
        verdicts = _by_row(rows, answer)
        self._wrong = min([self._wrong, *(y for y in verdicts.values() if y is not None)])
        rewards = list(values)
        for row, verdict in verdicts.items():
            # If a failure kept v, the policy could get round the audit by making the judge fail.
            y = self._wrong if verdict is None else verdict
            rewards[row] = y if row in batch.validation else values[row] + (y - values[row]) / self.share
        self._log.record(values, batch, verdicts)
        return rewards


def _by_row(rows: list[int], verdicts: Any) -> dict[int, float | None]:
    """None where the judge gave no finite number."""
    try:
        given = {row: math.nan if y is None else float(y) for row, y in zip(rows, verdicts, strict=True)}
    except (TypeError, ValueError) as error:
        raise RunError(f"the judge must return a number or None for each of its {len(rows)} roll-outs") from error
    return {row: y if math.isfinite(y) else None for row, y in given.items()}
