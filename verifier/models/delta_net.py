"""Gated DeltaNet (Qwen3.5, Qwen3-Next) on a prefix tree.

The convolution reads each token's predecessors along its own path. The recurrence makes one kernel call for each
level of the tree. A run of tokens starts from its parent's final state, and autograd sums that state's gradients.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from verifier.models.gather import gather
from verifier.models.split import Heads
from verifier.models.tree import CHUNK, Tree
from verifier.runtime.console import log
from verifier.runtime.hardware import is_gpu

Kernel = Callable[..., tuple[Tensor, Tensor]]


class TreeDeltaNet(nn.Module):
    """Stands in for the backbone's own layer, with its weights under the same names."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        for name, part in [*layer.named_children(), *layer.named_parameters(recurse=False)]:
            setattr(self, name, part)
        self.num_k_heads, self.num_v_heads = layer.num_k_heads, layer.num_v_heads
        self.head_k_dim, self.head_v_dim, self.activation = layer.head_k_dim, layer.head_v_dim, layer.activation

    def forward(self: Any, hidden_states: Tensor, *, tree: Tree, **_: Any) -> Tensor:
        mixed, gate, b, a = self._project(hidden_states[0])
        decay = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        out = self._along_paths(mixed, decay, b.sigmoid(), tree)
        out = self.norm(out.reshape(-1, self.head_v_dim), gate.reshape(-1, self.head_v_dim))
        return self.out_proj(out.reshape(1, -1, self.num_v_heads * self.head_v_dim))

    @torch.compiler.disable  # Each tree has another shape.
    def _along_paths(self: Any, mixed: Tensor, decay: Tensor, beta: Tensor, tree: Tree) -> Tensor:
        """The convolution and the recurrence. Heads do not meet in them, so each rank of a split tree runs its own."""
        split, rank = tree.split, tree.split.context.rank
        heads = Heads.deal(self.num_v_heads, self.num_k_heads, split.context.size)  # Values stand as queries do.

        def convolved(x: Tensor, weight: Tensor, dim: int, dealt: list[slice]) -> Tensor:
            x = split.to_heads(x.unflatten(1, (-1, dim)), dealt).flatten(1)
            weight = weight.unflatten(0, (-1, dim))[dealt[rank]].flatten(0, 1)
            return ACT2FN[self.activation](_convolve(x, weight, tree)).unflatten(1, (-1, dim))

        sizes = [self.num_k_heads * self.head_k_dim] * 2 + [self.num_v_heads * self.head_v_dim]
        *of_keys, of_values = zip(mixed.split(sizes, dim=1), self.conv1d.weight.split(sizes), strict=True)
        v = convolved(*of_values, self.head_v_dim, heads.queries)
        q, k = (heads.grouped(convolved(*part, self.head_k_dim, heads.keys), rank) for part in of_keys)
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
        decay, beta = (split.to_heads(x, heads.queries) for x in (decay, beta))
        kernel = (is_gpu(v.device) and v.dtype == torch.bfloat16 and fla_kernel()) or reference_kernel
        return split.to_tokens(delta_rule(q, k, v, decay, beta, tree, kernel), heads.queries)

    def _project(self: Any, hidden: Tensor) -> tuple[Tensor, ...]:
        """[tokens, ...]: queries, keys and values side by side; the output's gate; and the inputs of beta and decay."""
        if hasattr(self, "in_proj_qkv"):
            return tuple(part(hidden) for part in (self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a))
        # Qwen3-Next keeps each key head's share of them together.
        sizes = [self.head_k_dim] * 2 + [self.num_v_heads // self.num_k_heads * self.head_v_dim] * 2
        *qkv, gate = (
            x.flatten(1) for x in self.in_proj_qkvz(hidden).unflatten(1, (self.num_k_heads, -1)).split(sizes, 2)
        )
        b, a = (x.flatten(1) for x in self.in_proj_ba(hidden).unflatten(1, (self.num_k_heads, -1)).chunk(2, 2))
        return torch.cat(qkv, dim=1), gate, b, a


def _convolve(x: Tensor, weight: Tensor, tree: Tree) -> Tensor:
    """`x` is [tokens, channels], and `weight` [channels, 1, taps]."""
    inputs, outputs = tree.convolution_index(weight.shape[-1] - 1)
    laid_out = F.pad(x, (0, 0, 0, 1)).index_select(0, inputs)  # The added row of zeros stands before each root.
    return F.conv1d(laid_out.T[None], weight, groups=len(weight))[0].T.index_select(0, outputs)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, tree: Tree, kernel: Kernel) -> Tensor:
    """All are [tokens, heads, ...]. `kernel` takes the arguments of flash-linear-attention's."""
    levels, inputs, outputs = tree.recurrence
    sizes = [int(level.bounds_on_cpu[-1]) for level in levels]
    by_level = (gather(x, inputs)[None].split(sizes, 1) for x in (q, k, v, decay, beta))
    results, states = [], torch.empty(0)
    with torch.autocast(q.device.type, enabled=False):  # The state stays in fp32.
        for level, *qkv, g, b in zip(levels, *by_level, strict=True):
            out, states = kernel(
                *qkv,
                g=g,
                beta=b,
                initial_state=None if level.parents is None else states.index_select(0, level.parents),
                cu_seqlens=level.bounds,
                cu_seqlens_cpu=level.bounds_on_cpu,
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
            )
            results.append(out[0])
    return torch.cat(results).index_select(0, outputs)


