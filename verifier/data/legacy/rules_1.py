"""The first rules: no masks and no step labels, problems by the exact prompt, and replies rendered as a whole."""

import json
import re
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from verifier.data.columns import Columns
from verifier.data.endings import SLOT
from verifier.data.io.readers import Row
from verifier.data.legacy.rules_2 import Rules2
from verifier.data.render.completions import Piece
from verifier.data.render.logged_prompts import read_logged
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.layouts import Group
from verifier.data.rows.messages import Content, Messages
from verifier.runtime.errors import UserError


class Rules1(Rules2):
    version, reads_masks, merges_id_rows = None, False, False

    def read(self, row: Row, columns: Columns) -> Group:
        group = super().read(row, columns)
        transcripts = [item._replace(mask=None, step_labels=()) for item in group.transcripts]
        return replace(group, transcripts=transcripts, problem=_problem_of(group))

    def rendering(self, prompt_format: PromptFormat) -> PromptFormat:
        return _Format1(prompt_format.tokenizer, prompt_format.record)


def _problem_of(group: Group) -> int | None:
    if not group.shared_prompt or not group.prompts:
        return None
    prompt = group.prompts[0]
    if isinstance(prompt, np.ndarray):
        return xxhash.xxh3_64_intdigest(prompt.tobytes())
    turns = [("user", prompt)] if isinstance(prompt, str) else [(m["role"], m["content"]) for m in prompt]
    return xxhash.xxh3_64_intdigest(json.dumps(turns).encode())


class _Format1(PromptFormat):
    def render(
        self,
        prompt: Content,
        completion: Content,
        finished: bool = True,
        tools: Any = None,
        template_kwargs: Any = None,
    ) -> list[Piece]:
        roll_in = Piece(prompt if isinstance(prompt, np.ndarray) else self._old_prompt(prompt), written=False)
        if isinstance(completion, np.ndarray):
            return [roll_in, Piece(completion)]
        text = completion if isinstance(completion, str) else self._render_reply(completion)
        if self._text_of(roll_in.content, 4).endswith("<think>\n"):
            text = re.sub(r"\A<think>\n?", "", text)
        if finished and self.end_of_turn:
            text = text.rstrip() if text.rstrip().endswith(self.end_of_turn) else text + self.end_of_turn
        return [roll_in, Piece(text)]

    def _old_prompt(self, prompt: str | Messages) -> str:
        if isinstance(prompt, str):
            if self.is_rendered(prompt):
                return self._bare.bos + prompt.removeprefix(self._bare.bos)
            messages, kwargs = read_logged(self._bare, prompt)
            prompt = messages if messages and not kwargs else [{"role": "user", "content": prompt}]
        prompt = self._with_system(prompt)
        if prompt[-1]["role"] == "assistant":
            return self._bare.apply(prompt[:-1], reply=True) + prompt[-1]["content"]
        return self._bare.apply(prompt, reply=True)

    def _render_reply(self, messages: Messages) -> str:
        if messages[0]["role"] != "assistant":
            raise UserError(f"a completion must start with an assistant message, not a {messages[0]['role']!r} one")
        replies, turns = [], [{"role": "user", "content": "?"}]
        for message in messages:
            if message["role"] == "assistant":
                reasoning = message.get("reasoning_content")
                thought = f"<think>\n{reasoning}\n</think>\n\n" if reasoning else ""
                replies.append(thought + message["content"])
                message = message | {"content": SLOT.format(len(replies) - 1), "reasoning_content": None}
            turns.append(message)
        if len(messages) == 1 and not messages[0].get("tool_calls"):
            return replies[0]
        text = self._bare.apply(turns, reply=False)
        if any(SLOT.format(i) not in text for i in range(len(replies))):
            raise UserError("the chat template drops an assistant message of this completion: give it as text")
        text = text[text.index(SLOT.format(0)) :].rstrip().removesuffix(self.end_of_turn)
        return re.sub(r"(?:<think>\s*</think>\s*)?\x00(\d+)\x00", lambda slot: replies[int(slot[1])], text)
