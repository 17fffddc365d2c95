"""A critic's loss: at each token, the squared error of the output against the outcome."""

from torch import Tensor

from verifier.data.labels import UNFINISHED
from verifier.objectives.per_token import PerToken


class Regression(PerToken):
    default_labels = 1
    output_is = "value"

    def _token_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits[:, 0] - labels.masked_fill(labels == UNFINISHED, 0)) ** 2
