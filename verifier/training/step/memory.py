"""A model of a rank's memory, and from it how large a micro-batch is and what its backward pass recomputes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch

from verifier.data.batching.load_balance import Budget
from verifier.models.attention.gpu import flash_takes
from verifier.models.backbone import expert_weights
from verifier.models.split import even_slices
from verifier.models.tree import Tree
from verifier.models.value_model import ValueModel
from verifier.runtime.errors import UserError
from verifier.runtime.hardware import free_bytes, has_flash_kernel, is_gpu
from verifier.runtime.ranks import Ranks
from verifier.training.config import TrainerConfig
from verifier.training.step.footprint import TokenBytes, WeightBytes
from verifier.training.step.recompute import CHUNKS, RecomputePlan

_CPU_ALLOWANCE, _CPU_TOKENS = 4 << 30, 8192
_GPU_ALLOWANCE, _GPU_TOKENS = 0.6, (4096, 65536)
"""The fraction of what the weights leave that activations may fill; and a rank's tokens in a pass, by default."""
_GPU_KEYS = 0.3
"""The fraction of what the weights leave that one layer's gathered keys, and their gradients, may fill."""
_GPU_TIGHT = 0.8
"""Past this fraction of a GPU, a pass gives up some speed and some precision for memory."""


class Hardware(NamedTuple):
    ranks: int
    gpu_bytes: float | None
    """Free on the fullest GPU. None on CPUs."""
    flash: bool

    @classmethod
    def of(cls, ranks: Ranks, dtype: torch.dtype) -> Self:
        free = min(ranks.all_gather(free_bytes(ranks.device))) if is_gpu(ranks.device) else None
        return cls(ranks.size, free, has_flash_kernel(ranks.device, dtype))


class Load(NamedTuple):
    """What a micro-batch's memory depends on. Every rank of a context group has the same, and so the same plan."""

    tokens: int
    """On the fullest rank."""
    reads: int
    """Likewise. A token counts once for each roll-out and each loss that reads it."""
    keys: int
    """In the whole tree, with each branch's ancestors counted again."""
    forked: bool = False

    @classmethod
    def of(cls, tree: Tree, reads: Sequence[np.ndarray], context_parallel: int = 1) -> Self:
        edges = [rows.stop for rows in even_slices(len(tree), context_parallel)]
        held = np.bincount(np.searchsorted(edges, np.concatenate(reads), side="right"), minlength=1)
        keys = sum(int(tree.positions[stop - 1]) + 1 for _, stop in tree.branches)
        return cls(math.ceil(len(tree) / context_parallel), int(held.max()), keys, keys > len(tree))


