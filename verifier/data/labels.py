"""The forms of a label, and what each means for the value."""

import reprlib
from typing import Any

import numpy as np

from verifier.runtime.errors import UserError

INCORRECT, CORRECT, UNFINISHED = 0, 1, 2
_LABEL_WORDS = {
    **dict.fromkeys(["incorrect", "false", "no", "wrong"], INCORRECT),
    **dict.fromkeys(["correct", "true", "yes"], CORRECT),
    **dict.fromkeys(["unfinished", "incomplete"], UNFINISHED),
}


def as_label(value: Any) -> float:
    """0, 1, 2 or a fraction, from a number, a boolean or a word in any letter case."""
    try:
        label = float(_LABEL_WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        label = np.nan
    if not (0 <= label <= 1 or label == UNFINISHED):
        raise UserError(
            f"label {reprlib.repr(value)} is not 0 (incorrect), 1 (correct), 2 (unfinished), a boolean or a fraction"
        )
    return label


def success(labels: np.ndarray) -> np.ndarray:
    """What the value should be. Unfinished counts as failure."""
    return np.where(labels == UNFINISHED, 0, labels)
