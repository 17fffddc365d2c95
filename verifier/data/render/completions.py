"""A completion as pieces of text: what the policy wrote, and what came between its replies."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from verifier.data.endings import Endings, header_of
from verifier.data.render.control_tokens import ControlTokens
from verifier.data.render.turns import Turns, repeated_opening
from verifier.data.rows.messages import Messages
from verifier.runtime.errors import UserError


class Piece(NamedTuple):
    """A stretch of a chat that is tokenised by itself, as it was when the policy ran."""

    content: str | np.ndarray
    written: bool = True
    """By the policy, and not by a tool, the user or the template."""
    skipped: int = 0
    """Characters at the start of a text completion that are left out, as the template has written them."""


class Completions:
    def __init__(self, endings: Endings, end_of_turn: str, control: ControlTokens) -> None:
        self._endings, self._end_of_turn, self._control = endings, end_of_turn, control

    def of_text(self, context: str, text: str, finished: bool, decoded: bool) -> Piece:
        """`decoded`: the text is a stream of tokens written out, so the control tokens in it are real."""
        skipped = repeated_opening(context, text)
        text = self._endings.unpad_end(text[skipped:])
        if finished and self._end_of_turn:
            text = text.rstrip() if self._endings.has_stopped(text) else text + self._end_of_turn
        return Piece(text if decoded else self._escaped_up_to_stop(text), skipped=skipped)

    def split_stream(self, piece: Piece, turns: Turns) -> list[Piece]:
        """In a decoded stream, the turns between the policy's replies are masked."""
        pieces = [Piece(*x) for x in self._endings.turns_in(str(piece.content), header_of(turns.generation_prompt))]
        return [pieces[0]._replace(skipped=piece.skipped), *pieces[1:]]

    def prepared(self, messages: Messages, open_from: int = 0) -> Messages:
        """With control tokens escaped. The template ends the replies before `open_from`, so they lose a stop token.

        The others keep it, as the sign that they have ended.
        """
        prepared = [self._control.escape(message) for message in messages]
        for i, message in enumerate(messages):
            if message["role"] == "assistant":
                content = self._endings.unpad_end(message["content"])
                if i >= open_from and not message.get("tool_calls"):
                    prepared[i]["content"] = self._escaped_up_to_stop(content)
                else:
                    prepared[i]["content"] = self._control.escape(self._endings.without_stop(content)[0], in_reply=True)
        return prepared

    def of_messages(self, turns: Turns, context: str, messages: Messages, finished: bool) -> list[Piece]:
        """Each reply is written as if it were the chat's last, so its ids do not depend on what follows it."""
        if messages[0]["role"] != "assistant":
            raise UserError(f"a completion must start with an assistant message, not a {messages[0]['role']!r} one")
        messages, pieces = self.prepared(messages), []
        starts = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        for start, stop in pairwise([*starts, len(messages)]):
            reply, answers, more = messages[start], messages[start + 1 : stop], stop < len(messages)
            pieces.append(Piece(self._reply(turns, context, reply, finished or more), written=reply.get("weight") != 0))
            if answers or more:
                pieces.append(Piece(context := turns.after(reply, answers, more), written=False))
        return pieces

    def _reply(self, turns: Turns, context: str, reply: Any, finished: bool) -> str:
        content = reply["content"]
        if finished and self._endings.has_stopped(content) and not reply.get("tool_calls"):
            content, finished = content.rstrip(), False  # It holds its own end token.
        text, end = turns.reply(context, reply | {"content": content}, finished)
        return text + (end or self._end_of_turn) * finished

    def _escaped_up_to_stop(self, text: str) -> str:
        body, _ = self._endings.without_stop(text)
        return self._control.escape(body, in_reply=True) + text[len(body) :]
