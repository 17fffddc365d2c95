"""The verifier as a reward transform for torchrl's chat environments."""

from typing import Any

import torch

from verifier.rl._shared import Verifier, connect, rewards, split_chat
from verifier.runtime.errors import require_extra

require_extra("torchrl")

from torchrl.data import Unbounded  # noqa: E402
from torchrl.envs import Transform  # noqa: E402


class VerifierTransform(Transform):
    """Reads `("history", "full")`, and `finished` if the policy sets it. Writes `reward`, of shape (*batch, 1, 1)."""

    def __init__(self, verifier: Verifier) -> None:
        super().__init__(in_keys=[("history", "full")], out_keys=["reward"])
        self._scoring = connect(verifier)

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        prompts, completions = zip(*map(split_chat, _chats(tensordict["history", "full"])), strict=True)
        flags = tensordict.get("finished", None)
        values = self._scoring.score(prompts, completions, finished=True if flags is None else flags.flatten().tolist())
        reward = torch.tensor(rewards(values), device=next_tensordict.device)
        return next_tensordict.set("reward", reward.view(*next_tensordict.batch_size, 1, 1))

    def transform_reward_spec(self, reward_spec: Any) -> Any:
        reward_spec["reward"] = Unbounded((*reward_spec.shape, 1, 1), device=reward_spec.device)
        return reward_spec


def _chats(history: Any) -> list[list[dict[str, Any]]]:
    if history.ndim > 1:
        return [chat for part in history.unbind(0) for chat in _chats(part)]
    return [[{"role": turn.role, "content": turn.content} for turn in history.unbind(0)]]
