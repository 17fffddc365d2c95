"""The auxiliary next-token loss, computed in chunks so that the logits of all tokens never exist at once."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

CHUNK = 1024  # tokens


class NextTokens(NamedTuple):
    """Parallel lists. A token of a tree stands in `sources` once for each roll-out that goes on from it."""

    sources: np.ndarray
    """Indices into the tree."""
    targets: np.ndarray
    """The id that follows."""
    weights: np.ndarray


def next_token_loss(hidden: Tensor, vocabulary: Tensor, targets: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """The weighted sum of cross-entropies of `hidden` [tokens, width] @ `vocabulary.T`, with products in `dtype`."""
    return _Chunked.apply(hidden, vocabulary, targets, weights, dtype)


class _Chunked(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so that the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, vocabulary: Tensor, targets: Tensor, weights: Tensor, dtype: torch.dtype
    ) -> Tensor:
        total, matrix = weights.new_zeros(()), vocabulary.to(dtype)
        d_hidden = torch.empty_like(hidden)
        d_vocabulary = torch.zeros_like(vocabulary) if ctx.needs_input_grad[1] else None
        for start in range(0, len(hidden), CHUNK):
            rows = slice(start, start + CHUNK)
            states, target, weight = hidden[rows].to(dtype), targets[rows, None], weights[rows, None]
            log_p = (states @ matrix.T).log_softmax(1, dtype=torch.float32)  # [chunk, vocabulary]
            total -= (log_p.gather(1, target) * weight).sum()
            d_logits = log_p.exp_().scatter_add_(1, target, -torch.ones_like(weight)).to(dtype)
            d_hidden[rows] = (d_logits @ matrix) * weight
            if d_vocabulary is not None:
                d_vocabulary += d_logits.T @ (hidden[rows] * weight).to(dtype)
        ctx.save_for_backward(d_hidden, d_vocabulary)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if part is None else part * grad for part in ctx.saved_tensors), None, None, None
