"""The forms of a label, and what each means for the value."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any

from verifier.runtime.errors import UserError

INCORRECT, CORRECT, UNFINISHED = 0, 1, 2
_LABEL_WORDS = {
    **dict.fromkeys(["incorrect", "false", "no", "wrong"], INCORRECT),
    **dict.fromkeys(["correct", "true", "yes"], CORRECT),
    **dict.fromkeys(["unfinished", "incomplete"], UNFINISHED),
}


def is_null(cell: Any) -> bool:
    """As JSON, CSV and pandas leave a cell empty."""
    return cell is None or (isinstance(cell, str | float) and (cell != cell or not str(cell).strip()))


def as_label(value: Any) -> float:
    """0, 1, 2 or a fraction, from a number, a boolean or a word in any letter case."""
    try:
        label = float(_LABEL_WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        label = math.nan
    if not (0 <= label <= 1 or label == UNFINISHED):
        comma = isinstance(value, str) and value.strip().replace(",", "", 1).isdecimal() and "," in value
        raise UserError(
            f"label {reprlib.repr(value)} is not 0 (incorrect), 1 (correct), 2 (unfinished), a boolean or a fraction"
            + ": write a decimal comma as a point, and several labels as a list" * comma
        )
    return label


def as_written(label: float) -> float:
    """For a file: an integer, unless it is a fraction."""
    return label if label % 1 else int(label)


def success(labels: Any) -> Any:
    """What the value should be, for one label or for an array. Unfinished counts as failure."""
    return labels * (labels != UNFINISHED)


def outcome_of_steps(labels: Sequence[float]) -> float:
    """Correct if every step is. Fractions are estimates of how the solution will end, so of those the last counts."""
    if any(label % 1 for label in labels):
        return labels[-1]
    return min(labels, key=lambda label: (success(label), label))


class LabelScale:
    """Watches one column. Beside fractions, the number 2 is a reward on another scale, and not `unfinished`."""

    def __init__(self) -> None:
        self._fraction: str | None = None
        self._two: str | None = None

    def check(self, cell: Any, place: str) -> None:
        """`cell` is a row's label, or its lists of them, as the user wrote it."""
        if isinstance(cell, list | tuple):
            for label in cell:
                self.check(label, place)
            return
        try:
            number = float(cell)
        except (TypeError, ValueError):
            return
        self._fraction = self._fraction or (f"{number:g} in {place}" if 0 < number < 1 else None)
        self._two = self._two or (place if number == UNFINISHED else None)
        if self._fraction and self._two:
            raise UserError(
                f"the labels hold fractions ({self._fraction}) and a 2 (in {self._two}), so they look like rewards on "
                "another scale: bring them into 0 to 1, and write the word unfinished for a roll-out that was cut off"
            )
