"""The verifier's rewards in the batches that Arbor trains on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from verifier.data.transcript import Finished, TemplateKwargs, Tools, as_transcripts
from verifier.rl._audit import SHARE, Judge
from verifier.rl._shared import Verifier, connect, make_audit, rewards


class VerifierBatches:
    def __init__(
        self,
        verifier: Verifier,
        *,
        tools: Tools = None,
        chat_template_kwargs: TemplateKwargs = None,
        judge: Judge | str | None = None,
        audit_share: float = SHARE,
        audit_path: str | Path | None = None,
    ) -> None:
        self._scoring, self._tools, self._options = connect(verifier), tools, chat_template_kwargs
        self._audit = make_audit(judge, audit_share, audit_path)

    def __call__(
        self, messages: list[Any], completions: Sequence[Any], finished: Finished = True, **problem: Any
    ) -> list[dict[str, Any]]:
        """One prompt's `batch` for `/v1/fine_tuning/grpo/step`. A completion is text or an assistant message.

        The problem's other fields, such as `answer=`, go to the judge.
        """
        replies = [
            {"role": "assistant", "content": reply} if isinstance(reply, str) else reply for reply in completions
        ]
        roll_outs = [messages] * len(replies), [[reply] if isinstance(reply, dict) else reply for reply in replies]
        options: dict[str, Any] = {"finished": finished, "tools": self._tools, "chat_template_kwargs": self._options}
        values = rewards(self._scoring.score(*roll_outs, **options))
        if self._audit:
            columns = {name: [cell] * len(replies) for name, cell in problem.items()}
            values = self._audit.rewards(values, as_transcripts(*roll_outs, **options), **columns)
        return [
            {"messages": messages, "completion": x, "reward": value} for x, value in zip(replies, values, strict=True)
        ]
