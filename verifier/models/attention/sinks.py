"""Attention sinks (gpt-oss): each head has one more logit in its softmax, with no value behind it.

`out` and `grad` are [..., heads, queries, dim], `lse` is [..., heads, queries], and `sinks` is [heads].
"""

import torch
from torch import Tensor


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp with the sinks counted. Given these, a kernel's backward pass is exact."""
    if sinks is None:
        return out, lse
    merged = torch.logaddexp(lse, sinks[:, None].to(lse.dtype))
    return (out * (lse - merged).exp()[..., None]).to(out.dtype), merged


def sinks_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor | None:
    """d out / d sink = -out times the sink's probability."""
    if sinks is None:
        return None
    each = -(sinks[:, None].float() - lse).exp() * (grad.float() * out).sum(-1)
    return each.sum(-1).reshape(sinks.shape).to(sinks.dtype)
