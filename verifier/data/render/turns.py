"""A completion of messages, turn by turn: what the policy wrote in each reply, and what came between the replies.

Templates rewrite earlier turns, so each reply is rendered by itself, after one question. Marks stand in for its
reasoning and its content, which some templates would trim or drop.
"""

import re
from bisect import bisect_left
from contextlib import suppress
from functools import cached_property
from typing import Any

from verifier.data.reasoning import CLOSES, REASONING_FIELDS
from verifier.data.render.template import Template, reasoning_of
from verifier.data.rows.dialects.message import tool_call
from verifier.data.rows.messages import Messages
from verifier.runtime.errors import UserError

_QUESTION, _REASONING, _CONTENT = "@question@", "@reasoning@", "@content@"
MARKS = (_QUESTION, _REASONING, _CONTENT)
_MARKS = re.compile(f"({_REASONING}|{_CONTENT})")
_UNITS = re.compile(r"<[^<>]*>|.", re.DOTALL)


def repeated_opening(context: str, text: str) -> int:
    """How many characters at the start of `text` open the reasoning, where `context` has just opened it."""
    if not text.startswith("<think>") or not context.endswith(("<think>", "<think>\n")):
        return 0
    return len("<think>") + (context[-1] == text[7:8] == "\n")


class Turns:
    def __init__(self, template: Template, system: Messages, added_tokens: re.Pattern[str]) -> None:
        """`system` is the chat's system message, if it has one, which can change how a reply is written."""
        self._template, self._added_tokens = template, added_tokens
        self._start = [*system, {"role": "user", "content": _QUESTION}]

    def reply(self, context: str, message: dict[str, Any], finished: bool) -> tuple[str, str]:
        """What the policy wrote after `context`, and its end token. A reply that was cut off closes nothing."""
        frame, end = self._frame(message)
        if not finished:
            end = ""
            if not message.get("tool_calls"):
                last = _REASONING if reasoning_of(message) and not message["content"] else _CONTENT
                frame = "".join(frame.partition(last)[:2])
        return self._fill(frame, context, message, finished), end

    def after(self, message: dict[str, Any], answers: Messages, more: bool) -> str:
        """What follows a reply's end token: the `answers` to it and, with `more`, all up to the next reply."""
        calls = message.get("tool_calls")
        bare = {"role": "assistant", "content": "" if calls else _CONTENT, "tool_calls": calls}
        body, end = self._frame(bare)
        history = self._render([bare, *answers], more)
        # History may open the reply in another way, so the reply is found by the longest ending that both have.
        tail = body[bisect_left(range(len(body)), True, key=lambda start: body[start:] in history) :]
        if not tail or not (calls or _CONTENT in tail):
            raise UserError("the chat template rewrites a reply once it is answered: give the roll-out as token ids")
        between = history.partition(tail)[2]
        if not between.startswith(end):  # History has its own end token.
            end = token[0] if (token := self._added_tokens.match(between)) else ""

        if more and not between.endswith(self.generation_prompt):  # History may hold one that the policy was not given.
            replied = self._render([bare, *answers, {"role": "assistant", "content": _CONTENT}], reply=False)
            between += self.generation_prompt * replied.startswith(history + self.generation_prompt)
        return between.removeprefix(end)

    def template_texts(self) -> tuple[list[str], list[str]]:
        """What the template itself writes: between turns, and inside a reply that reasons or calls a tool."""
        question, said = {"role": "user", "content": "?"}, {"role": "assistant", "content": _CONTENT}
        call = {"role": "assistant", "content": "", "tool_calls": [tool_call(_CONTENT, {}, "call00001")]}
        result = {"role": "tool", "content": "?", "name": "f", "tool_call_id": "call00001"}
        between, inside = [], []
        with suppress(UserError):  # Each of these is refused by some template.
            between.append(self._template.apply([question, {"role": "assistant", "content": "?"}, question], True))
        with suppress(UserError):
            between.append(self._template.apply([{"role": "system", "content": "?"}, question], reply=True))
        with suppress(UserError):
            between.append(self.after(call, [result], more=True))
        for reply in (said, said | {"reasoning_content": "?"}, call):
            with suppress(UserError):
                inside += _MARKS.split(self._frame(reply)[0])[::2]
        return between, inside

    def _render(self, messages: Messages, reply: bool) -> str:
        return self._template.render([*self._start, *messages], reply).partition(_QUESTION)[2]

    @cached_property
    def _opening(self) -> str:
        """From the end of a question to where the policy begins."""
        return self._render([], reply=True)

    @cached_property
    def generation_prompt(self) -> str:
        return self._opening[_shared(self._opening, self._render([], reply=False)) :] or self._opening

    @cached_property
    def _trailer(self) -> str:
        """What some templates put at the end of any chat, after the end token: an EOS, or a generation prompt."""
        asked, answered = self._render([], False), self._render([{"role": "assistant", "content": _CONTENT}], False)
        after = answered.partition(_CONTENT)[2].lstrip()
        token = self._added_tokens.match(after)
        return after[token.end() :] if token and asked.endswith(after) else ""

    @cached_property
    def _plain(self) -> tuple[str, str]:
        return self._addition({"role": "assistant", "content": _CONTENT})

    def _addition(self, message: dict[str, Any]) -> tuple[str, str]:
        """What the template adds for a last reply, and apart from that the end token."""
        if not self._template.source and not message.get("tool_calls"):
            return message["content"], ""
        text = self._render([message], reply=False)
        text = text[_shared(text, self._opening) :].removesuffix(self._trailer).rstrip()
        tokens = list(self._added_tokens.finditer(text))
        ended = tokens and tokens[-1].end() == len(text) and (not message.get("tool_calls") or self._plain[1])
        return (text[: tokens[-1].start()], tokens[-1][0]) if ended else (text, "")

    def _frame(self, message: dict[str, Any]) -> tuple[str, str]:
        """The reply with marks for its reasoning and its content, and its end token."""
        reasoning, calls = reasoning_of(message), message.get("tool_calls")
        if not reasoning and not calls:
            return self._plain
        marked = message | dict.fromkeys(REASONING_FIELDS, reasoning and _REASONING)
        frame, end = self._addition(marked | {"content": _CONTENT if message["content"] or not calls else ""})
        if reasoning and _REASONING not in frame:
            gemma = "<|channel>thought" in (self._template.source or "")
            thought = "<|channel>thought\n{}\n<channel|>" if gemma else "<think>\n{}\n</think>\n\n"
            frame = thought.format(_REASONING) + frame
        return frame, end

    def _fill(self, frame: str, context: str, message: dict[str, Any], finished: bool) -> str:
        reasoning, content = reasoning_of(message), message["content"]
        parts = _MARKS.split(frame)  # the template's text at even places, and marks at odd ones
        if len(set(parts[1::2])) < len(parts[1::2]):
            raise UserError("the chat template repeats a part of this reply: give the roll-out as text or as token ids")
        begun = "" if context.endswith(self.generation_prompt) else context.rpartition(self.generation_prompt)[2]
        if reasoning:
            if re.search(rf"(?:{CLOSES})\s*\Z", context[-64:]):
                raise UserError(
                    "the reply has reasoning, and the prompt turns reasoning off: give the chat_template_kwargs "
                    'that the policy ran with, such as {"enable_thinking": true}'
                )
            if parts[0].strip() and parts[0].strip() in re.split(CLOSES, begun)[-1]:
                parts[0] = ""
        elif parts[1:] and self._plain[0].startswith(parts[0]):
            unparsed = re.search(rf"{CLOSES}|\A\s*<think>", content) or self._added_tokens.match(content)
            if unparsed or begun or (not finished and context.rstrip().endswith("<think>")):
                parts[0] = ""  # The content is the policy's raw text, or goes on from the context.
        for i in range(1, len(parts), 2):
            parts[i] = reasoning if parts[i] == _REASONING else content
            if reasoning:  # Some parsers leave the newlines around the reasoning in, and the template writes them too.
                before = parts[i - 1] or ("" if begun else context)
                parts[i] = parts[i].lstrip("\n") if before.endswith("\n") else parts[i]
                parts[i] = parts[i].rstrip("\n") if parts[i + 1].startswith("\n") else parts[i]
        text = "".join(parts)
        return text[repeated_opening(context, text) :]


def _shared(a: str, b: str) -> int:
    """The length of the start that two texts share, which never ends inside a tag."""
    pairs = zip(_UNITS.finditer(a), _UNITS.findall(b), strict=False)
    return next((unit.start() for unit, other in pairs if unit[0] != other), min(len(a), len(b)))
