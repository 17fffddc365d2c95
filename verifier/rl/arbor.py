"""The verifier's rewards in the batches that Arbor trains on."""

from collections.abc import Sequence
from typing import Any

from verifier.data.transcript import Finished, TemplateKwargs, Tools
from verifier.rl._shared import Verifier, connect, rewards


class VerifierBatches:
    def __init__(self, verifier: Verifier, *, tools: Tools = None, chat_template_kwargs: TemplateKwargs = None) -> None:
        self._scoring, self._tools, self._options = connect(verifier), tools, chat_template_kwargs

    def __call__(
        self, messages: list[Any], completions: Sequence[Any], finished: Finished = True
    ) -> list[dict[str, Any]]:
        """One prompt's `batch` for `/v1/fine_tuning/grpo/step`. A completion is text or an assistant message."""
        replies = [
            {"role": "assistant", "content": reply} if isinstance(reply, str) else reply for reply in completions
        ]
        values = self._scoring.score(
            [messages] * len(replies), replies, finished=finished, tools=self._tools, chat_template_kwargs=self._options
        )
        return [
            {"messages": messages, "completion": x, "reward": value}
            for x, value in zip(replies, rewards(values), strict=True)
        ]
