"""The paper's loss: at each token, the cross-entropy against its label."""

import torch.nn.functional as F
from torch import Tensor

from verifier.data.labels import UNFINISHED
from verifier.objectives.per_token import PerToken


class Outcome(PerToken):
    output_is = "logit"

    def _token_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if logits.shape[1] > 1:
            return F.cross_entropy(logits, labels.long(), reduction="none")
        success = labels.masked_fill(labels == UNFINISHED, 0)
        return F.binary_cross_entropy_with_logits(logits[:, 0], success, reduction="none")
