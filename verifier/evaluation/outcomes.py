"""From scored roll-outs to the arrays that the metrics need: graded where need be, with answers numbered."""

import math
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from verifier.data.labels import success
from verifier.evaluation.metrics import by_problem, logit
from verifier.evaluation.scored_file import ScoredRollOut
from verifier.evaluation.votes import ballot, has_marked_answer
from verifier.grading import answers
from verifier.grading.answer_groups import NO_ANSWER, AnswerGroups
from verifier.grading.grader_pool import Grader
from verifier.runtime.console import progress
from verifier.runtime.errors import UserError
from verifier.runtime.workers import Failure


@dataclass(frozen=True)
class Outcomes:
    """One entry for each roll-out that has a value and a label."""

    order: np.ndarray
    """Its place among all the file's roll-outs."""
    problems: np.ndarray
    values: np.ndarray
    labels: np.ndarray
    lengths: np.ndarray
    answers: np.ndarray
    marked: np.ndarray
    """It marks a final answer, or its problem has a gold one."""
    contents: list[int]
    """Equal for copies of one roll-out."""
    token_scores: list[np.ndarray] | None
    """At the tokens that the policy wrote."""
    length_unit: str
    counts: Counter[str]
    """Of what was left out, truncated or graded here."""
    first_errors: list[tuple[int, int]] | None
    """(labelled, predicted), for the solutions that have both. None if no first error is labelled."""
    step_threshold: float

    @property
    def targets(self) -> np.ndarray:
        return success(self.labels)


def gather_outcomes(
    roll_outs: Iterator[ScoredRollOut], step_threshold: float, left_out: Container[int] = ()
) -> Outcomes:
    """`left_out` holds places among the roll-outs."""
    counts: Counter[str] = Counter()
    problem_numbers: dict[object, int] = {}
    entries, found, token_scores, lengths, contents = [], [], [], [], []
    errors: list[tuple[int | None, int | None]] = []
    numbered = ((order, item) for order, item in enumerate(roll_outs) if order not in left_out)
    grader = Grader("math", answers.TIME_LIMIT)
    with grader.workers, progress(None, every=10) as report:
        answer_groups = AnswerGroups(grader.workers)
        while batch := list(islice(numbered, 512)):
            kept = list(_with_value_and_label(batch, grader, counts))
            found += answer_groups.extract([ballot(item) for _, item in kept], [item.opened for _, item in kept])
            for order, item in kept:
                problem = problem_numbers.setdefault(item.problem, len(problem_numbers))
                entries.append((order, problem, item.value, item.label, has_marked_answer(item)))
                lengths.append(item.lengths)
                contents.append(_content_hash(item))
                counts["truncated"] += item.truncated
                if item.tokens:
                    token_scores.append(logit(item.tokens.values[item.tokens.written]).astype(np.float32))
                if item.transcript.step_ends:
                    errors.append((item.first_error, item.predicted_error(step_threshold)))
            report(len(entries), f"read the answers of {len(entries):,} roll-outs")
        if not entries:
            raise UserError("there is no roll-out with both a value and a label to evaluate")
        units = [unit for unit in ("tokens", "characters") if all(unit in known for known in lengths)]
        if not units:
            raise UserError("some rows are text and others token ids, so lengths do not compare: evaluate them apart")

        orders, problems, values, labels, marked = map(np.array, zip(*entries, strict=True))
        numbers = _numbered(found, by_problem(problems), answer_groups)
    counts["answer_failures"] = answer_groups.failures
    return Outcomes(
        order=orders,
        problems=problems,
        values=values,
        labels=labels,
        lengths=np.array([known[units[0]] for known in lengths]),
        answers=numbers,
        marked=marked,
        contents=contents,
        token_scores=token_scores if len(token_scores) == len(entries) else None,
        length_unit=units[0],
        counts=counts,
        first_errors=_comparable(errors, counts),
        step_threshold=step_threshold,
    )


def _numbered(found: list[str | None], groups: list[np.ndarray], answer_groups: AnswerGroups) -> np.ndarray:
    """Numbers that are equal where answers mean the same within a problem, or are written alike across problems."""
    numbers = np.full(len(found), NO_ANSWER)
    known: dict[str | None, int] = {}
    for members, meanings in zip(groups, answer_groups.number([[found[i] for i in x] for x in groups]), strict=True):
        for meaning in set(meanings.tolist()) - {NO_ANSWER}:
            alike = members[meanings == meaning]
            numbers[alike] = known.setdefault(found[alike[0]], len(known))
    return numbers


def _content_hash(item: ScoredRollOut) -> int:
    """Token ids count as one sequence, wherever the roll-in was cut."""
    prompt, completion = item.transcript.prompt, item.completion
    if isinstance(prompt, np.ndarray) and isinstance(completion, np.ndarray):
        return hash((np.concatenate([prompt, completion]).tobytes(), item.label))
    parts = (x.tobytes() if isinstance(x, np.ndarray) else str(x) for x in (prompt, completion))
    return hash((*parts, item.label))


def _comparable(errors: list[tuple[int | None, int | None]], counts: Counter[str]) -> list[tuple[int, int]] | None:
    known = [(labelled, predicted) for labelled, predicted in errors if labelled is not None]
    if not known:
        return None
    both = [(labelled, predicted) for labelled, predicted in known if predicted is not None]
    counts.update(without_first_error=len(errors) - len(known), without_step_values=len(known) - len(both))
    return both


def _with_value_and_label(
    batch: list[tuple[int, ScoredRollOut]], grader: Grader, counts: Counter[str]
) -> Iterator[tuple[int, ScoredRollOut]]:
    """Those with no label are graded against the gold answer. `counts` is told of what is left out."""
    ungraded = {order: item for order, item in batch if item.label is None and item.value is not None}
    for item in ungraded.values():
        if item.text is None:
            raise UserError(f"{item.place}: with no label, grading needs the completion's text")
    replies = [(item.text if item.finished else None, item.gold) for item in ungraded.values()]
    grades = dict(zip(ungraded, grader.grade(replies, [item.opened for item in ungraded.values()]), strict=True))
    for order, item in batch:
        label = grades.get(order, item.label)
        if item.value is None:
            counts["without_value"] += 1
        elif isinstance(label, Failure):
            counts["not_graded"] += 1
        elif label is None or math.isnan(label):
            counts["without_label"] += 1
        else:
            counts["graded"] += order in grades
            yield order, replace(item, label=float(label))
