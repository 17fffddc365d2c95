"""Tree attention on the CPU: the fused kernel on each block of the tree, merged by log-sum-exp.

One masked call would compute every pair of tokens, since a mask stops the kernel from skipping any.
"""

from typing import Any

import torch
from torch import Tensor

from verifier.models.attention.sinks import sinks_gradient, with_sinks
from verifier.models.tree import Block, Tree

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def blockwise_attention(
    q: Tensor, k: Tensor, v: Tensor, tree: Tree, scale: float, window: int | None = None, sinks: Tensor | None = None
) -> Tensor:
    return _Blockwise.apply(q, k, v, sinks, tree.blocks_within(window), scale)


def _bias(block: Block, dtype: torch.dtype) -> Tensor | None:
    return None if block.mask is None else torch.where(block.mask, 0.0, -torch.inf).to(dtype)


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, blocks: list[Block], scale: float
    ) -> Tensor:
        out = torch.empty_like(q, dtype=torch.promote_types(q.dtype, torch.float32))
        lse = out.new_empty(q.shape[:-1])
        for block in blocks:
            rows, keys = (slice(None), slice(None), block.queries), (slice(None), slice(None), block.keys)
            part, part_lse = _forward(
                q[rows], k[keys], v[keys], 0.0, block.causal, attn_mask=_bias(block, q.dtype), scale=scale
            )
            if block.diagonal:
                out[rows], lse[rows] = part, part_lse
            else:
                share = torch.sigmoid(part_lse - lse[rows])  # of the softmax mass so far, what this block holds
                out[rows].lerp_(part.to(out.dtype), share[..., None])
                lse[rows] = torch.logaddexp(lse[rows], part_lse)
        out, lse = with_sinks(out, lse, sinks)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.blocks, ctx.scale = blocks, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Given the merged output and log-sum-exp, the kernel returns a block's exact part of each gradient.
        q, k, v, out, lse, sinks = ctx.saved_tensors
        totals = [torch.zeros_like(x, dtype=lse.dtype) for x in (q, k, v)]
        for block in ctx.blocks:
            rows, keys = (slice(None), slice(None), block.queries), (slice(None), slice(None), block.keys)
            operands = grad[rows], q[rows], k[keys], v[keys], out[rows], lse[rows]
            parts = _backward(*operands, 0.0, block.causal, attn_mask=_bias(block, q.dtype), scale=ctx.scale)
            for total, where, part in zip(totals, (rows, keys, keys), parts, strict=True):
                if isinstance(where[2], slice):
                    total[where].add_(part)
                else:
                    total.index_add_(2, where[2], part.to(total.dtype))
        return *(total.to(q.dtype) for total in totals), sinks_gradient(grad, out, lse, sinks), None, None
