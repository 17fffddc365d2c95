"""What an audit asks of a judge, and the user's function as one."""

import math
from collections.abc import Callable
from typing import Any, Protocol

from verifier.rl._batch import RewardBatch

Judge = Callable[..., Any]
"""As a TRL reward function: from `prompts=`, `completions=` and other columns to a list of numbers, sync or async."""


class BatchJudge(Protocol):
    lowest: float
    """What it gives a wrong answer, or infinity if only its verdicts will tell."""

    def __call__(self, batch: RewardBatch, rows: list[int]) -> Any:
        """A number or None for each of these rows, or an awaitable of that list."""

    def check(self, batch: RewardBatch) -> None:
        """Refuse a batch that it could not judge in full."""


class FunctionJudge:
    lowest = math.inf

    def __init__(self, function: Judge) -> None:
        self._function = function

    def __call__(self, batch: RewardBatch, rows: list[int]) -> Any:
        return self._function(**batch.columns_at(rows))

    def check(self, batch: RewardBatch) -> None:
        pass
