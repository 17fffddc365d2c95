"""Which roll-outs give the same answer, worked out under a time limit."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from verifier.grading import answers
from verifier.runtime.workers import Failure, Workers

NO_ANSWER = -1


class AnswerGroups:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.failures = 0
        """How many calls ran out of time or raised."""

    def extract(self, texts: Sequence[str | None], opened: Sequence[bool] = ()) -> list[str | None]:
        """`opened` says for each text whether its prompt began the reasoning."""
        calls = list(zip(texts, opened or [False] * len(texts), strict=True))
        distinct = [call for call in dict.fromkeys(calls) if call[0]]
        found = dict(zip(distinct, self._workers.map(answers.extract, distinct), strict=True))
        results = [found.get(call) for call in calls]
        self.failures += sum(isinstance(result, Failure) for result in results)
        return [None if isinstance(result, Failure) else result for result in results]

    def number(self, problems: Sequence[Sequence[str | None]], by_meaning: bool = True) -> list[np.ndarray]:
        """For each problem's answers, numbers that are equal where the answers mean the same, in any order."""
        distinct = [sorted({answer for answer in found if answer is not None}) for found in problems]
        merges: list[Any] = [range(len(texts)) for texts in distinct]
        if by_meaning:
            merges = self._workers.map(answers.equal_to_earlier, [(texts,) for texts in distinct])
        numbered = []
        for found, texts, firsts in zip(problems, distinct, merges, strict=True):
            if isinstance(firsts, Failure):  # Answers that are written alike still agree.
                self.failures, firsts = self.failures + 1, range(len(texts))
            numbers = dict(zip(texts, firsts, strict=True))
            numbered.append(np.array([NO_ANSWER if answer is None else numbers[answer] for answer in found]))
        return numbered
