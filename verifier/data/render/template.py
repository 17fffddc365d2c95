"""A chat template with its options: it renders messages, and refuses those that it would leave out."""

import inspect
import json
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from verifier.data.endings import QUESTION
from verifier.data.reasoning import REASONING_FIELDS
from verifier.data.rows.dialects.message import one_reasoning
from verifier.data.rows.messages import Messages
from verifier.runtime.errors import UserError

_TODAY = datetime(2025, 1, 1)  # Templates that print the date would give other ids each day.
_DATE = re.compile(r"""strftime_now\((['"])(.*?)\1\)""")
_RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages", "conversations"}


def read_template(name: str) -> str:
    """A Jinja file, or one of those beside this module by its name."""
    shipped = Path(__file__).with_name(f"{Path(name).name}.jinja")
    path = Path(name).expanduser()
    try:
        return (shipped if name == shipped.stem and shipped.is_file() else path).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"--chat-template is a Jinja file or chatml, and {name} cannot be read: {error}") from error


def reasoning_of(message: dict[str, Any]) -> str:
    return one_reasoning(message.get(field) for field in REASONING_FIELDS)


class Template:
    """With no `source`, the messages' texts are joined by blank lines."""

    def __init__(self, tokenizer: Any, source: str | None, tools: Any = None, kwargs: Any = None) -> None:
        self.tokenizer, self.tools, self.kwargs = tokenizer, tools, kwargs or {}
        self.source = source and _DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), source)
        if reserved := sorted(_RESERVED & self.kwargs.keys()):
            raise UserError(f"chat_template_kwargs holds the template's variables, and cannot set {reserved[0]!r}")
        self._forms: dict[Any, bool] = {}

    def apply(self, messages: Messages, reply: bool) -> str:
        """The messages exactly as given, and with `reply` the generation prompt."""
        if not self.source:
            return self.bos + "\n\n".join(message["content"] for message in messages)
        options = self.kwargs | {"tools": self.tools, "add_generation_prompt": reply}
        try:
            return self.tokenizer.apply_chat_template(messages, chat_template=self.source, tokenize=False, **options)
        except (jinja2.TemplateError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise UserError(f"the chat template refuses these messages: {str(error)!r}") from error

    def render(self, messages: Messages, reply: bool) -> str:
        """`apply`, with tool calls and reasoning in the form that this template reads, and no message lost."""
        if any(message["role"] == "developer" for message in messages) and not self._has_developer_role:
            messages = [x | {"role": "system"} if x["role"] == "developer" else x for x in messages]
        if any(message["role"] == "system" for message in messages[1:]) and not self._has_late_system:
            messages = messages[:1] + [x | {"role": "user"} if x["role"] == "system" else x for x in messages[1:]]
        shape = reply, *((m["role"], bool(m["content"]), len(m.get("tool_calls") or ())) for m in messages)
        if (form := self._forms.get(shape)) is None:
            if len(self._forms) > 1024:
                self._forms.clear()
            form = self._forms[shape] = self._find_form(messages, reply)
        return self.apply([_in_form(message, form) for message in messages], reply)

    @cached_property
    def bos(self) -> str:
        """The token that starts every sequence, or nothing."""
        bos = self.tokenizer.bos_token or ""
        if self.source:
            return bos if self.apply(QUESTION, reply=True).startswith(bos) else ""
        return bos if self.tokenizer.backend_tokenizer.encode("").ids[:1] == [self.tokenizer.bos_token_id] else ""

    @cached_property
    def special_tokens(self) -> list[str]:
        added = self.tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        return [token.content for token in added if token.special]

    def writes_tools(self) -> bool:
        without = Template(self.tokenizer, self.source, None, self.kwargs)
        return self.apply(QUESTION, reply=True) != without.apply(QUESTION, reply=True)

    @cached_property
    def _has_developer_role(self) -> bool:
        """OpenAI's newer name for the system."""
        return self._writes(("developer", "@text@"), ("user", "?"))

    @cached_property
    def _has_late_system(self) -> bool:
        """One in mid-chat, as an agent's harness adds after a summary."""
        return self._writes(("user", "?"), ("assistant", "?"), ("system", "@text@"), ("user", "?"))

    def _writes(self, *turns: tuple[str, str]) -> bool:
        with suppress(UserError):
            return "@text@" in self.apply([{"role": role, "content": text} for role, text in turns], reply=True)
        return False

    def _find_form(self, messages: Messages, reply: bool) -> bool:
        """Whether arguments must be JSON text for a mark on each text and each call to come through."""
        marked, names = [], {}
        for i, message in enumerate(messages):
            calls = []
            for j, call in enumerate(message.get("tool_calls") or ()):
                names[f"@call{i}x{j}@"] = "a tool call"
                calls.append(call | {"function": {"name": f"@call{i}x{j}@", "arguments": {}}})
            if content := message["content"] and f"@text{i}@":
                names[content] = f"the text of a {message['role']!r} message" + " with a tool call" * bool(calls)
            unnamed = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
            marked.append(unnamed | {"content": content, "tool_calls": calls})
        errors = []
        for form in (False, True):
            try:
                text = self.apply([_in_form(message, form) for message in marked], reply)
                if not (lost := [name for mark, name in names.items() if mark not in text]):
                    return form
                cause = "the chat template drops" if self.source else "the model has no chat template to write"
                cure = "train with a --chat-template that writes it, such as chatml, or give the roll-out as token ids"
                errors.append(UserError(f"{cause} {lost[0]}: {cure}"))
            except UserError as error:
                errors.append(error)
        raise errors[0]


def _in_form(message: dict[str, Any], json_arguments: bool) -> dict[str, Any]:
    """Templates differ in the field that they read reasoning from, and DeepSeek's want arguments as JSON text."""
    formed = {key: value for key, value in message.items() if key != "tool_calls" and key not in REASONING_FIELDS}
    if reasoning := reasoning_of(message):
        formed |= dict.fromkeys(REASONING_FIELDS, reasoning)
    if calls := message.get("tool_calls"):
        formed["tool_calls"] = [_call_in_form(call, json_arguments) for call in calls]
    return formed


def _call_in_form(call: dict[str, Any], json_arguments: bool) -> dict[str, Any]:
    function = call.get("function") or call
    arguments = function.get("arguments", {})
    if json_arguments and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    elif not json_arguments and isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # A policy may write arguments that are not JSON.
            arguments = json.loads(arguments)
    outer = {key: value for key, value in call.items() if key not in ("name", "arguments")}
    return {"type": "function"} | outer | {"function": function | {"arguments": arguments}}
