"""What "the same problem" means, for the validation split, the sampler and the report alike."""

import json
import reprlib
import unicodedata
from typing import Any, NamedTuple

import numpy as np
import xxhash

from verifier.data.columns import Columns, Layout
from verifier.data.labels import is_null
from verifier.data.rows.messages import Content, as_content, is_list_of
from verifier.data.transcript import Transcript
from verifier.runtime.errors import UserError

DATA_RULES = 4
"""A run stores it. Raise it in a release in which a row that was read before gives other ids, labels or problems."""
_GOLDS = {"answer", "ground_truth", "gold", "gold_answer", "reference_answer", "reward_model"}
_ORIGINS = {"data_source", "source", "dataset", "benchmark", "subset", "domain"}
_MOST_OPENINGS, _MOST_DIALOGUE_OPENINGS = 16, 256


class _Task(NamedTuple):
    facts: dict[str, int]
    """Its first row's gold answer and origin."""
    length: int
    """Of its first prompt, if that is text."""
    openings: dict[int, int]
    """With the number of chats in which each got a single reply."""


class Problems:
    """Numbers the problems of one pass over a source. A run keeps the `rules` that it began under, and so its split."""

    def __init__(self, columns: Columns, rules: int = DATA_RULES) -> None:
        self._columns, self._rules = columns, rules
        self._by_task: dict[int, int] = {}
        self._by_prompt: dict[int, int] = {}
        self._tasks: dict[int, _Task] = {}

    def identify(
        self, row: dict[str, Any], layout: Layout, items: list[Transcript], bare: list[Transcript]
    ) -> tuple[int | None, int | None]:
        """The row's problem, and its prompt. `bare` are the `items` without the parts that other columns add."""
        prompt = self._prompt_of(row, items)
        if key := layout.get("problem"):
            if is_null(row[key]):
                raise UserError(f"column {key!r} is empty, and --problem-key needs an entry in each row")
            return _by_key(row[key]), prompt
        if self._rules == 1:  # Only a shared prompt that was the same to the last space joined rows.
            shared = bare and not ("prompt" in layout and is_list_of(row[layout["prompt"]], list))
            return _digest(_turns_of(bare[0].prompt)) if shared else None, prompt
        if self._rules < 4:  # Neither a task's id nor the columns beside a text were read.
            return self._prompt_of(row, bare) if bare and isinstance(bare[0].prompt, str) else prompt, prompt
        if not (key := layout.get("task_id") or layout.get("task_name")) or is_null(row[key]):
            return prompt, prompt
        # An id may be a row's own, so equal prompts join too. But in a dialogue the prompt is only an opening line.
        task = _by_key(row[key])
        problem = self._by_task.get(task, task)
        is_dialogue = any(isinstance(item.completion, list) and len(item.completion) > 1 for item in items)
        if prompt and (doubt := self._doubt(row, task, prompt, items, is_dialogue)):
            raise UserError(
                f"{key} {reprlib.repr(row[key])} seems to stand for several problems, as its rows have {doubt}. "
                f"To group rows by their prompts, pass --metadata-keys {key}. To trust the id, pass --problem-key {key}"
            )
        if prompt and not is_dialogue:
            problem = self._by_prompt.setdefault(prompt, problem)
        return self._by_task.setdefault(task, problem), prompt

    def _doubt(
        self, row: dict[str, Any], task: int, prompt: int, items: list[Transcript], is_dialogue: bool
    ) -> str | None:
        """What speaks against joining this row to the earlier ones of its id. A later turn opens as the first did."""
        golds = _GOLDS | {name.lower() for name in self._columns.given("answer")}
        names = [name for name in row if name.lower() in golds or name.lower() in _ORIGINS]
        facts = {name.lower(): _by_key(row[name]) for name in names if not is_null(row[name])}
        asked, opening = items[0].prompt, prompt
        first = self._tasks.setdefault(task, _Task(facts, len(asked) if isinstance(asked, str) else 0, {}))
        most = _MOST_DIALOGUE_OPENINGS if is_dialogue or isinstance(asked, np.ndarray) else _MOST_OPENINGS
        if isinstance(asked, list):
            opening = problem_of(asked[: next((i + 1 for i, x in enumerate(asked) if x["role"] == "user"), None)])
        elif isinstance(asked, str) and not is_dialogue and prompt not in first.openings:
            opening, most = problem_of(asked[: first.length or None]), 1  # A text is the question itself.
        differing = [name for name in facts if first.facts.get(name, facts[name]) != facts[name]]
        if differing and opening not in first.openings:
            return f"different prompts and differ in {differing[0]!r}"
        if first.openings and golds & facts.keys() & first.facts.keys():  # One gold answer vouches for any opening.
            return None
        replies = len(items) if most == _MOST_OPENINGS and opening == prompt else 0
        first.openings[opening] = first.openings.get(opening, 0) + replies
        if sum(count > 1 for count in first.openings.values()) > 1:
            return "different prompts, each with several replies"
        return f"{len(first.openings)} different prompts" if len(first.openings) > most else None

    def _prompt_of(self, row: dict[str, Any], items: list[Transcript]) -> int | None:
        """By its text, if that stands beside ids. None for a row whose roll-ins do not show where the prompt ends."""
        distinct = list({id(item.prompt): item.prompt for item in items}.values())
        if distinct and isinstance(distinct[0], np.ndarray) and (key := self._columns.find("question", row)):
            text = row[key]
            if text and (isinstance(text, str) or is_list_of(text, dict)):
                return problem_of(as_content(text))
        found = {problem_of(prompt) for prompt in distinct}
        return found.pop() if len(found) == 1 and (len(distinct[0]) or isinstance(distinct[0], str)) else None


def problem_of(prompt: Content) -> int:
    """Spaces at the ends of the text and of its lines do not count, nor does a reply that has begun."""
    if isinstance(prompt, np.ndarray):
        return xxhash.xxh3_64_intdigest(prompt.astype(np.int64).tobytes())
    turns = _turns_of(prompt)
    asked = turns[:-1] if turns[-1][0] == "assistant" else turns
    return _digest([(role, _tidy(text)) for role, text in asked])


def problem_of_place(place: str) -> int:
    return _digest({"place": place})


def _turns_of(prompt: Content) -> list[Any]:
    if isinstance(prompt, np.ndarray):
        return prompt.tolist()
    return [("user", prompt)] if isinstance(prompt, str) else [(said["role"], said["content"]) for said in prompt]


def _by_key(entry: Any) -> int:
    """7, 7.0 and "7" are one entry, since formats differ in what they make of it."""
    if isinstance(entry, float) and entry.is_integer():
        entry = int(entry)
    return _digest(entry if isinstance(entry, dict | list) else _tidy(str(entry)))


def _tidy(text: str) -> str:
    return "\n".join(line.rstrip() for line in unicodedata.normalize("NFC", text).strip().splitlines())


def _digest(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(value, sort_keys=True, default=str).encode())
