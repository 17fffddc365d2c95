"""Which prompts a checkpoint was trained on, as hashes, so that an evaluation can tell when it is flattered."""

import json
from collections.abc import Iterable
from pathlib import Path

from verifier.runtime.errors import UserError

FILE = "trained_prompts.json"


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
