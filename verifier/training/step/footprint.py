"""The bytes that a rank holds for the weights, and for each token. `memory.py` adds them up."""

from typing import NamedTuple, Self

from torch import nn

from verifier.models.backbone import Attention
from verifier.models.split import Heads
from verifier.models.value_model import ValueModel
from verifier.objectives.next_token import CHUNK
from verifier.training.config import TrainerConfig


class WeightBytes(NamedTuple):
    state: float
    """Weights, gradients and the optimiser's moments."""
    at_head: float
    in_layer: float
    at_embedding: float
    """Copies of weights and of their gradients, at three moments of the backward pass."""
    kept_layer: float
    """The copies that a layer keeps if it is not recomputed."""

    @property
    def most(self) -> float:
        return self.state + max(self.at_head, self.in_layer, self.at_embedding)

    @classmethod
    def of(cls, model: ValueModel, config: TrainerConfig, ranks: int) -> Self:
        item = model.compute_dtype.itemsize
        total, trained = _count(model), _count(model, only_trained=True)
        layer = max(map(_count, model.layers), default=0)
        layer_gradient = max((_count(x, only_trained=True) for x in model.layers), default=0)
        outside = total - _count(model.layers)  # the embedding, the head and any output layer
        outside_gradient = trained - _count(model.layers, only_trained=True)

        next_token = output_gradient = 0
        if config.loss.lm_loss_weight:  # The output layer's cast and its gradient's parts, and one chunk's logits.
            output_layer = model.config.vocab_size * model.backbone.width
            output_gradient = 0 if config.model.lora_rank else 4 * output_layer
            next_token = item * output_layer + output_gradient + 10 * CHUNK * model.config.vocab_size

        state = 4 * total + 12 * trained
        if config.scale.sharding == "fsdp" and ranks > 1:
            # What is outside the layers is gathered in fp32, through a buffer of its size. So is each gradient
            # scattered. Two layers are gathered at a time, and one has a gradient while the last one's is sent.
            in_layer = 4 * outside + output_gradient + 2 * item * layer + (item + 4) * layer_gradient
            at_embedding = 8 * outside + 4 * layer_gradient
            return cls(state / ranks, 4 * outside + max(next_token, 4 * outside), in_layer, at_embedding, 0)
        buckets = 4 * trained if ranks > 1 else 0
        cast = 2 if item == 2 else 0
        cache = cast * (trained - outside_gradient)  # Autocast holds these until the forward pass ends.
        in_layer = cast * layer + item * layer_gradient
        return cls(state + buckets, max(cache, next_token), in_layer, 4 * outside_gradient, cast * layer)


class TokenBytes(NamedTuple):
    """For each token that a rank holds, unless a field says otherwise."""

    stream: float
    """The residual stream, in fp32."""
    layer: float
    """What one layer keeps for its backward pass, beside its input."""
    attention: float
    mlp: float
    """Two parts of that."""
    head: float
    """For each token that is read."""
    key: float
    key_gradient: float
    """For each key that the GPU kernel is given: what a layer keeps of it, and what its backward pass adds."""
    mask: float
    """For each pair of a rank's tokens, where no fused kernel serves. Every rank has the whole tree's mask."""
    modelled: bool
    """False for masked attention and unknown layers, whose memory is only partly known. All layers are recomputed."""

    @classmethod
    def of(cls, model: ValueModel, config: TrainerConfig, flash: bool, fused: bool) -> Self:
        backbone, item, ranks = model.backbone, model.compute_dtype.itemsize, config.scale.context_parallel
        layer = max((backbone.kept_bytes(x, item) for x in model.layers), default=16 * backbone.width)
        mlp = min((backbone.mlp_bytes(x, item) for x in model.layers), default=0)
        shape = max(backbone.attention.values(), key=lambda x: x.heads * x.dim, default=Attention(0, 0, 0))
        unsplit = 2 * item * shape.dim * (shape.heads + shape.kv_heads)  # queries and outputs, keys and values

        heads, kv_heads = _most_heads(shape, ranks)
        attention = 2 * item * shape.dim * (heads + kv_heads) * ranks
        if ranks > 1:  # The output stands twice, by heads and by tokens.
            attention += item * shape.dim * shape.heads
        key = flash * 2 * item * shape.dim * kv_heads
        # FlashAttention-2 makes the gradients of keys and values for each query head, before it adds them up.
        key_gradient = key + flash * 2 * item * shape.dim * heads * (heads > kv_heads)
        stream, head = 4 * backbone.width, 16 * backbone.width
        mask = (1 + item) * ranks**2 if backbone.shares and not fused else 0  # as booleans, and as the kernel's bias
        return cls(stream, layer - unsplit + attention, max(1, attention), mlp, head, key, key_gradient, mask, fused)


def _most_heads(layer: Attention, ranks: int) -> tuple[int, int]:
    """The query heads and the key heads that the kernel gets on the fullest rank."""
    if ranks == 1:
        return layer.heads, layer.kv_heads
    dealt = Heads.deal(layer.heads, layer.kv_heads, ranks)
    uses = [dealt.uses(rank) for rank in range(ranks)]
    return max(map(sum, uses)), max(len(x) if len(set(x)) == 1 else sum(x) for x in uses)


def _count(module: nn.Module, only_trained: bool = False) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad or not only_trained)
