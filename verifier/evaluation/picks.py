"""Which roll-outs `verifier select` keeps. One pass over the file leaves a few numbers for each, and no text."""

import math
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any

import numpy as np

from verifier.data.io.sources import Source
from verifier.data.labels import success
from verifier.data.rows.layouts import Group
from verifier.data.rows.problems import problem_of_place
from verifier.evaluation.labelled_rows import optionally_labelled_rows
from verifier.evaluation.scored_file import ScoredRollOut, read_scored
from verifier.evaluation.select_config import SelectConfig
from verifier.evaluation.votes import answer_weights, ballot
from verifier.grading import answers
from verifier.grading.answer_groups import AnswerGroups
from verifier.grading.grader_pool import Grader
from verifier.runtime.errors import UserError

Decode = Callable[[list[int]], str]
_BATCH = 512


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


def read_candidates(source: Source, config: SelectConfig) -> Iterator[tuple[Group, ScoredRollOut]]:
    return read_scored(optionally_labelled_rows(source, config), config, any_scale=config.by == "value")


def choose_picks(source: Source, config: SelectConfig, decode: Decode | None) -> Picks:
    stamp, has_messages = source.stamp, False
    keys, numbers, answer_ids = array("Q"), array("d"), array("q")
    known_answers: dict[str | None, int] = {None: 0}
    roll_outs = (item for _, item in read_candidates(source, config))
    with Grader("math", answers.TIME_LIMIT).workers as workers:  # They start at the first call.
        voting = AnswerGroups(workers) if config.by == "vote" else None
        while batch := list(islice(roll_outs, _BATCH if voting else 1)):
            for item in batch:
                keys.append(item.problem if isinstance(item.problem, int) else problem_of_place(item.place))
                numbers.extend(np.array([item.value, item.finished, item.label], float))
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
    places = _choose(config, problems, values, finished, votes)
    return Picks(places, problems, values, finished.astype(bool), labels, has_messages, stamp)


def _choose(
    config: SelectConfig, problems: np.ndarray, values: np.ndarray, finished: np.ndarray, votes: np.ndarray
) -> np.ndarray:
    """Any finished roll-out goes before any that was cut off. Of equals, the first in the file wins."""
    order = np.lexsort((-values, -votes, -finished, problems))
    order = order[~np.isnan(values[order])]
    ranks = np.arange(len(order)) - np.searchsorted(problems[order], problems[order])
    least = -math.inf if config.min_value is None else config.min_value
    picks = order[(ranks < config.top) & (values[order] >= least)]
    if not config.pairs:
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
        item = replace(item, text=decode(item.completion.tolist()))
    return ballot(item)


def _votes(
    voting: AnswerGroups, texts: list[Any], ids: np.ndarray, problems: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """The weight of each roll-out's answer within its problem."""
    order, votes = np.argsort(problems, kind="stable"), np.zeros(len(values))
    groups = (order[start:stop] for start, stop in pairwise([0, *np.bincount(problems).cumsum()]))
    while batch := list(islice(groups, _BATCH)):
        meanings = voting.number([[texts[i] for i in ids[group]] for group in batch])
        for group, meaning in zip(batch, meanings, strict=True):
            votes[group] = answer_weights(meaning, values[group])
    return votes
