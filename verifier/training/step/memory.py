"""How large a micro-batch is, and how many layers it recomputes, for the memory that the device has."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from verifier.data.batching.load_balance import Budget
from verifier.models.attention.gpu import flash_takes, has_flash_kernel
from verifier.models.tree import Tree
from verifier.models.value_model import ValueModel
from verifier.objectives.next_token import CHUNK
from verifier.runtime.errors import UserError
from verifier.runtime.ranks import Ranks
from verifier.training.config import TrainerConfig
from verifier.training.step.recompute import RecomputePlan

_CPU_ALLOWANCE, _CPU_TOKENS = 4 << 30, 8192
_GPU_SHARE, _GPU_TOKENS = 0.6, (4096, 65536)


class Hardware(NamedTuple):
    ranks: int
    gpu_bytes: float | None
    """Free on the fullest GPU. None on CPUs."""
    flash: bool

    @classmethod
    def of(cls, ranks: Ranks, dtype: torch.dtype) -> Self:
        free = min(ranks.share(torch.cuda.mem_get_info(ranks.device)[0])) if ranks.device.type == "cuda" else None
        return cls(ranks.size, free, has_flash_kernel(ranks.device, dtype))


@dataclass(frozen=True)
class Memory:
    """In bytes. The estimates err on the high side."""

    budget: Budget
    state: float
    """Weights, gradients and the optimiser's moments."""
    recomputes: bool
    allowance: float
    """For activations."""
    layers: int
    kept: float
    """What one layer keeps of one token for the backward pass, if it is not recomputed."""
    floor: float
    """What one token needs with every layer recomputed: each layer's input, and one layer at work."""
    attention: float
    """The part of `kept` that is attention's."""
    gathered: float
    """What one layer keeps of each key that the GPU kernel gathers."""

    def plan(self, tree: Tree) -> RecomputePlan:
        """Attention in as many layers as there is room for, and then whole layers."""
        if not self.recomputes:
            return RecomputePlan(self.layers, self.layers)
        spare = self.allowance - len(tree) * self.floor
        if spare <= 0 or math.isinf(self.kept):
            return RecomputePlan()
        attention = self._attention(tree)
        kept = (spare - self.layers * attention) // (len(tree) * (self.kept - self.attention))
        return RecomputePlan(int(max(0, min(self.layers, kept))), int(min(self.layers, spare // attention)))

    def activations(self, tree: Tree) -> float:
        """What a pass over `tree` holds at its peak, under its plan."""
        plan = self.plan(tree)
        kept = plan.layers * len(tree) * (self.kept - self.attention) if plan.layers else 0
        return len(tree) * self.floor + plan.attention * self._attention(tree) + kept

    def _attention(self, tree: Tree) -> float:
        return len(tree) * self.attention + (len(tree.varlen.key_index) * self.gathered if self.gathered else 0)


def estimate_memory(model: ValueModel, config: TrainerConfig, hardware: Hardware) -> Memory:
    """Call it before the model is sharded or moved."""
    backbone, item, layers = model.backbone, model.compute_dtype.itemsize, len(model.layers)
    kept = max((backbone.kept_bytes(layer, item) for layer in model.layers), default=16 * backbone.width)
    floor = 4 * backbone.width * layers + 3 * kept
    shapes = list(backbone.attention.values())
    flash = hardware.flash and backbone.shares and all(flash_takes(layer.dim) for layer in shapes)
    if not backbone.shares or not (flash or (hardware.gpu_bytes is None and not config.attention_dropout)):
        kept = math.inf  # Masked attention and unknown layers are not modelled, so every layer is recomputed.
    keys = 2 * item * max((layer.kv_heads * layer.dim for layer in shapes), default=0)  # and values
    attention = max(1, keys + 2 * item * max((layer.heads * layer.dim for layer in shapes), default=0))

    state = _state_bytes(model, config, hardware.ranks)
    allowance: float = _CPU_ALLOWANCE
    if config.activation_gib is not None:
        allowance = config.activation_gib * 2**30
    elif hardware.gpu_bytes is not None:
        allowance = _GPU_SHARE * (hardware.gpu_bytes - state)
        if allowance <= 0:
            raise UserError(
                f"the weights and the optimiser need about {state / 2**30:.0f} GiB on each GPU, more than is free: "
                "use --sharding fsdp on more GPUs, or --lora-rank"
            )

    tokens = _CPU_TOKENS
    if hardware.gpu_bytes is not None:  # As many as fit, since only roll-outs in one micro-batch share their prefix.
        each = floor + layers * (attention if config.gradient_checkpointing else kept)
        tokens = int(max(_GPU_TOKENS[0], min(_GPU_TOKENS[1], allowance / each)))
    budget = Budget(
        config.micro_batch_tokens or tokens, config.micro_batch_size if backbone.shares else 1, model.pair_cost
    )
    recomputes = config.gradient_checkpointing
    return Memory(budget, state, recomputes, allowance, layers, kept, floor, attention, flash * keys)


def _state_bytes(model: ValueModel, config: TrainerConfig, ranks: int) -> float:
    sizes = [(p.numel(), p.requires_grad) for p in model.parameters()]
    each = 20 if config.sharding == "ddp" and ranks > 1 else 16  # with gradient, moments and DDP's bucket
    state = sum(size * (each if trained else 4) for size, trained in sizes)
    if config.sharding == "fsdp":
        state //= ranks
    else:  # the weights again, cast for the matrix products
        state += model.compute_dtype.itemsize * sum(size for size, _ in sizes)
    if config.lm_loss_weight:  # Copies of the output layer and of its gradient, and one chunk's logits.
        state += model.config.vocab_size * (12 * model.backbone.width + 10 * CHUNK)
    return state
