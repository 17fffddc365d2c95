"""`--last-token-weight`. The last token's value is the reward, yet in a plain mean it is only one of many."""

import numpy as np
import torch
from torch import Tensor

from verifier.objectives.base import Objective, Output, Targets


class FavouringLast(Objective):
    """A loss at every labelled token, with `weight` of each roll-out's moved to the last of them."""

    def __init__(self, objective: Objective, weight: float) -> None:
        self._objective, self._weight = objective, weight

    def loss(self, output: Output, targets: Targets) -> Tensor:
        last = targets.counts.cumsum(0) - 1
        ends = Targets(np.arange(len(last)), targets.labels[last], torch.ones_like(last))
        at_ends = self._objective.loss(Output.of(torch.empty(0), output.logits[last]), ends)
        return self._objective.loss(output, targets).lerp(at_ends, self._weight)
