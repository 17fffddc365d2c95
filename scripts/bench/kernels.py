"""One attention kernel's time for a layer of the 1.5B Qwen2, on the same trees for every kernel."""

from functools import partial

import numpy as np
import torch

from bench.measure import timed
from bench.workloads import paper_rows, rl_rows
from verifier.data.batching.packing import pack
from verifier.models.attention.kernels import KERNELS
from verifier.models.backbone import Attention
from verifier.models.exactness import check_attention_kernel
from verifier.models.tree import Tree
from verifier.runtime.console import log

LAYER = Attention(heads=12, kv_heads=2, dim=128)


def time_kernel(name: str, device: torch.device, shrink: int) -> None:
    kernel, dtype = KERNELS[name], torch.bfloat16
    kernel.require(LAYER, 0.0, device, dtype)
    check_attention_kernel(kernel, LAYER, device)

    def both_passes(tree: Tree, operands: list[torch.Tensor]) -> None:
        q, k, v = operands
        out = kernel(q, k, v, tree, LAYER.dim**-0.5)
        torch.autograd.grad(out, operands, out.detach())

    for title, row, count in (
        ("the paper's shape", paper_rows(1, shrink)[0], 8),
        ("an RL group", rl_rows(1, 1024 // shrink)[0], 16),
    ):
        pairs = zip(row["roll_in_ids"][:count], row["roll_outs_ids"][:count], strict=True)
        packed = pack([np.array(start + rest)[: 16384 // shrink] for start, rest in pairs])
        tree = Tree(packed.tokens, packed.positions, packed.ends, device)
        operands = [
            torch.randn(1, len(tree), heads, LAYER.dim, device=device, dtype=dtype).transpose(1, 2).requires_grad_()
            for heads in (LAYER.heads, LAYER.kv_heads, LAYER.kv_heads)
        ]
        first, *rest = (timed(partial(both_passes, tree, operands), device)[1] for _ in range(6))
        log.info(
            f"{title}, {len(tree):,} tokens: {1000 * np.median(rest):.2f} ms forward and backward "
            f"(the first call took {first:.1f} s)"
        )
