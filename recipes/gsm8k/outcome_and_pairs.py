"""The recipe's loss. Its values are calibrated only with `--balance-labels`, as half of each pair is correct."""

import torch.nn.functional as F
from torch import Tensor

from verifier.models.values import log_odds
from verifier.objectives import Outcome, Output, Pairwise, Targets


class OutcomeAndPairs(Pairwise):
    """The outcome loss at every token, plus the Bradley-Terry loss at the last, where a solution is scored."""

    default_labels, gives_probabilities = 3, True
    targets = Outcome.targets

    def loss(self, output: Output, targets: Targets) -> Tensor:
        last_tokens = targets.counts.cumsum(0) - 1
        correct, failed = log_odds(output.logits[last_tokens]).view(-1, 2).unbind(1)
        return Outcome().loss(output, targets).view(-1, 2).mean(1) + F.softplus(failed - correct)
