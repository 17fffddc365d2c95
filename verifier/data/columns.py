"""The flags that say which column holds what, shared by every command that reads data."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from verifier.runtime.errors import UserError

PAIR_ROLES = ("prompt", "chosen", "rejected")
SCORE_COLUMNS = (
    *("value", "step_values", "turn_values", "truncated"),
    *("token_values", "token_texts", "token_mask", "token_offsets"),
)
"""Those that `verifier score` adds."""

_USUAL_NAMES = {
    "prompt": ("roll_in_ids", "prompt"),
    "completion": ("roll_outs_ids", "completions", "completion"),
    "label": ("labels", "label"),
    "question": ("prompt", "question", "problem"),  # the prompt, in a file of problems
    "answer": ("answer",),
    "finished": (),
    "problem": ("trial_of",),  # which the readers of harnesses' files add
    "system": ("system",),
    "pair_prompt": ("question", "instruction", "problem", "query"),
    "messages": ("messages",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "tools": ("tools",),
    "template_kwargs": ("chat_template_kwargs",),
    "mask": ("roll_outs_mask",),
}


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
    """A column that is false, or a finish reason such as length, where a reply was cut off and gets no end token."""
    problem_key: str | None = None
    """A column that is equal for the rows of one problem. By default the prompt decides."""
    messages_key: str | None = None
    """The column that holds a whole chat, in any dialect. By default `messages`, if there are no completions."""

    metadata_keys: tuple[str, ...] = ()
    """Keys of a message that the model need not read. Any other that is not known is refused."""

    def find(self, role: str, names: Collection[str]) -> str | None:
        """Which of `names`, or of a row's keys, plays `role`. Case and outer spaces count only to tell two apart."""
        for wanted in self._wanted(role):
            for matches in ([n for n in names if n == wanted], [n for n in names if _plain(n) == _plain(wanted)]):
                if len(matches) == 1:
                    return matches[0]
            if "." in wanted and isinstance(names, dict):
                with suppress(KeyError):
                    names[wanted]
                    return wanted
        return None

    def require(self, role: str, names: Collection[str]) -> str:
        if (found := self.find(role, names)) is None:
            raise UserError(
                f"no {role} column ({' or '.join(self._wanted(role))}). "
                f"The columns are {', '.join(map(repr, names))}: name one with --{role}-key"
            )
        return found

    def content_keys(self, names: Collection[str]) -> dict[str, str]:
        """The columns that hold a row's text, by role. A completion column goes before a pair or a whole chat."""
        is_chat = self.find("messages", names) or not self.find("completion", names)  # Paths may differ in layout.
        if self.messages_key and is_chat:
            return {"messages": self.require("messages", names)}
        if not self.completion_key and not self.find("completion", names):
            found = {role: key for role in (*PAIR_ROLES, "messages") if (key := self.find(role, names))}
            if found.keys() >= {"chosen", "rejected"}:
                prompt = found.get("prompt") or self.find("pair_prompt", names)
                return {"chosen": found["chosen"], "rejected": found["rejected"]} | (
                    {"prompt": prompt} if prompt else {}
                )
            if "messages" in found:
                return {"messages": found["messages"]}
        return {role: self.require(role, names) for role in ("prompt", "completion")}

    def knows(self, name: str) -> bool:
        """Whether a column of this name plays a role, by which a header is told from other rows."""
        roles = _USUAL_NAMES.keys() - {"system", "pair_prompt"}  # These are common words in a title too.
        return any(_plain(name) in map(_plain, (*self._wanted(role), *_USUAL_NAMES[role])) for role in roles)

    def _wanted(self, role: str) -> tuple[str, ...]:
        given = getattr(self, f"{role}_key", None)
        return tuple(dict.fromkeys([given, *given.split(",")])) if given else _USUAL_NAMES[role]


def _plain(name: str) -> str:
    return name.strip().casefold()
