"""The graders that `--grader` names, called in this process."""

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from verifier.data.labels import as_label
from verifier.data.reasoning import after_reasoning
from verifier.grading import answers
from verifier.runtime.errors import UserError
from verifier.runtime.plugins import import_named

_BUILT_IN = {"math": answers.gold, "exact": answers.gold_text}
"""With how each reads a gold answer."""


def grade(completion: str, answer: Any, opened: bool = False, grader: str = "math") -> float:
    """A finished reply's label. `opened`: the prompt began the reasoning, which `opens_reasoning` tells.

    This has no time limit: `Grader` gives it one.
    """
    if grader == "math":
        return float(answers.is_correct(completion, answer, opened))
    if grader == "exact":
        return float(after_reasoning(completion, opened) == answers.gold_text(answer))
    return as_label(_users_function(grader)(completion, answer))


def check_gold(answer: Any, grader: str = "math") -> None:
    """Refuse a gold answer that nothing could match. The user's own grader may take any shape, such as test cases."""
    _BUILT_IN.get(grader, answers.check_present)(answer)


def load_grader(grader: str) -> str:
    """Import the grader, and return its identity: its name, and for the user's own a hash of its source."""
    if grader in _BUILT_IN:
        return grader
    function, named = _users_function(grader), grader.rpartition(":")[0]
    modules = Path(named).stem if named.endswith(".py") else named, getattr(function, "__module__", "")
    files = [getattr(sys.modules.get(module), "__file__", None) for module in modules]  # It may be imported there.
    source = b"".join(Path(file).read_bytes() for file in files if file and Path(file).is_file())
    return f"{grader} {xxhash.xxh3_64_hexdigest(source)}"


@cache
def _users_function(name: str) -> Callable[[str, Any], Any]:
    if ":" not in name:
        raise UserError(f"--grader is math, exact or module:function, and not {name}")
    return import_named(name, "--grader")
