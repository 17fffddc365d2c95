"""The second rules: OpenAI's messages alone, with other keys passed over, and control tokens in text taken as such."""

import os
from dataclasses import replace
from functools import cached_property
from typing import Any

from verifier.data.batching.rules import DataRules
from verifier.data.columns import Columns
from verifier.data.io.arrow import without_padding
from verifier.data.io.readers import NestedRow, Row
from verifier.data.labels import UNFINISHED
from verifier.data.render.completions import Completions, Piece
from verifier.data.render.control_tokens import ControlTokens
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.render.turns import Turns
from verifier.data.rows.dialects.message import Message
from verifier.data.rows.layouts import Group
from verifier.data.rows.messages import Messages

_PROMPT, _COMPLETION = "the chat's prompt", "completion"


class Rules2(DataRules):
    version: str | None = "2"
    checks_label_scale = False

    def read(self, row: Row, columns: Columns) -> Group:
        """Today's reader gets a row in which all that it would now read otherwise is settled already."""
        keys = columns.content_keys(row)
        settled = NestedRow(row | {key: _as_it_was_read(row[key]) for key in keys.values()})
        if (system := columns.find("system", row)) and system not in keys.values():
            settled[system] = None
        if "messages" in keys and isinstance(chat := settled[keys["messages"]], list):
            first = next((i for i, message in enumerate(chat) if message["role"] == "assistant"), 0)
            settled |= {_PROMPT: chat[:first], _COMPLETION: chat[first:]}
            columns = _with_keys(columns, prompt_key=_PROMPT, completion_key=_COMPLETION)
        elif "chosen" in keys and not columns.find("prompt", row):
            settled |= _pair_alone(settled[keys["chosen"]], settled[keys["rejected"]], keys)
            columns = _with_keys(columns, prompt_key=_PROMPT)
        group = super().read(settled, columns)
        transcripts = [
            item._replace(label=min(item.step_labels, key=lambda x: (x % UNFINISHED, x), default=item.label))
            for item in group.transcripts
        ]
        return replace(group, transcripts=transcripts)

    def rendering(self, prompt_format: PromptFormat) -> PromptFormat:
        return _Format2(prompt_format.tokenizer, prompt_format.record)


def _with_keys(columns: Columns, **keys: Any) -> Columns:
    return Columns(**{name: getattr(columns, name) for name in Columns.__dataclass_fields__} | keys)


def _as_it_was_read(cell: Any) -> Any:
    """A `Message` counts as checked, so no dialect reads it again."""
    if isinstance(cell, list):
        return cell if cell and isinstance(cell[0], int) else [_as_it_was_read(item) for item in cell]
    if not isinstance(cell, dict) or not isinstance(cell.get("role"), str):
        return cell
    content = cell.get("content") or ""
    text = "".join(part["text"] for part in content) if isinstance(content, list) else content
    fields = {key: without_padding(value) for key, value in cell.items() if value is not None}
    return Message(fields | {"role": cell["role"].strip().lower(), "content": text})


def _pair_alone(chosen: Any, rejected: Any, keys: dict[str, str]) -> Row:
    """No column but `prompt` held a pair's prompt, and two texts shared theirs up to a whole word."""
    if not isinstance(chosen, str):
        return {_PROMPT: None}
    shared = os.path.commonprefix([chosen[:-1], rejected[:-1]])  # noqa: RUF071
    stop = max(shared.rfind(" "), shared.rfind("\n"), 0) or len(shared)
    return {_PROMPT: chosen[:stop], keys["chosen"]: chosen[stop:], keys["rejected"]: rejected[stop:]}


class _Format2(PromptFormat):
    @cached_property
    def control(self) -> ControlTokens:
        return ControlTokens(self.tokenizer.backend_tokenizer, set())

    @cached_property
    def _completions(self) -> Completions:
        return _Completions2(self.endings, self.end_of_turn, self.control)


class _Completions2(Completions):
    """Every reply carried loss, and one that other turns followed was never the last."""

    def prepared(self, messages: Messages, open_end: bool) -> Messages:
        return messages

    def split_stream(self, piece: Piece, turns: Turns) -> list[Piece]:
        return [piece]

    def of_messages(self, turns: Turns, context: str, messages: Messages, finished: bool) -> list[Piece]:
        weighted = [{key: x for key, x in message.items() if key != "weight"} for message in messages]
        return super().of_messages(turns, context, weighted, finished)

    def _ending(self, turns: Turns, context: str, reply: Any, answers: Messages, finished: bool) -> tuple[str, str]:
        if answers:
            return turns.exchange(context, reply, answers, more=False)
        return super()._ending(turns, context, reply, answers, finished)
