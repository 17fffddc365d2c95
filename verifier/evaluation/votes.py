"""Whether roll-outs have final answers to vote on. Almost any text has some last number."""

import re
from math import comb

import numpy as np

from verifier.evaluation.scored_file import ScoredRollOut
from verifier.grading.answer_groups import NO_ANSWER
from verifier.grading.replies import stated_answer

_MARKED = re.compile(r"\\boxed|\\fbox|(?i:\banswer[\s*]*(?:is\b|:))|(?m:^A: )|\A\s*\S+\s*\Z")
_MOST_PAIRS = 0.8


def has_marked_answer(item: ScoredRollOut) -> bool:
    """By a box, a tag or words such as "the answer is", or by holding nothing else. A gold answer counts as a mark."""
    reply = item.text or ""
    return item.gold is not None or bool(_MARKED.search(reply)) or stated_answer(reply) is not None


def ballot(item: ScoredRollOut) -> str | None:
    """The text to read its answer from. A number that an agent merely mentions is no answer."""
    abstains = not item.finished or (item.is_trace and not has_marked_answer(item))
    return None if abstains else item.text


def answer_weights(answers: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each of a problem's roll-outs, the sum of the values of those that give its answer; -1 if it gives none."""
    sums = np.bincount(answers - NO_ANSWER, values)
    return np.where(answers == NO_ANSWER, -1, sums[answers - NO_ANSWER])


def why_no_votes(answers: np.ndarray, marked: np.ndarray, targets: np.ndarray, problems: np.ndarray) -> str | None:
    """`answers` are numbers that are equal for equal answers."""
    answered = answers != NO_ANSWER
    if answered.mean() < 0.5:
        return f"{np.sum(~answered):,} of {len(answers):,} roll-outs have no final answer"
    if marked.mean() < 0.5 and not _behave_like_answers(answers[answered], targets[answered], problems[answered]):
        return "the roll-outs mark no final answer, and the numbers in them do not behave like answers"
    return None


def _behave_like_answers(answers: np.ndarray, targets: np.ndarray, problems: np.ndarray) -> bool:
    """Within a problem, correct answers are equal and equal answers are labelled alike. Across problems they differ."""
    right = targets == 1
    same_answer = _equal_pairs(problems, answers)
    right_but_different = _equal_pairs(problems[right]) - _equal_pairs(problems[right], answers[right])
    agreeing = _equal_pairs(problems, answers, targets)
    across = comb(len(answers), 2) - _equal_pairs(problems)
    differing = across - (_equal_pairs(answers) - same_answer)
    return agreeing > _MOST_PAIRS * (same_answer + right_but_different) and differing >= _MOST_PAIRS * across


def _equal_pairs(*columns: np.ndarray) -> int:
    counts = np.unique(np.column_stack(columns), axis=0, return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2
