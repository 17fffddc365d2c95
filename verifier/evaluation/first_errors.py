"""Finding a solution's first wrong step, measured as ProcessBench measures it."""

import reprlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from statistics import fmean, harmonic_mean
from typing import Any

from verifier.runtime.errors import UserError

NO_ERROR = -1


def first_under(values: Iterable[float], threshold: float) -> int:
    return next((step for step, value in enumerate(values) if value < threshold), NO_ERROR)


def as_first_error(cell: Any, steps: int) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(cell, bool) and float(cell) in range(NO_ERROR, steps):
            return int(float(cell))
    raise UserError(
        f"the first error must be a step from 0 to {steps - 1}, or -1 if there is none, and is {reprlib.repr(cell)}"
    )


def process_metrics(first_errors: Sequence[tuple[int, int]]) -> dict[str, Any]:
    """From each solution's (labelled, predicted) first error. F1 is None unless there are solutions of both kinds."""
    with_error = [labelled == predicted for labelled, predicted in first_errors if labelled != NO_ERROR]
    without_error = [labelled == predicted for labelled, predicted in first_errors if labelled == NO_ERROR]
    both = with_error and without_error
    return {
        "process_f1": float(harmonic_mean([fmean(with_error), fmean(without_error)])) if both else None,
        "process_accuracy_with_error": fmean(with_error) if with_error else None,
        "process_accuracy_without_error": fmean(without_error) if without_error else None,
        "n_with_error": len(with_error),
        "n_without_error": len(without_error),
    }
