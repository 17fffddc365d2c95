"""Tree attention on a GPU: gather each segment's ancestors, then make one varlen FlashAttention call.

The kernel aligns its causal mask bottom-right, so a segment sees all its ancestors and itself causally.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from verifier.models.sinks import sinks_gradient, with_sinks
from verifier.models.tree import Tree
from verifier.runtime.console import log
from verifier.runtime.errors import UserError

# The operators behind torch.nn.attention.varlen, whose own flags for grouped heads differ between releases.
_forward, _backward = torch.ops.aten._flash_attention_forward, torch.ops.aten._flash_attention_backward


def flash_takes(dim: int) -> bool:
    return dim % 8 == 0 and dim <= 256


@cache
def has_flash_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def flash_attn_package() -> Callable[..., Tensor] | None:
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError as error:
        log.debug("using PyTorch's flash kernel, as flash-attn does not import: %s", error)
        return None
    return flash_attn_varlen_func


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
    key_index, *lengths = tree.varlen
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))  # [tokens, heads, dim]
    if not len(q) == len(key_index) == len(tree):  # Otherwise the keys are in order already.
        k, v = k.index_select(0, key_index), v.index_select(0, key_index)
    operands = q.contiguous(), k.contiguous(), v.contiguous()
    # Gathered keys are in the order of their path, so the kernel's window is the tree's.
    options: dict[str, Any] = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    if sinks is None and (package := flash_attn_package()):
        options = {"window_size": (window - 1, 0)} if window else {}
        out = package(*operands, *lengths, dropout_p=dropout, softmax_scale=scale, causal=True, **options)
    elif dropout:
        raise UserError("--attention-dropout on a GPU needs the flash-attn package, and a backbone with no sinks")
    elif sinks is None:
        out = _forward(*operands, *lengths, 0.0, True, False, scale=scale, **options)[0]
    else:
        out = _WithSinks.apply(*operands, sinks, lengths, options | {"scale": scale})
    return out.transpose(0, 1)[None]


class _WithSinks(torch.autograd.Function):
    """The kernel's log-sum-exp has no gradient, so its backward pass is called with the sinks already counted."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, lengths: list[Any], options: Any) -> Tensor:
        out, lse, *random_state, _ = _forward(q, k, v, *lengths, 0.0, True, False, **options)
        out, lse = with_sinks(out.transpose(0, 1), lse, sinks)
        out = out.transpose(0, 1).contiguous()
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.arguments, ctx.options = [*lengths, 0.0, True, *random_state], options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        gradients = _backward(grad.contiguous(), q, k, v, out, lse, *ctx.arguments, **ctx.options)
        return *gradients, sinks_gradient(grad.transpose(0, 1), out.transpose(0, 1), lse, sinks), None, None
