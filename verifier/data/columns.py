"""The flags that say which column holds what, and the layout that follows from them and from a source's columns."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Annotated, Any

from verifier.runtime.errors import UserError, located
from verifier.runtime.flags import FIXED

Layout = Mapping[str, str]
"""The column of each role. The roll-outs are in `completion`, `messages`, `chosen` and `rejected`, or `a` and `b`."""

CONTENT_ROLES = ("prompt", "completion", "messages", "chosen", "rejected", "a", "b")
PROMPT_PARTS = ("input", "history", "system")
"""The roles that are added to a prompt, in this order."""
SCORE_COLUMNS = (
    *("value", "step_values", "turn_values", "truncated"),
    *("token_values", "token_texts", "token_mask", "token_offsets"),
)
"""Those that `verifier score` adds."""

_MAIN_NAMES = {
    "prompt": ("roll_in_ids", "prompt"),
    "completion": ("roll_outs_ids", "completions", "completion"),
    "label": ("labels", "label"),
    "question": ("prompt", "question", "problem", "instruction"),  # the prompt, in a file of problems
    "answer": ("answer",),
    "messages": ("messages", "conversations"),
    "chosen": ("chosen", "chosen_response", "response_chosen", "chosen_messages", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "rejected_messages", "non_preferred_output"),
    "mask": ("roll_outs_mask",),
    "problem": ("trial_of",),  # which the readers of harnesses' files add
}
_OPTIONAL_NAMES = {
    "finished": ("finished", "finish_reason", "finish_reasons"),
    "task_id": ("task_id", "instance_id", "problem_id", "question_id", "episode_id"),
    "task_name": ("task_name", "problem_name"),
    "system": ("system", "system_prompt", "system_message", "instructions"),
    "history": ("history",),
    "input": ("input",),
    "tools": ("tools", "functions"),
    "template_kwargs": ("chat_template_kwargs",),
}
"""These are read wherever they stand, unless --metadata-keys names them."""
_PREFERENCE_NAMES = {
    "preference_prompt": ("prompt", "question", "instruction", "problem", "query", "input", "context"),
    "response": ("response", "output"),
    "verdict": ("label", "winner", "verdict", "preference", "preferred", "better_response_id"),
}
_NAMES = _MAIN_NAMES | _OPTIONAL_NAMES | _PREFERENCE_NAMES
_ABSENT_IF_NULL = re.compile("rejected|system")  # as in a row that was joined with those of another layout
_SIDE = re.compile(r"(response|answer|output|completion|conversation|reply)_?[a-d\d]")


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Which column holds what."""

    prompt_key: str | None = None
    """The column of prompts. By default `roll_in_ids` or `prompt`."""
    completion_key: str | None = None
    """The column of roll-outs. By default `roll_outs_ids`, `completions` or `completion`."""
    label_key: str | None = None
    """The column of outcomes. By default `labels` or `label`."""
    answer_key: str | None = None
    """The column of gold answers, which only grading reads. By default `answer`."""
    reference_key: Annotated[str | None, FIXED] = None
    """A column that the verifier reads and the policy never saw, such as a gold answer. By default the model's."""
    steps: bool = False
    """A list of texts is the steps of one solution, and not several roll-outs. A list of labels has one for each."""
    finished_key: str | None = None
    """The column that says if a reply ended or was cut off. By default `finished` or `finish_reason`."""
    problem_key: Annotated[str | None, FIXED] = None
    """A column that is equal for the rows of one problem. By default a task's id, or else the prompt."""
    messages_key: str | None = None
    """The column that holds a whole chat, in any dialect. By default `messages`, if there are no completions."""
    metadata_keys: tuple[str, ...] = ()
    """Columns, and keys of a message, that the policy never saw and that are not to be read."""

    def layout(self, row: dict[str, Any], roll_outs: bool = True) -> Layout:
        """Worked out once for all the rows that have these columns. Without `roll_outs`, it is of a prompt alone."""
        names = [name for name, cell in row.items() if cell is not None or not _ABSENT_IF_NULL.search(name)]
        dotted = [key for role in _FLAGGED_ROLES for key in self.given(role) if "." in key and _reaches(row, key)]
        return _layout(self, (*names, *dotted), roll_outs)

    @property
    def reference_column(self) -> str | None:
        """`verifier collect` writes any gold answer as `answer`, so that name follows --answer-key."""
        return (self.answer_key or "answer") if self.reference_key == "answer" else self.reference_key

    def given(self, role: str) -> list[str]:
        """The alternatives that a flag names."""
        flag = self.reference_column if role == "reference" else getattr(self, f"{role}_key", None)
        return list(dict.fromkeys([flag, *flag.split(",")])) if flag else []

    def find(self, role: str, names: Collection[str]) -> str | None:
        """Which of `names`, or of a row's keys, plays `role`. Case and spaces count only to tell two apart."""
        hidden = self.metadata_keys if role in _OPTIONAL_NAMES else ()
        for wanted in self.given(role) or _NAMES[role]:
            for matches in ({n for n in names if n == wanted}, {n for n in names if _plain(n) == _plain(wanted)}):
                if len(matches) == 1 and (self.given(role) or matches.isdisjoint(hidden)):
                    return matches.pop()
            if "." in wanted and isinstance(names, dict) and _reaches(names, wanted):
                return wanted
        return None

    def require(self, role: str, names: Collection[str]) -> str:
        if (found := self.find(role, names)) is None:
            raise UserError(
                f"no {role} column ({' or '.join(self.given(role) or _NAMES[role])}). "
                f"The columns are {', '.join(map(repr, names))}: name one with --{role}-key"
            )
        return found

    def knows(self, name: str) -> bool:
        """Whether a column of this name plays a main role, by which a header is told from other rows."""
        return _plain(name) in map(_plain, chain(*map(self.given, _FLAGGED_ROLES), *_MAIN_NAMES.values()))


