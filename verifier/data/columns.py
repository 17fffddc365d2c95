"""The flags that say which column holds what, and the layout that follows from them and from a source's columns."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from verifier.runtime.errors import UserError

Layout = Mapping[str, str]
"""The column of each role. The roll-outs are in `completion`, `messages`, `chosen` and `rejected`, or `a` and `b`."""

CONTENT_ROLES = ("prompt", "completion", "messages", "chosen", "rejected", "a", "b")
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
    "task_id": ("task_id", "instance_id", "problem_id", "question_id"),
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
_SIDE = re.compile(r"(response|answer|output|completion|conversation|reply)[_ ]?([ab012])")


@dataclass(frozen=True, kw_only=True)
class Columns:
    prompt_key: str | None = None
    """The column of prompts. By default `roll_in_ids` or `prompt`."""
    completion_key: str | None = None
    """The column of roll-outs. By default `roll_outs_ids`, `completions` or `completion`."""
    label_key: str | None = None
    """The column of outcomes. By default `labels` or `label`."""
    answer_key: str | None = None
    """The column of gold answers, which only grading reads. By default `answer`."""
    steps: bool = False
    """A list of texts is the steps of one solution, and not several roll-outs. A list of labels has one for each."""
    finished_key: str | None = None
    """The column that says if a reply ended or was cut off. By default `finished` or `finish_reason`."""
    problem_key: str | None = None
    """A column that is equal for the rows of one problem. By default a task's id, or else the prompt."""
    messages_key: str | None = None
    """The column that holds a whole chat, in any dialect. By default `messages`, if there are no completions."""
    metadata_keys: tuple[str, ...] = ()
    """Columns, and keys of a message, that the policy never saw and that are not to be read."""

    def layout(self, row: Mapping[str, Any], roll_outs: bool = True) -> Layout:
        """Worked out once for all the rows that have these columns. Without `roll_outs`, it is of a prompt alone."""
        return _layout(self._keys(), self._names_in(row), roll_outs)

    def find(self, role: str, names: Collection[str]) -> str | None:
        """Which of `names`, or of a row's keys, plays `role`."""
        return _find(self._keys(), role, self._names_in(names))

    def require(self, role: str, names: Collection[str]) -> str:
        return _require(self._keys(), role, self._names_in(names))

    def missing(self, role: str, names: Collection[str]) -> UserError:
        return _missing(self._keys(), role, self._names_in(names))

    def knows(self, name: str) -> bool:
        """Whether a column of this name plays a main role, by which a header is told from other rows."""
        given = (key for role, keys in self._keys() if role != "metadata" for key in keys)
        return _plain(name) in {*map(_plain, given), *(usual for names in _MAIN_NAMES.values() for usual in names)}

    def _keys(self) -> "_Keys":
        given = ((role, getattr(self, f"{role}_key")) for role in _FLAGGED_ROLES)
        keys = ((role, tuple(dict.fromkeys([*key.split(","), key]))) for role, key in given if key)
        return (*keys, ("metadata", tuple(self.metadata_keys)))

    def _names_in(self, row: Collection[str]) -> tuple[str, ...]:
        """With the dotted keys that reach something in this row. A null for `rejected` makes no preference."""
        if not isinstance(row, dict):
            return tuple(row)
        dotted = (key for _, keys in self._keys() for key in keys if "." in key and _reaches(row, key))
        return (*(name for name in row if row[name] is not None or "rejected" not in name), *dotted)


_FLAGGED_ROLES = [name.removesuffix("_key") for name in Columns.__dataclass_fields__ if name.endswith("_key")]
_Keys = tuple[tuple[str, tuple[str, ...]], ...]
"""The roles that flags name columns for, each with its alternatives."""


