"""A loss of your own, in one file: verifier train --objective scripts/lambda_returns.py:LambdaReturns ..."""

import torch
import torch.nn.functional as F
from torch import Tensor

from verifier.objectives import Objective, Output, Targets

LAMBDA, HORIZON = 0.7, 64  # LAMBDA ** HORIZON is below fp32's precision.


class LambdaReturns(Objective):
    """The last target is the outcome. Before it, G[t] = (1 - LAMBDA) * prediction[t + 1] + LAMBDA * G[t + 1]."""

    def loss(self, output: Output, targets: Targets) -> Tensor:
        predicted = output.logits.detach().softmax(1)  # [tokens, 3]
        outcomes = F.one_hot(targets.labels.long(), 3).float()
        is_last = torch.zeros_like(targets.labels, dtype=torch.bool).index_fill_(0, targets.counts.cumsum(0) - 1, True)
        returns = outcomes
        for _ in range(min(HORIZON, int(targets.counts.max()))):  # Each round carries the recursion one token back.
            returns = torch.where(is_last[:, None], outcomes, predicted.lerp(returns, LAMBDA).roll(-1, 0))
        return targets.mean(F.cross_entropy(output.logits, returns, reduction="none"))
