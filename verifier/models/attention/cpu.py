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
_FEW_PAIRS = 512 * 512


def blockwise_attention(
    q: Tensor, k: Tensor, v: Tensor, tree: Tree, scale: float, window: int | None = None, sinks: Tensor | None = None
) -> Tensor:
    return _Blockwise.apply(q, k, v, sinks, tree.blocks_within(window), scale)


def _bias(block: Block, dtype: torch.dtype) -> Tensor | None:
    return None if block.mask is None else torch.where(block.mask, 0.0, -torch.inf).to(dtype)


def _widened_if_small(q: Tensor, k: Tensor, *others: Tensor) -> list[Tensor]:
    """In bf16 the kernel generates code for each new shape, which costs a small block more than bf16 saves it."""
    small = q.dtype == torch.bfloat16 and q.shape[2] * k.shape[2] < _FEW_PAIRS
    return [x.float() if small else x for x in (q, k, *others)]


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, blocks: list[Block], scale: float
    ) -> Tensor:
        out = torch.empty_like(q, dtype=torch.promote_types(q.dtype, torch.float32))
        lse = out.new_empty(q.shape[:-1])
        for block in blocks:
            rows, keys = (slice(None), slice(None), block.queries), (slice(None), slice(None), block.keys)
            qkv = _widened_if_small(q[rows], k[keys], v[keys])
            part, part_lse = _forward(*qkv, 0.0, block.causal, attn_mask=_bias(block, qkv[0].dtype), scale=scale)
            if block.diagonal:
                out[rows], lse[rows] = part, part_lse
            else:
                fraction = torch.sigmoid(part_lse - lse[rows])  # of the softmax mass so far, what this block holds
                out[rows].lerp_(part.to(out.dtype), fraction[..., None])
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
            *qkv, block_out, block_grad = _widened_if_small(q[rows], k[keys], v[keys], out[rows], grad[rows])
            bias = _bias(block, block_out.dtype)
            parts = _backward(
                block_grad, *qkv, block_out, lse[rows], 0.0, block.causal, attn_mask=bias, scale=ctx.scale
            )
            for total, where, part in zip(totals, (rows, keys, keys), parts, strict=True):
                if isinstance(where[2], slice):
                    total[where].add_(part)
                else:
                    total.index_add_(2, where[2], part.to(total.dtype))
        return *(total.to(q.dtype) for total in totals), sinks_gradient(grad, out, lse, sinks), None, None
