"""Advantages for TRL's `AsyncGRPOTrainer`, which otherwise always divides by the group's deviation."""

from functools import partial
from typing import Any

import numpy as np
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

from verifier.rl._trl_trainer import COUNTS
from verifier.rl.trl import VerifierReward


class CenteredRolloutLoop(AsyncRolloutLoop):
    """For `loop_cls`. It only centres a group's rewards, and gives a `VerifierReward` its tokenizer and its logs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.processing_class = self.tokenizer  # as `GRPOTrainer` names it
        self._latest_metrics: dict[str, Any] = {}
        self.reward_funcs: list[Any] = [
            partial(reward, log_metric=self._log_metric) if isinstance(reward, VerifierReward) else reward
            for reward in self.reward_funcs
        ]

    def compute_advantages(self, group: Any) -> np.ndarray:
        """A roll-out that no function scored has NaN for a reward, and gets no advantage."""
        metrics, self._latest_metrics = self._latest_metrics, {}
        self._push_metrics(metrics)
        scored = group.rewards[~np.isnan(group.rewards)]
        return np.nan_to_num(group.rewards - scored.mean()) if len(scored) else np.zeros_like(group.rewards)

    def _log_metric(self, name: str, number: float) -> None:
        """Called from the reward's thread. TRL averages a metric over steps unless its name says `max`."""
        self._latest_metrics[f"{name}_max" if name in COUNTS else name] = number
