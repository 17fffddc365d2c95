"""Tree attention on a GPU: gather each segment's ancestors, then make one varlen FlashAttention call.

The kernel aligns its causal mask bottom-right, so a segment sees all its ancestors and itself causally.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from verifier.models.tree import Tree
from verifier.runtime.console import log
from verifier.runtime.errors import UserError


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


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, tree: Tree, scale: float, dropout: float = 0.0) -> Tensor:
    key_index, *lengths = tree.varlen
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))  # [tokens, heads, dim]
    if not len(q) == len(key_index) == len(tree):  # Otherwise the keys are in order already.
        k, v = k.index_select(0, key_index), v.index_select(0, key_index)
    operands = q.contiguous(), k.contiguous(), v.contiguous()
    if package := flash_attn_package():
        out = package(*operands, *lengths, dropout_p=dropout, softmax_scale=scale, causal=True)
    elif dropout:
        raise UserError("--attention-dropout on a GPU needs the flash-attn package: pip install flash-attn")
    else:
        # The operator behind torch.nn.attention.varlen, whose own flags for grouped heads differ between releases.
        out = torch.ops.aten._flash_attention_forward(
            *operands, *lengths, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scale
        )[0]
    return out.transpose(0, 1)[None]
