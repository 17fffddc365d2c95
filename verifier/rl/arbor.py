"""The verifier's rewards in the batches that Arbor trains on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from verifier.data.transcript import Finished, TemplateKwargs, Tools, as_transcripts
from verifier.rl._audit import Judge
from verifier.rl._audit_share import SHARE, Share
from verifier.rl._batch import RewardBatch, validation_rows
from verifier.rl._reward import Verifier, make_reward


class VerifierBatches:
    def __init__(
        self,
        verifier: Verifier,
        *,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
        judge: Judge | str | None = None,
        audit_share: Share = SHARE,
        audit_path: str | Path | None = None,
        audit_seed: int | None = None,
    ) -> None:
        self._tools, self._options = tools, chat_template_kwargs
        self._reward = make_reward(verifier, judge, audit_share, audit_path, audit_seed)

    def __call__(
        self, messages: list[Any], completions: Sequence[Any], finished: Finished = True, **problem: Any
    ) -> list[dict[str, Any]]:
        """One prompt's `batch` for `/v1/fine_tuning/grpo/step`. A completion is text or an assistant message.

        The problem's other fields, such as `answer=`, go to the judge.
        """
        replies = [{"role": "assistant", "content": x} if isinstance(x, str) else x for x in completions]
        turns, count = [[reply] if isinstance(reply, dict) else reply for reply in replies], len(replies)
        items = as_transcripts(
            [messages] * count, turns, finished, tools=self._tools, chat_template_kwargs=self._options
        )
        columns = {name: [cell] * count for name, cell in problem.items()}
        rewards, _ = self._reward(RewardBatch(items, columns, validation=validation_rows([problem] * count)))
        return [
            {"messages": messages, "completion": reply, "reward": reward}
            for reply, reward in zip(replies, rewards, strict=True)
        ]
