"""Tree attention on a GPU: gather each branch's ancestors, then make one varlen FlashAttention call.

These kernels align their causal mask bottom-right, so a branch sees all its ancestors and itself causally.
Gathered keys are in the order of their path, so a kernel's window is the tree's.
"""

from typing import Any

import torch
from torch import Tensor

from verifier.models.attention.sinks import sinks_gradient, with_sinks
from verifier.models.gather import gather
from verifier.models.tree import Tree

# The operators behind torch.nn.attention.varlen, whose own flags for grouped heads differ between releases.
_forward, _backward = torch.ops.aten._flash_attention_forward, torch.ops.aten._flash_attention_backward


def flash_takes(dim: int) -> bool:
    return dim % 8 == 0 and dim <= 256


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tree,
    scale: float,
    dropout: float = 0.0,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """PyTorch's own FlashAttention-2."""
    operands, arguments = _gathered(q, k, v, tree), [*tree.varlen.lengths, dropout, True]
    options = {"scale": scale} | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})
    if sinks is None:
        out = _forward(*operands, *arguments, False, **options)[0]
    else:
        out = _WithSinks.apply(*operands, sinks, arguments, options)
    return _at_active(out, tree)


def flash_attn_2(
    q: Tensor, k: Tensor, v: Tensor, tree: Tree, scale: float, dropout: float = 0.0, window: int | None = None
) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    out = flash_attn_varlen_func(
        *_gathered(q, k, v, tree),
        *tree.varlen.lengths,
        dropout_p=dropout,
        softmax_scale=scale,
        causal=True,
        window_size=(window - 1, 0) if window else (-1, -1),
    )
    return _at_active(out, tree)


def flash_attn_4(q: Tensor, k: Tensor, v: Tensor, tree: Tree, scale: float, window: int | None = None) -> Tensor:
    from flash_attn.cute import flash_attn_varlen_func

    out, _lse = flash_attn_varlen_func(
        *_gathered(q, k, v, tree),
        cu_seqlens_q=tree.varlen.cu_queries,  # The fourth positional argument is another tensor.
        cu_seqlens_k=tree.varlen.cu_keys,
        max_seqlen_q=tree.varlen.max_queries,
        max_seqlen_k=tree.varlen.max_keys,
        softmax_scale=scale,
        causal=True,
        window_size=(window - 1, 0) if window else (None, None),
    )
    return _at_active(out, tree)


def _gathered(q: Tensor, k: Tensor, v: Tensor, tree: Tree) -> tuple[Tensor, Tensor, Tensor]:
    """Each as [tokens, heads, dim], with the keys and values of each branch's path end to end."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    varlen = tree.varlen
    if varlen.query_places is not None:
        q = q.new_zeros(varlen.queries, *q.shape[1:]).index_put_((varlen.query_places,), q)
    if varlen.key_index is not None:
        k, v = (gather(x, varlen.key_index) for x in (k, v))
    return q.contiguous(), k.contiguous(), v.contiguous()


def _at_active(out: Tensor, tree: Tree) -> Tensor:
    """From the kernel's [queries, heads, dim] to [1, heads, active tokens, dim]."""
    if tree.varlen.query_places is not None:
        out = out.index_select(0, tree.varlen.query_places)
    return out.transpose(0, 1)[None]


class _WithSinks(torch.autograd.Function):
    """The kernel's log-sum-exp has no gradient, so its backward pass is called with the sinks already counted."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, arguments: list[Any], options: Any) -> Tensor:
        out, lse, *random_state, _ = _forward(q, k, v, *arguments, False, **options)
        out, lse = with_sinks(out.transpose(0, 1), lse, sinks)
        out = out.transpose(0, 1).contiguous()
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.arguments, ctx.options = [*arguments, *random_state], options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        gradients = _backward(grad.contiguous(), q, k, v, out, lse, *ctx.arguments, **ctx.options)
        return *gradients, sinks_gradient(grad.transpose(0, 1), out.transpose(0, 1), lse, sinks), None, None
