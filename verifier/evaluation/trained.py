"""Which of a file's roll-outs belong to problems that a model was trained on, from the column that `score` adds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from verifier.data.columns import Columns
from verifier.data.io.sources import Source
from verifier.data.rows.layouts import Group, read_group
from verifier.evaluation.labelled_rows import find_column
from verifier.models.io.trained_prompts import TRAINED_COLUMN, trained_problems
from verifier.runtime.errors import located


class Trained(NamedTuple):
    problems: int
    of_problems: int
    roll_outs: frozenset[int]
    """Their places among all of the file's roll-outs."""


def find_trained(sources: Sequence[Source], columns: Columns) -> Trained | None:
    """In the first source. A problem counts if the model of any source was trained on it."""
    prompts = {group.prompt for source in sources for group in _groups(source, columns, marked_only=True)} - {None}
    if not prompts:
        return None
    problems, total = trained_problems(_groups(sources[0], columns), prompts)
    each = (group.problem for group in _groups(sources[0], columns) for _ in group.transcripts)
    places = frozenset(place for place, problem in enumerate(each) if problem in problems)
    return Trained(len(problems), total, places) if problems else None


def _groups(source: Source, columns: Columns, marked_only: bool = False) -> Iterator[Group]:
    for place, row in source.rows(columns):
        if not marked_only or ((key := find_column(TRAINED_COLUMN, row)) and str(row[key]).lower() in ("true", "1")):
            with located(place):
                yield read_group(row, columns)