@dataclass(frozen=True)
class Memory:
    """In bytes, on one rank."""

    budget: Budget
    weights: WeightBytes
    token: TokenBytes
    layers: int
    """Those that have a backward pass."""
    recomputes: bool
    allowance: float
    """What activations may fill, where keeping them saves time."""
    tight: float
    """Activations above this call for the lean plans."""
    lean_plans: tuple[RecomputePlan, ...]
    """Those that suit the model, each smaller than the one before."""

    def plan(self, load: Load) -> RecomputePlan:
        """Attention in as many layers as there is room for, and then whole layers."""
        if not self.recomputes:
            return RecomputePlan(self.layers, self.layers)
        plan = RecomputePlan()
        for leaner in self.lean_plans:
            if self.activations(load, plan) > self.tight:
                plan = leaner
        spare = self.allowance - self.activations(load, RecomputePlan())
        if spare <= 0 or not self.token.modelled:
            return plan
        attention, rest = self._kept(load)
        kept = (spare - self.layers * attention) // rest
        return RecomputePlan(int(max(0, min(self.layers, kept))), int(min(self.layers, spare // attention)))

    def peak(self, load: Load) -> float:
        """Of a step, under the plan for `load`."""
        weights, (at_head, in_layer) = self.weights, self._moments(load, self.plan(load))
        in_layer += self.token.mask * load.tokens**2  # No plan shrinks it.
        return weights.state + max(weights.at_head + at_head, weights.in_layer + in_layer, weights.at_embedding)

    def activations(self, load: Load, plan: RecomputePlan) -> float:
        return max(self._moments(load, plan))

    def _moments(self, load: Load, plan: RecomputePlan) -> tuple[float, float]:
        """The activations in the head's backward pass, and in the top layer's."""
        token, (attention, rest) = self.token, self._kept(load)
        held = load.tokens * self.layers * token.stream / (2 if plan.bf16_inputs else 1)
        held += plan.attention * attention + plan.layers * rest
        chunk = 1 / CHUNKS if plan.chunked else 1
        at_head = load.tokens * 2 * token.stream  # the last norm's
        at_head += load.reads * (2 * token.stream + chunk * token.head)  # with the hidden states and their gradient

        layer = attention * (not plan.attention) + rest * (not plan.layers)  # recomputed, unless it is held
        layer -= load.tokens * token.mlp  # which is freed before attention's turn
        layer += load.tokens * token.stream * (1 + plan.bf16_inputs)  # its output's gradient, and its input in fp32
        in_mlp = load.tokens * 1.5 * chunk * token.mlp  # with two wide gradients
        in_mlp += load.tokens * 2 * token.stream * plan.chunked  # all chunks' inputs, and their gradients
        in_attention = load.keys * token.key_gradient
        return held + at_head, held + layer + max(in_mlp, in_attention)

    def _kept(self, load: Load) -> tuple[float, float]:
        """What a layer keeps if it is not recomputed: for its attention, and for the rest."""
        token = self.token
        attention = load.tokens * token.attention + load.forked * load.keys * token.key
        return attention, load.tokens * (token.layer - token.attention) + self.weights.kept_layer


def estimate_memory(model: ValueModel, config: TrainerConfig, hardware: Hardware) -> Memory:
    """Call it before the model is sharded or moved."""
    backbone = model.backbone
    flash = hardware.flash and backbone.shares and all(flash_takes(x.dim) for x in backbone.attention.values())
    fused = flash or (backbone.shares and hardware.gpu_bytes is None and not config.model.attention_dropout)
    weights, token = WeightBytes.of(model, config, hardware.ranks), TokenBytes.of(model, config, flash, fused)
    layers = max(1, len(model.layers) - config.model.freeze_layers)

    allowance = tight = float(_CPU_ALLOWANCE)
    if hardware.gpu_bytes is not None:
        allowance = _GPU_ALLOWANCE * (hardware.gpu_bytes - weights.most)
        tight = _GPU_TIGHT * hardware.gpu_bytes - weights.most
    if config.scale.activation_gib is not None:
        allowance = config.scale.activation_gib * 2**30

    tokens = _CPU_TOKENS
    if hardware.gpu_bytes is not None:  # As many as fit, since only roll-outs in one micro-batch share their prefix.
        kept = token.attention
        if not config.scale.gradient_checkpointing:
            kept = token.layer if token.modelled else math.inf
        fitting = allowance / (layers * (token.stream + kept) + 4 * token.layer)  # with room for forks and the head
        tokens = config.scale.context_parallel * int(max(_GPU_TOKENS[0], min(_GPU_TOKENS[1], fitting)))
    tokens, keys = config.scale.micro_batch_tokens or tokens, math.inf
    if hardware.gpu_bytes is not None and token.key:
        keys = max(tokens, _GPU_KEYS * (hardware.gpu_bytes - weights.most) / (token.key + token.key_gradient))
    budget = Budget(tokens, config.scale.micro_batch_size if backbone.shares else 1, model.pair_cost, keys)
    lean = _lean_plans(model)
    return Memory(
        budget, weights, token, layers, config.scale.gradient_checkpointing, allowance, max(tight, allowance), lean
    )


def check_weights_fit(memory: Memory, hardware: Hardware) -> None:
    """With --activation-gib the user sets the allowance, and may know of memory that will be free by the first step."""
    if hardware.gpu_bytes is not None and memory.weights.state >= hardware.gpu_bytes and memory.allowance < 0:
        raise UserError(
            f"the weights and the optimiser need about {memory.weights.state / 2**30:.0f} GiB on each GPU, "
            "more than is free: use --sharding fsdp on more GPUs, or --lora-rank. --dry-run finds what fits."
        )


def _lean_plans(model: ValueModel) -> tuple[RecomputePlan, ...]:
    """None for a mixture of experts, whose router might choose otherwise when it runs again on a rounded input."""
    if not model.backbone.shares or expert_weights(model):
        return ()
    chunked, rounded = RecomputePlan(chunked=True), RecomputePlan(chunked=True, bf16_inputs=True)
    return (chunked, rounded) if model.compute_dtype == torch.bfloat16 else (chunked,)
