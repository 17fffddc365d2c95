"""The recipe's loss. Its values are calibrated only with `--balance-labels`, as half of each pair is correct."""

from torch import Tensor

from verifier.objectives import Outcome, Output, Pairwise, Targets


class OutcomeAndPairs(Pairwise):
    """The outcome loss at every token, plus the Bradley-Terry loss at the last, where a solution is scored."""

    default_labels, gives_probabilities = 3, True
    targets = Outcome.targets

    def loss(self, output: Output, targets: Targets) -> Tensor:
        last = targets.counts.cumsum(0) - 1
        pairs = super().loss(Output.of(output.hidden[last], output.logits[last]), targets)
        return Outcome().loss(output, targets).view(-1, 2).mean(1) + pairs
