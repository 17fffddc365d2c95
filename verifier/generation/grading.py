"""Labels for roll-outs. A grader that hangs or raises gives no label, and is counted."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from verifier.data.labels import UNFINISHED, as_label
from verifier.evaluation import answers
from verifier.runtime.errors import RunError, UserError
from verifier.runtime.plugins import import_named
from verifier.runtime.workers import Failure, Workers

FAILURES_AT_FIRST, FAILURES_IN_A_ROW = 16, 256
"""So many with no success between them mean a broken grader, and not a hard problem."""


class Grader:
    def __init__(self, name: str, timeout: float) -> None:
        _function(name)
        self._name, self._successes, self._failures = name, 0, 0
        self.workers = Workers(timeout, partial(_warm_up, name))

    def grade(self, items: Sequence[tuple[str | None, Any]]) -> list[float | Failure]:
        """For each (completion, gold answer), its label. A completion of None is unfinished."""
        distinct = {(text, repr(gold)): (self._name, text, gold) for text, gold in items if text is not None}
        grades = dict(zip(distinct, self.workers.map(_grade, distinct.values()), strict=True))
        failures = [grade for grade in grades.values() if isinstance(grade, Failure)]
        self._successes += len(grades) - len(failures)
        self._failures = self._failures + len(failures) if len(failures) == len(grades) else 0
        if failures and self._failures >= (FAILURES_IN_A_ROW if self._successes else FAILURES_AT_FIRST):
            raise RunError(f"the grader has failed on {self._failures} roll-outs in a row: {failures[0].reason}")
        return [UNFINISHED if text is None else grades[text, repr(gold)] for text, gold in items]


def exact_match(completion: str, answer: Any) -> bool:
    return completion.strip() == str(answer).strip()


@cache
def _function(name: str) -> Callable[[str, Any], Any]:
    if name in ("math", "exact"):
        return answers.is_correct if name == "math" else exact_match
    if ":" not in name:
        raise UserError(f"--grader is math, exact or module:function, and not {name}")
    return import_named(name, "--grader")


def _warm_up(name: str) -> None:
    _function(name)
    answers.warm_up()


def _grade(name: str, completion: str, answer: Any) -> float:
    return as_label(_function(name)(completion, answer))
