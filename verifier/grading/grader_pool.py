"""Labels for roll-outs, under a time limit. A grader that hangs or raises gives no label, and is counted."""

import os
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from verifier.data.labels import UNFINISHED
from verifier.grading import answers
from verifier.grading.graders import grade, load_grader
from verifier.runtime.errors import RunError
from verifier.runtime.workers import Failure, Workers

FAILURES_AT_FIRST, FAILURES_IN_A_ROW = 16, 256
"""So many with no success between them mean a broken grader, and not a hard problem."""
REWARD_TIME_LIMIT = 10.0


class Grader:
    def __init__(self, name: str, timeout: float, fork: bool = False) -> None:
        self.identity = load_grader(name)
        """Changes when the source file of a `module:function` grader is edited."""
        self._name, self._successes, self._failures = name, 0, 0
        self.workers = Workers(timeout, partial(_warm_up, name), fork)

    def grade(self, items: Sequence[tuple[str | None, Any]], opened: Sequence[bool] = ()) -> list[float | Failure]:
        """For each (completion, gold answer), its label. A completion of None is unfinished.

        `opened` says for each whether its prompt began the reasoning.
        """
        calls = [(*item, began) for item, began in zip(items, opened or [False] * len(items), strict=True)]
        distinct = {repr(call): call for call in calls if call[0] is not None}
        results = self.workers.map(partial(grade, grader=self._name), distinct.values())
        grades = dict(zip(distinct, results, strict=True))
        failures = [result for result in results if isinstance(result, Failure)]
        self._successes += len(grades) - len(failures)
        self._failures = self._failures + len(failures) if len(failures) == len(grades) else 0
        if failures and self._failures >= (FAILURES_IN_A_ROW if self._successes else FAILURES_AT_FIRST):
            raise RunError(f"the grader has failed on {self._failures} roll-outs in a row: {failures[0].reason}")
        return [UNFINISHED if call[0] is None else grades[repr(call)] for call in calls]


def shared_grader(name: str, fork: bool = True) -> Grader:
    """This process's one, for rewards that may be made anew for each call. `fork` is as for `Workers`."""
    return _shared_grader(name, fork, os.getpid())


@cache
def _shared_grader(name: str, fork: bool, process: int) -> Grader:
    return Grader(name, REWARD_TIME_LIMIT, fork)


def _warm_up(name: str) -> None:
    load_grader(name)
    if name != "exact":  # Beside any other grader, math-verify at least finds the answers of a vote.
        answers.warm_up()
