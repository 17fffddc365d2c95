"""Whether roll-outs have final answers to vote on. math-verify finds some number in almost any text."""

import re

import numpy as np

from verifier.grading.answer_groups import NO_ANSWER
from verifier.grading.replies import stated_answer

_MARKED = re.compile(r"\\boxed|(?i:\banswer[\s*]*(?:is\b|:))|(?m:^A: )|\A\s*\S+\s*\Z")
_MIN_AGREEMENT = 0.8


def marks_answer(reply: str) -> bool:
    """By a box, a tag or words such as "the answer is", or by holding nothing else."""
    return bool(_MARKED.search(reply)) or stated_answer(reply) is not None


def why_no_votes(answers: np.ndarray, marked: np.ndarray, targets: np.ndarray, groups: list[np.ndarray]) -> str | None:
    answered = answers != NO_ANSWER
    if answered.mean() < 0.5:
        return f"{np.sum(~answered):,} of {len(answers):,} roll-outs have no final answer"
    if marked.mean() < 0.5 and not _answers_explain_labels(answers, targets, [own[answered[own]] for own in groups]):
        return "the roll-outs mark no final answer, and the numbers in them do not go with their labels"
    return None


def _answers_explain_labels(answers: np.ndarray, targets: np.ndarray, groups: list[np.ndarray]) -> bool:
    """Within a problem, true answers are equal where both are correct, and have equal labels where they are equal."""
    tested = agreeing = 0
    for own in groups:
        right = own[targets[own] == 1]
        tested += _equal_pairs(answers[own]) + _equal_pairs(targets[right]) - _equal_pairs(answers[right])
        agreeing += _equal_pairs(answers[own], targets[own])
    return agreeing > _MIN_AGREEMENT * tested


def _equal_pairs(*columns: np.ndarray) -> int:
    counts = np.unique(np.column_stack(columns), axis=0, return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2
