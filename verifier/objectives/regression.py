"""A critic's loss: at each token, the squared error of the output against the outcome."""

from torch import Tensor

from verifier.data.labels import success
from verifier.objectives.base import Objective, Output, Targets


class Regression(Objective):
    default_labels = 1
    output_is = "value"

    def loss(self, output: Output, targets: Targets) -> Tensor:
        return targets.mean((output.logits[:, 0] - success(targets.labels)) ** 2)
