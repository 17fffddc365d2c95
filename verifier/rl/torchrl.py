"""The verifier as a reward transform for torchrl's chat environments, and advantages that are only centred."""

from pathlib import Path
from typing import Any

import torch

from verifier.data.rows.chats import split_chat
from verifier.data.transcript import TemplateKwargs, Tools, as_transcripts
from verifier.rl._audit import Judge
from verifier.rl._audit_share import SHARE, Share
from verifier.rl._batch import RewardBatch, validation_rows
from verifier.rl._reward import Verifier, make_reward
from verifier.runtime.errors import require_extra

require_extra("torchrl")

from torchrl.data import Unbounded  # noqa: E402
from torchrl.envs import Transform  # noqa: E402
from torchrl.objectives.llm import MCAdvantage  # noqa: E402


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
        audit_share: Share = SHARE,
        audit_path: str | Path | None = None,
        audit_seed: int | None = None,
    ) -> None:
        super().__init__(in_keys=[("history", "full")], out_keys=["reward"])
        self._tools, self._options = tools, chat_template_kwargs
        self._reward = make_reward(verifier, judge, audit_share, audit_path, audit_seed)

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        histories = _histories(tensordict["history", "full"])
        prompts, completions = zip(*(split_chat(list(map(_message, turns))) for turns in histories), strict=True)
        flags = tensordict.get("finished", None)
        finished = [bool(turns[-1].is_complete) for turns in histories] if flags is None else flags.flatten().tolist()
        items = as_transcripts(prompts, completions, finished, tools=self._tools, chat_template_kwargs=self._options)
        answers, splits = _column(tensordict, "answer"), _column(tensordict, "split")
        validation = validation_rows([{"split": split} for split in splits or ()])
        key = self._reward.reference_key
        records = [{key: cell} for cell in _column(tensordict, key) or ()] if key else []
        rewards, _ = self._reward(RewardBatch(items, {"answer": answers}, validation=validation, records=records))
        reward = torch.tensor(rewards, device=next_tensordict.device)
        return next_tensordict.set("reward", reward.view(*next_tensordict.batch_size, 1, 1))

    def transform_reward_spec(self, reward_spec: Any) -> Any:
        reward_spec["reward"] = Unbounded((*reward_spec.shape, 1, 1), device=reward_spec.device)
        return reward_spec


class CenteredAdvantage(MCAdvantage):
    """`MCAdvantage` without its division by the group's deviation, which would shrink the audit's correction."""

    def _inv_call_single(self, tensordict: Any) -> Any:
        group = super()._inv_call_single(tensordict)
        if group is not None:
            steps = group.unbind(0)
            deviation = self._compared(steps).std().clamp_min(1e-6)  # what it has divided by
            for step in steps:
                step[self.advantage_key].mul_(deviation)
        return group

    def _compared(self, steps: list[Any]) -> torch.Tensor:
        """Every step's reward, or with `trajectory_return` every trajectory's return."""
        trajectories: list[list[torch.Tensor]] = [[]]
        for step in steps:
            trajectories[-1].append(step[self.rewards_key].flatten())
            if step[self.done_key].all():
                trajectories.append([])
        rewards = [torch.cat(trajectory) for trajectory in trajectories if trajectory]
        return self._trajectory_returns(rewards) if self.trajectory_return else torch.cat(rewards)


def _column(tensordict: Any, key: str) -> list[Any] | None:
    path = tuple(key.split("."))
    return [row[path] for row in tensordict.reshape(-1).unbind(0)] if path in tensordict else None


def _histories(history: Any) -> list[Any]:
    """Each chat's turns."""
    return [x for part in history.unbind(0) for x in _histories(part)] if history.ndim > 1 else [history.unbind(0)]


def _message(turn: Any) -> dict[str, Any]:
    """A turn that torchrl parsed from text holds its tool calls and responses in its content too."""
    message = {"role": turn.role, "content": turn.content or "\n".join(turn.tool_responses or ())}
    if turn.tool_calls and "<tool_call>" not in message["content"]:
        message["tool_calls"] = [x if "function" in x else {"type": "function", "function": x} for x in turn.tool_calls]
    return message