def reference_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor,
    cu_seqlens_cpu: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """transformers' own, in plain torch. It takes padded batches, and a token of zeros leaves the state as it is."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    kernel, total = inspect.unwrap(torch_chunk_gated_delta_rule), q.shape[1]  # The wrapper would swap it for another.
    operands = [torch.cat([x[0], torch.zeros_like(x[0, :1])]) for x in (q, k, v, g, beta)]
    out, states = torch.zeros_like(operands[2]), []
    for runs, longest in _padded_batches(cu_seqlens_cpu.diff().numpy()):
        index = cu_seqlens[:-1][runs, None] + torch.arange(longest, device=q.device)
        index = index.where(index < cu_seqlens[1:][runs, None], total).flatten()
        *qkv, decay, strength = (x.index_select(0, index).unflatten(0, (-1, longest)) for x in operands)
        start = None if initial_state is None else initial_state[runs]
        padded, state = kernel(*qkv, g=decay, beta=strength, initial_state=start, **options)
        out = out.index_copy(0, index, padded.flatten(0, 1))
        states.append(state)
    return out[None, :total], torch.cat(states)


def _padded_batches(lengths: np.ndarray) -> Iterator[tuple[slice, int]]:
    """Of runs that come longest first: as many together as padding at most doubles, and the length that they get."""
    chunks, start = -(-lengths // CHUNK), 0
    while start < len(lengths):
        needed = np.cumsum(chunks[start:])
        count = int((chunks[start] * np.arange(1, len(needed) + 1) <= 2 * needed).sum())
        yield slice(start, start + count), int(lengths[start])
        start += count


@contextmanager
def torch_kernels(model: nn.Module) -> Iterator[None]:
    """The model's own delta nets run in plain torch here. transformers 5.17 would hand CPU tensors to GPU kernels."""
    source = vars(sys.modules[type(model).__module__])
    wrapped = {name: source[name] for name in ("torch_chunk_gated_delta_rule", "causal_conv1d_fn") if source.get(name)}
    source.update({name: inspect.unwrap(kernel) for name, kernel in wrapped.items()})
    try:
        yield
    finally:
        source.update(wrapped)


@cache
def fla_kernel() -> Kernel | None:
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError as error:
        log.warning("using the slow delta rule in plain torch, as flash-linear-attention does not import: %s", error)
        return None
    return chunk_gated_delta_rule
