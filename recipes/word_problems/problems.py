"""The task: one-step word problems, and the judge that knows their answers."""

import itertools
import json
import random
import re
from pathlib import Path
from typing import Any

NAMES = ("Tom", "Ann", "Sam", "Mia", "Ben", "Eva", "Leo", "Zoe", "Max", "Amy", "Dan", "Kim")
THINGS = ("cats", "books", "pens", "apples", "coins", "cards", "eggs", "stamps", "toys", "shells", "cups", "hats")
GAINS = ("gets {} more", "buys {} more", "finds {} more", "wins {} more")
LOSSES = ("loses {}", "sells {}", "gives away {}", "drops {}")
SYSTEM = {"role": "system", "content": "Be brief."}
TEMPERATURE, MAX_NEW_TOKENS = 0.7, 24
GROUP_SIZE, STEP_SIZE = 8, 32
"""Roll-outs of a problem, and of a GRPO step."""
HELD_OUT_SAMPLES = 4
"""For each held-out problem, before GRPO and after."""


def number_pairs(split: str) -> list[tuple[int, int]]:
    """The larger number is first, so that no two splits share a sum in either order, or a difference."""
    pairs = [(a, b) for a, b in itertools.product(range(3, 21), range(2, 10)) if a > b]
    random.Random(0).shuffle(pairs)
    return {"test": pairs[:28], "validation": pairs[28:44], "train": pairs[44:]}[split]


def make_problems(split: str, count: int) -> list[dict[str, Any]]:
    """Each sum of the split comes once before any comes again, in other words."""
    rng = random.Random(split)
    problems: dict[str, str] = {}
    sums = itertools.cycle(itertools.product(number_pairs(split), (1, -1)))
    while len(problems) < count:
        (a, b), sign = next(sums)
        name, things, change = rng.choice(NAMES), rng.choice(THINGS), rng.choice(GAINS if sign > 0 else LOSSES)
        story = f"{name} has {a} {things} and {change.format(b)}."
        problems[f"{story} How many {things} does {name} have now? Answer in one sentence."] = str(a + sign * b)
    return [{"prompt": [SYSTEM, {"role": "user", "content": text}], "answer": gold} for text, gold in problems.items()]


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def is_correct(reply: str, answer: str) -> bool:
    """Whether the reply's last number is the answer."""
    return re.findall(r"-?\d+(?:\.\d+)?", reply)[-1:] == [answer]
