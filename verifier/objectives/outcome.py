"""The paper's loss: at each token, the cross-entropy against its label."""

import torch.nn.functional as F
from torch import Tensor

from verifier.data.labels import success
from verifier.objectives.base import Objective, Output, Targets


class Outcome(Objective):
    output_is = "logit"

    def loss(self, output: Output, targets: Targets) -> Tensor:
        logits, labels = output.logits, targets.labels
        if logits.shape[1] > 1:
            return targets.mean(F.cross_entropy(logits, labels.long(), reduction="none"))
        return targets.mean(F.binary_cross_entropy_with_logits(logits[:, 0], success(labels), reduction="none"))