@lru_cache(256)
def _layout(keys: _Keys, names: tuple[str, ...], roll_outs: bool) -> Layout:
    given = dict(keys)
    content = (_roll_out_columns if roll_outs else _prompt_column)(keys, names)
    others = tuple(name for name in names if name not in content.values())
    roles = ["problem", "mask", *_OPTIONAL_NAMES]
    if "messages" in content:  # A chat holds all that was said.
        roles = [role for role in roles if role not in ("history", "input")]
    else:  # Beside a prompt, this is the name of a benchmark.
        roles.remove("task_name")
    found = {role: _require(keys, role, names) if role in given else _find(keys, role, others) for role in roles}
    if "chosen" not in content:
        found["label"] = _find(keys, "verdict" if "a" in content and "label" not in given else "label", names)
    return content | {role: name for role, name in found.items() if name}


def _roll_out_columns(keys: _Keys, names: tuple[str, ...]) -> dict[str, str]:
    """What a flag names goes first. Then come a completion column, a preference, and a whole chat."""
    given, found = dict(keys), {role: name for role in _NAMES if (name := _find(keys, role, names))}
    if not (content := _preference_columns(given, found, names)):
        if "messages" in found and ("messages" in given or not ("completion" in found or "completion" in given)):
            return {"messages": found["messages"]}
        if "messages" in given and "completion" not in found:
            raise _missing(keys, "messages", names)
        return {role: _require(keys, role, names) for role in ("prompt", "completion")}
    if "prompt" in given:
        return content | {"prompt": _require(keys, "prompt", names)}
    if content.get("chosen") != found.get("messages", "") and (
        prompt := found.get("preference_prompt") or found.get("messages")
    ):
        return content | {"prompt": prompt}
    return content


def _preference_columns(given: dict[str, Any], found: dict[str, str], names: tuple[str, ...]) -> dict[str, str]:
    sides = sorted((name for name in names if _SIDE.fullmatch(_plain(name))), key=_plain)
    if "completion" in given:
        sides = [name for name in sides if _plain(name) in map(_plain, given["completion"])]
    elif "rejected" in found and "chosen" in found and not ("completion" in found or "messages" in given):
        return {"chosen": found["chosen"], "rejected": found["rejected"]}
    elif "chosen" not in found and _plain(found.get("rejected", "rejected")) != "rejected":  # That may be a flag.
        chosen = found.get("completion") or found.get("messages") or found.get("response")
        return {"chosen": chosen, "rejected": found["rejected"]} if chosen else {}
    elif "completion" in found or "messages" in found:
        return {}
    return dict(zip("ab", sides, strict=True)) if len(sides) == 2 else {}


def _prompt_column(keys: _Keys, names: tuple[str, ...]) -> dict[str, str]:
    given = dict(keys)
    question = None if "prompt" in given else _find(keys, "question", names)
    if "messages" in given or (not question and "prompt" not in given and _find(keys, "messages", names)):
        return {"messages": _require(keys, "messages", names)}
    return {"prompt": question or _require(keys, "prompt", names)}


@lru_cache(1024)
def _find(keys: _Keys, role: str, names: tuple[str, ...]) -> str | None:
    """Case and outer spaces count only to tell two names apart."""
    given = dict(keys)
    if role in _OPTIONAL_NAMES and role not in given:
        names = tuple(name for name in names if name not in given["metadata"])
    for wanted in given.get(role) or _NAMES[role]:
        for matches in ({n for n in names if n == wanted}, {n for n in names if _plain(n) == _plain(wanted)}):
            if len(matches) == 1:
                return matches.pop()
    return None


def _require(keys: _Keys, role: str, names: tuple[str, ...]) -> str:
    if (found := _find(keys, role, names)) is None:
        raise _missing(keys, role, names)
    return found


def _missing(keys: _Keys, role: str, names: tuple[str, ...]) -> UserError:
    return UserError(
        f"no {role} column ({' or '.join(dict(keys).get(role) or _NAMES[role])}). "
        f"The columns are {', '.join(map(repr, names))}: name one with --{role}-key"
    )


def _reaches(row: dict[str, Any], key: str) -> bool:
    try:
        row[key]
    except KeyError:
        return False
    return True


def _plain(name: str) -> str:
    return name.strip().casefold()
