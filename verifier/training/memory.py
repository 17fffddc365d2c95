"""How large a micro-batch is, and how many layers it recomputes, for the memory that the device has."""

import math
from dataclasses import dataclass

import torch

from verifier.models.attention_gpu import has_flash_kernel
from verifier.models.exactness import head_dim, kv_heads
from verifier.models.next_token import CHUNK
from verifier.models.tree import Tree
from verifier.models.value_model import RecomputePlan, ValueModel
from verifier.runtime.errors import UserError
from verifier.runtime.ranks import Ranks
from verifier.training.config import TrainConfig

_CPU_ALLOWANCE, _CPU_TOKENS = 4 << 30, 8192
_GPU_SHARE, _GPU_TOKENS = 0.6, (4096, 65536)


@dataclass(frozen=True)
class Memory:
    """In bytes. The estimates err on the high side."""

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

    def to_keep(self, tree: Tree) -> RecomputePlan:
        """Attention in as many layers as there is room for, and then whole layers."""
        spare = self.allowance - len(tree) * self.floor
        if spare <= 0 or math.isinf(self.kept):
            return RecomputePlan()
        attention = len(tree) * self.attention + (len(tree.varlen.key_index) * self.gathered if self.gathered else 0)
        whole = (spare - self.layers * attention) // (len(tree) * (self.kept - self.attention))
        return RecomputePlan(int(max(0, min(self.layers, whole))), int(min(self.layers, spare // attention)))


def estimate_memory(model: ValueModel, config: TrainConfig, ranks: Ranks) -> Memory:
    """Call it while the model is whole and on the CPU."""
    width, item, layers = model.config.hidden_size, model.compute_dtype.itemsize, len(model.layers)
    weights = list(model.layers[0].parameters()) if layers else []
    kept = 1.5 * item * sum(sum(weight.shape) for weight in weights if weight.ndim == 2) + 16 * width
    floor = 4 * width * layers + 3 * kept
    flash = has_flash_kernel(ranks.device, model.compute_dtype)
    linear = flash or (ranks.device.type == "cpu" and not config.attention_dropout)
    if not linear or any(weight.ndim > 2 for weight in weights):  # Masked attention and experts are not modelled.
        kept = float("inf")

    allowance: float = _CPU_ALLOWANCE
    if config.activation_gib is not None:
        allowance = config.activation_gib * 2**30
    elif ranks.device.type == "cuda":
        sizes = [(p.numel(), p.requires_grad) for p in model.parameters()]
        each = 20 if config.sharding == "ddp" and ranks.size > 1 else 16  # with gradient, moments and DDP's bucket
        state = sum(size * (each if trained else 4) for size, trained in sizes)
        state = state // ranks.size if config.sharding == "fsdp" else state + item * sum(size for size, _ in sizes)
        if config.lm_loss_weight:  # Copies of the output layer and of its gradient, and one chunk's logits.
            state += model.config.vocab_size * (12 * width + 10 * CHUNK)
        allowance = _GPU_SHARE * (min(ranks.share(torch.cuda.mem_get_info(ranks.device)[0])) - state)
        if allowance <= 0:
            raise UserError(
                f"the weights and the optimiser need about {state / 2**30:.0f} GiB on each GPU, more than is free: "
                "use --sharding fsdp on more GPUs, or --lora-rank"
            )
    each_head = 2 * item * head_dim(model.config)  # a query and an output, or a key and a value
    keys = each_head * kv_heads(model.config)
    return Memory(allowance, layers, kept, floor, each_head * model.config.num_attention_heads + keys, flash * keys)


def default_micro_batch_tokens(memory: Memory, config: TrainConfig, device: torch.device) -> int:
    """As many as fit, since only roll-outs in one micro-batch share their prefix."""
    if device.type == "cpu":
        return _CPU_TOKENS
    each = memory.floor + memory.layers * (memory.attention if config.gradient_checkpointing else memory.kept)
    return int(max(_GPU_TOKENS[0], min(_GPU_TOKENS[1], memory.allowance / each)))
