"""Which of a file's roll-outs belong to problems that a model was trained on, from the column that `score` adds."""

from collections.abc import Sequence
from typing import NamedTuple

from verifier.data.columns import Columns
from verifier.data.io.readers import Row
from verifier.data.io.sources import Source
from verifier.data.rows.layouts import read_groups
from verifier.evaluation.labelled_rows import find_column
from verifier.models.io.trained_prompts import TRAINED_COLUMN, trained_problems


class Trained(NamedTuple):
    problems: int
    of_problems: int
    roll_outs: frozenset[int]
    """Their places among all of the file's roll-outs."""


def find_trained(sources: Sequence[Source], columns: Columns) -> Trained | None:
    """In the first source. A problem counts if the model of any source was trained on it."""
    marked = (source for source in sources if any(_is_marked(row) for _, row in source.rows(columns)))
    prompts = {x.prompt for source in marked for x in read_groups(source, columns) if _is_marked(x.row)} - {None}
    if not prompts:
        return None
    problems, total = trained_problems(((x.problem, x.prompt) for x in read_groups(sources[0], columns)), prompts)
    each = (group.problem for group in read_groups(sources[0], columns) for _ in group.transcripts)
    places = frozenset(place for place, problem in enumerate(each) if problem in problems)
    return Trained(len(problems), total, places) if problems else None


def _is_marked(row: Row) -> bool:
    key = find_column(TRAINED_COLUMN, row)
    return key is not None and str(row[key]).lower() in ("true", "1")
