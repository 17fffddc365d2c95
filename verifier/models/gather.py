"""`index_select` for rows that are taken many times, as a prompt is by its roll-outs."""

from typing import Any

import torch
from torch import Tensor


def gather(rows: Tensor, index: Tensor) -> Tensor:
    """The gradients of a row's copies are added in fp32. In bf16, 256 + 1 is 256."""
    return _Gather.apply(rows, index)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, rows.shape
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.index, grad.float()).to(grad.dtype), None