_FLAGGED_ROLES = [name.removesuffix("_key") for name in Columns.__dataclass_fields__ if name.endswith("_key")]


@lru_cache(256)
def _layout(columns: Columns, names: tuple[str, ...], roll_outs: bool) -> Layout:
    found = {role: name for role in _NAMES if (name := columns.find(role, names))}
    layout = _preference_columns(columns, found, names) if roll_outs else {}
    layout = layout or _text_columns(columns, found, names, roll_outs)
    # A chat holds all that was said. Beside a prompt, `task_name` is the name of a benchmark.
    unread: tuple[str, ...] = ("history", "input") if "messages" in layout else ("task_name",)
    unread += () if roll_outs else ("task_id", "task_name")  # Prompts alone are not grouped.
    others = [name for name in names if name not in layout.values()]
    for role in (role for role in ("problem", "mask", *_OPTIONAL_NAMES) if role not in unread):
        if name := columns.require(role, names) if columns.given(role) else columns.find(role, others):
            layout[role] = name
    label = found.get("verdict" if "a" in layout and not columns.label_key else "label")
    layout |= {"label": label} if label and "chosen" not in layout else {}
    return layout | ({"reference": _reference_column(columns, layout, names)} if columns.reference_key else {})


def _reference_column(columns: Columns, layout: Layout, names: tuple[str, ...]) -> str:
    with located("the reference is missing"):
        name = columns.require("reference", names)
    if role := next((role for role in layout if layout[role] == name and role != "problem"), None):
        cure = f"if the policy never saw it, pass --metadata-keys {name}" if role in _OPTIONAL_NAMES else "name another"
        raise UserError(f"column {name!r} is read as the {role}, so it cannot be the reference too: {cure}")
    return name


def _text_columns(columns: Columns, found: dict[str, str], names: tuple[str, ...], roll_outs: bool) -> dict[str, str]:
    """What a flag names goes first. Then a completion, or a prompt that is read alone, goes before a chat."""
    role = "completion" if roll_outs else "prompt" if columns.prompt_key else "question"
    if columns.messages_key:  # Paths may differ in layout.
        is_chat = "messages" in found or role not in found
    else:
        is_chat = "messages" in found and role not in found and not columns.given(role)
    if is_chat:
        return {"messages": columns.require("messages", names)}
    if roll_outs:
        return {role: columns.require(role, names) for role in ("prompt", "completion")}
    return {"prompt": found.get(role) or columns.require("prompt", names)}


def _preference_columns(columns: Columns, found: dict[str, str], names: tuple[str, ...]) -> dict[str, str]:
    """Empty if the row is no preference."""
    sides = sorted((name for name in names if _SIDE.fullmatch(_plain(name))), key=_plain)
    roles = ["a", "b"]
    if columns.completion_key:
        sides = [name for name in sides if _plain(name) in map(_plain, columns.given("completion"))]
    elif found.keys() >= {"chosen", "rejected"} and not ("completion" in found or columns.messages_key):
        roles, sides = ["chosen", "rejected"], [found["chosen"], found["rejected"]]
    elif "chosen" not in found and _plain(found.get("rejected", "rejected")) != "rejected":  # That may be a flag.
        chosen = [found[role] for role in ("completion", "messages", "response") if role in found][:1]
        roles, sides = ["chosen", "rejected"], [*chosen, found["rejected"]]
    elif "completion" in found or "messages" in found:
        return {}
    if len(sides) != 2:
        return {}
    prompt = columns.require("prompt", names) if columns.prompt_key else found.get("preference_prompt")
    prompt = None if sides[0] == found.get("messages") else prompt or found.get("messages")
    parts = {"prompt": prompt}
    if prompt and _plain(prompt) in ("question", "instruction", "problem", "query"):
        parts["input"] = next((x for x in names if _plain(x) == "context" and x not in columns.metadata_keys), None)
    return dict(zip(roles, sides, strict=True)) | {role: name for role, name in parts.items() if name}


def _reaches(row: dict[str, Any], key: str) -> bool:
    try:
        row[key]
    except KeyError:
        return False
    return True


def _plain(name: str) -> str:
    return name.strip().casefold().replace(" ", "_").replace("-", "_")
