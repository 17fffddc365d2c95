"""A roll-out's loss, from a loss at each of its labelled tokens."""

from abc import abstractmethod

from torch import Tensor

from verifier.objectives.base import Objective, Output, Targets


class PerToken(Objective):
    _last_token_weight = 0.0
    """For a subclass whose `__init__` does not call this one."""

    def __init__(self, last_token_weight: float = 0.0) -> None:
        """The last token's value is the reward, yet in a plain mean it is only one of a roll-out's many."""
        self._last_token_weight = last_token_weight

    @abstractmethod
    def _token_losses(self, logits: Tensor, labels: Tensor) -> Tensor: ...

    def loss(self, output: Output, targets: Targets) -> Tensor:
        losses = self._token_losses(output.logits, targets.labels)
        if not self._last_token_weight:
            return targets.mean(losses)
        return targets.mean(losses).lerp(losses[targets.counts.cumsum(0) - 1].double(), self._last_token_weight)
