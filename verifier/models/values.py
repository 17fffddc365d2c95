"""From logits to values."""

import torch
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
