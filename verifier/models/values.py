"""From logits to values and losses."""

import torch
import torch.nn.functional as F
from torch import Tensor


def log_odds(logits: Tensor) -> Tensor:
    """The value before its sigmoid. Unlike the value it does not saturate, so it is what rankings use."""
    if logits.shape[-1] == 1:
        return logits[..., 0]
    return logits[..., 1] - torch.cat([logits[..., :1], logits[..., 2:]], dim=-1).logsumexp(-1)


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """Logits whose log-odds are divided by `temperature`. Rankings stay, as does the ratio of the other classes."""
    if logits.shape[-1] == 1:
        return logits / temperature
    shift = log_odds(logits) * (1 / temperature - 1)
    return logits + shift[..., None] * (torch.arange(logits.shape[-1], device=logits.device) == 1)


def outcome_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Each token's cross-entropy against its roll-out's label: a class, or with one logit a probability."""
    if logits.shape[-1] == 1:
        return F.binary_cross_entropy_with_logits(logits[:, 0], labels, reduction="none")
    return F.cross_entropy(logits, labels.long(), reduction="none")


def bradley_terry_losses(logits: Tensor) -> Tensor:
    """Each pair's loss, from rows that alternate between a correct roll-out and a failed one."""
    correct, failed = log_odds(logits).view(-1, 2).unbind(1)
    return F.softplus(failed - correct)
