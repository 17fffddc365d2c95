"""Final answers, found and compared by math-verify. These can run for ever, so call them through `Workers`."""

import logging
from functools import lru_cache
from typing import Any

TIME_LIMIT = 5.0


def warm_up() -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own, softer, limit is off.
    same("1", "\\frac{2}{2}")


def extract(text: str) -> str | None:
    """The final answer as it was written, in a form that `same` reads."""
    from math_verify import parse

    found = parse(text, parsing_timeout=None, raise_on_error=True)
    return (str(found[-1]).strip() or None) if found else None


def gold(answer: Any) -> str:
    """A gold answer: bare, boxed, or at the end of a worked solution after GSM8K's `####`."""
    if isinstance(answer, list):
        if len(answer) != 1:
            raise ValueError(f"a gold answer must be one answer, and this is a list of {len(answer)}")
        answer = answer[0]
    text = str(answer).rpartition("####")[2].strip()
    return (extract(text) or text) if "\\boxed" in text else text.strip("$")


def same(expected: str, answer: str) -> bool:
    from math_verify import verify

    return expected == answer or verify(_parsed(expected), _parsed(answer), timeout_seconds=None, raise_on_error=True)


def is_correct(completion: str, answer: Any) -> bool:
    found = extract(completion)
    return found is not None and same(gold(answer), found)


def equal_to_earlier(answers: list[str]) -> list[int]:
    """For each answer, the index of the first that means the same."""
    firsts: list[int] = []
    for i, answer in enumerate(answers):
        firsts.append(next((first for first in dict.fromkeys(firsts) if same(answers[first], answer)), i))
    return firsts


@lru_cache(maxsize=1024)
def _parsed(answer: str) -> list[Any]:
    from math_verify import parse

    return parse(f"\\boxed{{{answer}}}", parsing_timeout=None, raise_on_error=True)
