"""The verifier as a reward transform for torchrl's chat environments."""

from pathlib import Path
from typing import Any

import torch

from verifier.data.rows.chats import split_chat
from verifier.data.transcript import TemplateKwargs, Tools, as_transcripts
from verifier.rl._audit import SHARE, Judge
from verifier.rl._shared import Verifier, connect, make_audit, rewards
from verifier.runtime.errors import require_extra

require_extra("torchrl")

from torchrl.data import Unbounded  # noqa: E402
from torchrl.envs import Transform  # noqa: E402


class VerifierTransform(Transform):
    """Reads `("history", "full")`, and `finished` if the policy sets it. Writes `reward`, of shape (*batch, 1, 1).

    A `judge` also gets `answer`, if the tensordict has it.
    """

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
        super().__init__(in_keys=[("history", "full")], out_keys=["reward"])
        self._scoring, self._tools, self._options = connect(verifier), tools, chat_template_kwargs
        self._audit = make_audit(judge, audit_share, audit_path)

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        histories = _histories(tensordict["history", "full"])
        prompts, completions = zip(*(split_chat(list(map(_message, turns))) for turns in histories), strict=True)
        flags = tensordict.get("finished", None)
        finished = [bool(turns[-1].is_complete) for turns in histories] if flags is None else flags.flatten().tolist()
        options: dict[str, Any] = {"finished": finished, "tools": self._tools, "chat_template_kwargs": self._options}
        values = rewards(self._scoring.score(prompts, completions, **options))
        if self._audit:
            golds = [row["answer"] for row in tensordict.reshape(-1).unbind(0)] if "answer" in tensordict else None
            values = self._audit.rewards(values, as_transcripts(prompts, completions, **options), answer=golds)
        reward = torch.tensor(values, device=next_tensordict.device)
        return next_tensordict.set("reward", reward.view(*next_tensordict.batch_size, 1, 1))

    def transform_reward_spec(self, reward_spec: Any) -> Any:
        reward_spec["reward"] = Unbounded((*reward_spec.shape, 1, 1), device=reward_spec.device)
        return reward_spec


def _histories(history: Any) -> list[Any]:
    """Each chat's turns."""
    return [x for part in history.unbind(0) for x in _histories(part)] if history.ndim > 1 else [history.unbind(0)]


def _message(turn: Any) -> dict[str, Any]:
    """A turn that torchrl parsed from text holds its tool calls and responses in its content too."""
    message = {"role": turn.role, "content": turn.content or "\n".join(turn.tool_responses or ())}
    if turn.tool_calls and "<tool_call>" not in message["content"]:
        message["tool_calls"] = [x if "function" in x else {"type": "function", "function": x} for x in turn.tool_calls]
    return message
