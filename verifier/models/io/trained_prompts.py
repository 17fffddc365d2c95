"""Which prompts a checkpoint was trained on, as hashes, so that an evaluation can tell when it is flattered."""

import json
from collections import Counter
from collections.abc import Container, Iterable
from pathlib import Path

from verifier.runtime.errors import UserError

FILE = "trained_prompts.json"
TRAINED_COLUMN = "trained_on"
"""In a scored file: true in the rows of a problem that the model was trained on."""


def write_trained_prompts(folder: Path, prompts: Iterable[int]) -> None:
    (folder / FILE).write_text(json.dumps([f"{prompt:x}" for prompt in sorted(prompts)]))


def read_trained_prompts(folder: Path) -> set[int]:
    """Empty for a model that `verifier train` did not make, or made before it kept them."""
    try:
        return {int(prompt, 16) for prompt in json.loads((folder / FILE).read_text())}
    except FileNotFoundError:
        return set()
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder / FILE} is damaged: {error}") from error


def trained_problems(
    rows: Iterable[tuple[int | None, int | None]], prompts: Container[int | None]
) -> tuple[frozenset[int], int]:
    """From each row's problem and prompt: the problems that were trained on, and the number of all.

    Trials of two tasks can begin alike by chance, so a problem counts if most of its rows have one of `prompts`.
    """
    lead: Counter[int] = Counter()
    for problem, prompt in rows:
        if problem is not None:
            lead[problem] += 1 if prompt in prompts else -1
    return frozenset(problem for problem, count in lead.items() if count > 0), len(lead)
