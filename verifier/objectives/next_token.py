"""The auxiliary next-token loss, computed in chunks so that the logits of all tokens never exist at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verifier.data.example import Example
from verifier.models.value_model import ValueModel
from verifier.objectives.base import Objective, Output, Targets
from verifier.objectives.split_output import SplitOutput

CHUNK = 1024  # tokens


class NextToken(Objective):
    """Each token that the policy wrote is predicted from the one before."""

    def __init__(self, model: ValueModel) -> None:
        self._model = model

    def targets(self, examples: Sequence[Example], paths: Sequence[np.ndarray]) -> Targets:
        predicted = [positions[positions > 0] for positions in (example.written for example in examples)]
        reads = [path[positions - 1] for path, positions in zip(paths, predicted, strict=True)]
        return Targets.of(reads, [x.ids[positions] for x, positions in zip(examples, predicted, strict=True)])

    def loss(self, output: Output, targets: Targets) -> Tensor:
        """Only the sum is exact: each roll-out gets an equal part, as the gradients are taken in the forward pass."""
        model, weights = self._model, 1 / targets.counts[targets.roll_outs]
        vocabulary = (model.lm_head or model.model.get_input_embeddings()).weight
        assert isinstance(output, SplitOutput)
        labels, weights = output.select(targets.labels), output.select(weights)
        total = output.split.sum(next_token_loss(output.local, vocabulary, labels, weights, model.compute_dtype))
        return total.expand(len(targets.counts)) / len(targets.counts)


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
