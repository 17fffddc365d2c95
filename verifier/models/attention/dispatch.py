"""Attention over a prefix tree: the reference, and the choice of kernel that transformers calls into.

Every path takes q [1, heads, queries, dim] with k and v [1, kv heads, tokens, dim], and returns q's shape.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from verifier.models.attention.cpu import blockwise_attention
from verifier.models.attention.gpu import flash_takes
from verifier.models.attention.kernels import KERNELS
from verifier.models.backbone import Attention
from verifier.models.split import Heads, Split
from verifier.models.tree import Tree
from verifier.runtime.errors import UserError
from verifier.runtime.hardware import has_flash_kernel

TREE_ATTENTION = "prefix_tree"


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tree,
    scale: float,
    dropout: float = 0.0,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The definition, with a mask of tokens by tokens. It also serves where no fast path does."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    mask = tree.visible(0, len(tree), window)
    if sinks is not None:  # one more key, whose logit is the sink and whose value is 0
        k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
        bias = torch.where(mask, 0.0, -torch.inf).expand(len(sinks), -1, -1)
        mask = torch.cat([bias, sinks[:, None, None].expand(-1, len(mask), 1)], dim=2).to(q.dtype)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=dropout, scale=scale)


class KeptAttention:
    """Handed to a checkpointed layer, so that when it runs again for the backward pass its attention does not."""

    def __init__(self, wanted: bool) -> None:
        self.wanted = wanted
        self.out: Tensor | None = None


@torch.compiler.disable  # Each tree has another shape; compiled layers stop here and go on after.
def _attention_once(*args: Any, kept_attention: KeptAttention | None = None, **kwargs: Any) -> tuple[Tensor, None]:
    if not kept_attention or not kept_attention.wanted:
        return _tree_attention(*args, **kwargs), None
    if kept_attention.out is not None:
        return kept_attention.out, None
    # The innermost hooks win, so what the kernel saves is kept, where the checkpoint's hooks would drop it.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        out = _tree_attention(*args, **kwargs)
    kept_attention.out = out.detach().requires_grad_(out.requires_grad)
    return out, None


def _tree_attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    tree: Tree | None = None,
    query_rows: Tensor | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    seen: dict[int, Attention] | None = None,
    attention_kernel: str = "auto",
    **extras: Any,
) -> Tensor:
    if tree is None or attention_mask is not None or extras.get("softcap") is not None:
        raise UserError(f"{type(module).__name__} adds a mask or a cap of its own")
    if seen is not None:
        seen[module.layer_idx] = Attention(q.shape[1], k.shape[1], q.shape[3], sliding_window, s_aux is not None)
    shape, value_dim = q.transpose(1, 2).shape, v.shape[-1]
    if query_rows is not None:
        q = q.transpose(1, 2).index_select(1, query_rows).transpose(1, 2)
    q, k = q.to(v.dtype), k.to(v.dtype)  # Under autocast the rotary embedding leaves these in fp32.
    if value_dim < q.shape[-1]:  # as in DeepSeek-V3; the kernels take one width
        v = F.pad(v, (0, q.shape[-1] - value_dim))
    if tree.cache:
        k, v = tree.cache.update(module.layer_idx, k, v)
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    window = sliding_window if sliding_window and sliding_window <= tree.positions.max() else None

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        if has_flash_kernel(q.device, q.dtype) and flash_takes(q.shape[-1]):
            return KERNELS[attention_kernel](q, k, v, tree, scale, dropout, window, sinks)
        if q.device.type == "cpu" and not dropout:
            return blockwise_attention(q, k, v, tree, scale, window, sinks)
        return reference_attention(q, k, v, tree, scale, dropout, window, sinks)

    out = attend(q, k, v, s_aux) if tree.split.context.size == 1 else _by_heads(attend, q, k, v, s_aux, tree.split)
    if value_dim < q.shape[-1]:
        out = out[..., :value_dim]
    out = out.transpose(1, 2)
    return out if query_rows is None else out.new_zeros(shape).index_copy_(1, query_rows, out)


def _by_heads(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, split: Split
) -> Tensor:
    """Takes and returns this rank's tokens. In between, it attends over the whole tree with this rank's heads."""
    heads, rank = Heads.deal(q.shape[1], k.shape[1], split.context.size), split.context.rank
    q = split.to_heads(q[0].transpose(0, 1), heads.queries)
    k, v = (heads.grouped(split.to_heads(x[0].transpose(0, 1), heads.keys), rank) for x in (k, v))
    out = attend(*(x.transpose(0, 1)[None] for x in (q, k, v)), None if sinks is None else sinks[heads.queries[rank]])
    return split.to_tokens(out[0].transpose(0, 1), heads.queries).transpose(0, 1)[None]


AttentionInterface.register(TREE_ATTENTION, _attention_once)
