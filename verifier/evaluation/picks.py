"""Which roll-outs `verifier select` keeps. One pass over the file leaves a few numbers for each, and no text."""

import math
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from verifier.data.columns import Columns
from verifier.data.io.sources import Source
from verifier.data.labels import UNFINISHED, success
from verifier.data.rows.labelling import with_labels
from verifier.data.rows.layouts import Group, read_groups
from verifier.data.rows.problems import problem_of_place
from verifier.evaluation.labelled_rows import find_column
from verifier.evaluation.scored_file import ScoredRollOut, read_row
from verifier.evaluation.votes import ballot
from verifier.grading import answers
from verifier.grading.answer_groups import NO_ANSWER, AnswerGroups
from verifier.grading.grader_pool import Grader
from verifier.runtime.errors import UserError, located

Decode = Callable[[list[int]], str]
_BATCH = 512


class Rule(NamedTuple):
    by_vote: bool
    top: int
    min_value: float | None
    pairs: bool


@dataclass(frozen=True)
class Picks:
    """Roll-outs go by their places among all in the file."""

    places: np.ndarray
    """[picks, 1], or [picks, 2] with the rejected one. Problems are in the order in which they first appear."""
    problems: np.ndarray
    """This and the next three have an entry for each roll-out."""
    values: np.ndarray
    finished: np.ndarray
    labels: np.ndarray
    has_messages: bool
    stamp: str

    def accuracies(self) -> tuple[float, float] | None:
        """The picks' mean label, and that of as many random picks from the same problems. None with no labels."""
        known = ~np.isnan(self.labels) & ~np.isnan(self.values)
        if not len(picked := self.places[known[self.places[:, 0]], 0]):
            return None
        targets = np.where(known, success(np.nan_to_num(self.labels)), 0)
        by_problem = np.bincount(self.problems, targets) / np.maximum(np.bincount(self.problems, known), 1)
        return float(targets[picked].mean()), float(by_problem[self.problems[picked]].mean())


def scored_groups(
    source: Source, columns: Columns, any_scale: bool = True
) -> Iterator[tuple[Group, list[ScoredRollOut]]]:
    """Labels are optional here, and NaN where there is none."""
    for group in read_groups(source, columns):
        if "label" in group.layout or columns.label_key:
            group = with_labels(group, columns, nulls=True)
        with located(group.place):
            if not find_column("value", group.row):
                raise UserError("there is no column 'value': run `verifier score` on this file first")
            roll_outs = read_row(group, [(item.label, None) for item in group.transcripts], columns, None, any_scale)
        yield group, roll_outs


def is_finished(item: ScoredRollOut) -> bool:
    return item.finished and item.label != UNFINISHED


def choose_picks(source: Source, columns: Columns, rule: Rule, decode: Decode | None) -> Picks:
    stamp, has_messages = source.stamp, False
    keys, numbers, answer_ids = array("Q"), array("d"), array("q")
    known_answers: dict[str | None, int] = {None: 0}
    roll_outs = (item for _, items in scored_groups(source, columns, not rule.by_vote) for item in items)
    with ExitStack() as stack:
        voting = AnswerGroups(stack.enter_context(Grader("math", answers.TIME_LIMIT).workers)) if rule.by_vote else None
        while batch := list(islice(roll_outs, _BATCH if voting else 1)):
            for item in batch:
                keys.append(item.problem if isinstance(item.problem, int) else problem_of_place(item.place))
                numbers.extend(np.array([item.value, is_finished(item), item.label], float))
                has_messages |= isinstance(item.prompt, list) or isinstance(item.completion, list)
            if voting:
                found = voting.extract([_ballot(item, decode) for item in batch], [item.opened for item in batch])
                answer_ids.extend(known_answers.setdefault(answer, len(known_answers)) for answer in found)

        values, finished, labels = np.frombuffer(numbers).reshape(-1, 3).T
        if np.isnan(values).all():
            raise UserError(f"{source.name} holds no roll-out with a value")
        _, firsts, inverse = np.unique(np.frombuffer(keys, np.uint64), return_index=True, return_inverse=True)
        problems, votes = firsts.argsort().argsort()[inverse], np.zeros(len(values))
        if voting:
            votes = _votes(
                voting, [*known_answers], np.frombuffer(answer_ids, np.int64), problems, np.nan_to_num(values)
            )
    places = _choose(rule, problems, values, finished, votes)
    return Picks(places, problems, values, finished.astype(bool), labels, has_messages, stamp)


def _choose(
    rule: Rule, problems: np.ndarray, values: np.ndarray, finished: np.ndarray, votes: np.ndarray
) -> np.ndarray:
    """Any finished roll-out goes before any that was cut off. Of equals, the first in the file wins."""
    order = np.lexsort((-values, -votes, -finished, problems))
    order = order[~np.isnan(values[order])]
    ranks = np.arange(len(order)) - np.searchsorted(problems[order], problems[order])
    least = -math.inf if rule.min_value is None else rule.min_value
    picks = order[(ranks < rule.top) & (values[order] >= least)]
    if not rule.pairs:
        return picks[:, None]
    others = order[ranks > 0]
    others = others[np.lexsort((values[others], problems[others]))]
    picks = picks[np.isin(problems[picks], problems[others])]
    rejected = others[np.searchsorted(problems[others], problems[picks])]
    is_better = np.zeros(len(picks), bool)
    for key in (values, votes, finished):
        is_better = np.where(key[picks] == key[rejected], is_better, key[picks] > key[rejected])
    return np.column_stack([picks, rejected])[is_better]


def _ballot(item: ScoredRollOut, decode: Decode | None) -> str | None:
    if isinstance(item.completion, np.ndarray) and item.text is None:
        if not decode:
            raise UserError(f"{item.place}: a vote needs the text of these token ids: pass --tokenizer-path")
        item = replace(item, decoded=decode(item.completion.tolist()))
    return ballot(item)


def _votes(
    voting: AnswerGroups, texts: list[Any], ids: np.ndarray, problems: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """For each roll-out, the sum of the values of its problem's roll-outs that give its answer; -1 if it gives none."""
    order, votes = np.argsort(problems, kind="stable"), np.zeros(len(values))
    groups = (order[start:stop] for start, stop in pairwise([0, *np.bincount(problems).cumsum()]))
    while batch := list(islice(groups, _BATCH)):
        meanings = voting.number([[texts[i] for i in ids[group]] for group in batch])
        for group, meaning in zip(batch, meanings, strict=True):
            sums = np.bincount(meaning - NO_ANSWER, values[group])
            votes[group] = np.where(meaning == NO_ANSWER, -1, sums[meaning - NO_ANSWER])
    return votes
