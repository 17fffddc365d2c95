"""The one place that knows a backbone: whether the tree serves it, its kinds of layer, its shapes and its costs."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from verifier.runtime.errors import UserError

PLAIN_FAMILIES = {"qwen2", "qwen3", "llama", "mistral"}
"""Their layers are as `NarrowLastLayer` has it, and attend once, as `KeptAttention` needs."""
DELTA_NET_FAMILIES = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"}
TREE_FAMILIES = PLAIN_FAMILIES | DELTA_NET_FAMILIES | {
    *("qwen2_moe", "qwen3_moe", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "ministral", "mixtral"),
    *("gemma", "gemma3_text", "gemma4_text", "gpt_oss", "deepseek_v3", "glm4", "glm4_moe", "phi", "phi3", "smollm3"),
    *("olmo", "olmo2", "olmo3", "olmoe", "granite", "cohere", "cohere2", "starcoder2", "gpt2", "gpt_neox"),
}  # fmt: skip
"""Tokens meet only in attention or a delta net, and see positions only through `position_ids`. No probe can show
that, since a threshold may lie at any length, so a family is added by reading it. The tests run each of them."""


class Attention(NamedTuple):
    """One layer's, as it called the kernel."""

    heads: int
    kv_heads: int
    dim: int
    window: int | None = None
    sinks: bool = False


@dataclass(frozen=True)
class Backbone:
    config: Any
    unshared_because: str | None
    """Why each roll-out must run by itself, through the backbone's own forward pass. None on the tree."""
    attention: dict[int, Attention]
    """By layer. From the config, until the start-up check has seen the real calls."""

    @classmethod
    def of(cls, config: Any, max_length: int | None) -> "Backbone":
        rope = _rope(config)
        switch = rope.get("original_max_position_embeddings", 0) if rope.get("rope_type") == "longrope" else math.inf
        because = None
        if getattr(config, "attn_logit_softcapping", None):
            because = "it caps its attention logits"
        elif config.model_type not in TREE_FAMILIES:
            because = "the prefix tree is not known to be exact for it"
        elif (max_length or 0) > switch:
            because = f"its rotary embedding changes past {switch} tokens (--max-length {switch} keeps the tree)"
        kinds = enumerate(_layer_kinds(config))
        return cls(config, because, {i: _attention(config, i) for i, kind in kinds if kind != "linear_attention"})

    @property
    def shares(self) -> bool:
        return self.unshared_because is None

    @property
    def plain(self) -> bool:
        return self.shares and self.config.model_type in PLAIN_FAMILIES

    @property
    def width(self) -> int:
        """Of the last hidden state."""
        return getattr(self.config, "word_embed_proj_dim", None) or self.config.hidden_size

    @property
    def windowed_layers(self) -> set[int]:
        return {i for i, kind in enumerate(_layer_kinds(self.config)) if kind == "sliding_attention"}

    @property
    def cache_shape(self) -> tuple[int, int] | None:
        """Layers, and the widest layer's numbers for a token's key. None where a prefix leaves more than those."""
        if not self.shares or self.config.model_type in DELTA_NET_FAMILIES:
            return None
        return max(self.attention) + 1, max(layer.kv_heads * layer.dim for layer in self.attention.values())

    def context_parallel_fault(self, ranks: int) -> str | None:
        """Why this many ranks cannot split a tree, if they cannot."""
        if ranks > 1 and not self.shares:
            return f"{self.config.model_type} does not run on the prefix tree, since {self.unshared_because}"
        heads = [layer.heads for layer in self.attention.values()]
        if self.config.model_type in DELTA_NET_FAMILIES:
            heads.append(self.config.linear_num_value_heads)
        if ranks > 1 and ranks > min(heads):
            return f"each rank needs a head of its own, and {self.config.model_type} has a layer with {min(heads)}"
        return None

    def pair_cost(self, active_weights: float) -> float:
        """The work of one query attending to one key, relative to a token's pass through the weights."""
        per_pair = sum(2 * layer.heads * layer.dim for layer in self.attention.values() if not layer.window)
        return per_pair / (active_weights or 12 * self.width**2 * max(1, len(self.attention)))

    def training_flops(self, active_weights: float, depths: np.ndarray) -> float:
        """The layers' matrices and attention, forward and backward, for tokens at these depths."""
        keys = {
            x.window: float(np.minimum(depths + 1, x.window or math.inf).sum()) for x in set(self.attention.values())
        }
        attention = sum(2 * layer.heads * layer.dim * keys[layer.window] for layer in self.attention.values())
        return 6 * (active_weights * len(depths) + attention)

    def kept_bytes(self, layer: Any, item: int) -> float:
        """What a layer keeps of one token for the backward pass, at `item` bytes a number.

        It is counted for the plain families. For others it follows from their matrices, and errs on the high side.
        """
        if self.plain:
            return self._plain_attention_bytes(layer, item) + self.mlp_bytes(layer, item)
        matrices = sum(sum(weight.shape) for weight in layer.parameters() if weight.ndim == 2)
        experts = self._experts_a_token * sum(sum(weight.shape[1:]) for weight in expert_weights(layer))
        norms = sum("Norm" in type(part).__name__ for part in layer.modules())  # Each keeps two tensors in fp32.
        kept = 1.5 * item * matrices + 8 * experts + 8 * self.width * max(2, norms)
        if net := getattr(layer, "linear_attn", None):  # in fp32: products within chunks, and each chunk's state
            keys, values = net.head_k_dim, net.head_v_dim
            kept += 4 * net.num_v_heads * (8 * 64 + 12 * (keys + values) + keys * values / 32)
        return kept

    def mlp_bytes(self, layer: Any, item: int) -> float:
        """The part of `kept_bytes` that is the MLP's: for a gated one, four wide tensors and two casts of the input."""
        linears = _linears(layer.mlp) if hasattr(layer, "mlp") else []
        wide = max((linear.in_features for linear in linears), default=0)
        return item * wide * (4 if len(linears) == 3 else 2) + 4 * self.width + item * _dora_numbers(linears)

    def _plain_attention_bytes(self, layer: Any, item: int) -> float:
        """With the layer's two norms. A norm keeps its input, and the normalised input too if its weight trains."""
        attention, trains = layer.self_attn, layer.input_layernorm.weight.requires_grad
        queries, keys = attention.q_proj.out_features, attention.k_proj.out_features
        norms = (4 + 8 * trains) * self.width + hasattr(attention, "q_norm") * (4 + item * trains) * (queries + keys)
        casts = 6 * self.width + hasattr(attention.o_proj, "lora_A") * item * queries
        return norms + casts + 2 * item * (queries + keys) + item * _dora_numbers(_linears(attention))

    @property
    def _experts_a_token(self) -> int:
        return getattr(self.config, "num_experts_per_tok", None) or getattr(self.config, "top_k_experts", None) or 1

    def active_weights(self, layers: nn.Module) -> float:
        """Those that one token passes through."""
        matrices = sum(weight.numel() for weight in layers.parameters() if weight.ndim == 2)
        return matrices + self._experts_a_token * sum(weight[0].numel() for weight in expert_weights(layers))


def expert_weights(module: nn.Module) -> list[nn.Parameter]:
    """Those that hold all of a layer's experts in one tensor."""
    return [weight for name, weight in module.named_parameters() if weight.ndim == 3 and "expert" in name]


def _linears(module: nn.Module) -> list[Any]:
    """Its own linear layers, with or without adapters."""
    return [part for part in module.children() if hasattr(part, "in_features")]


def _dora_numbers(linears: list[Any]) -> int:
    """DoRA keeps each layer's output, and its adapter's."""
    return sum(2 * linear.out_features for linear in linears if getattr(linear, "lora_magnitude_vector", None))


def keep_lowest_layers(config: Any, count: int) -> None:
    """Change `config` to that of its first `count` layers, which compute what they did."""
    if config.model_type not in TREE_FAMILIES - {"gemma4_text"}:  # Its layers are laid out from the top.
        raise UserError(f"--keep-layers is not known to leave the lower layers of {config.model_type} as they are")
    if count > (depth := config.num_hidden_layers):
        raise UserError(f"--keep-layers is {count}, and the backbone has {depth}")
    config.num_hidden_layers = count
    for name in ("layer_types", "mlp_layer_types", "no_rope_layers"):
        if each := vars(config).get(name):
            setattr(config, name, each[:count])


def length_limit(config: Any) -> tuple[float, str]:
    """The longest sequence that has one right result, on any path, and what sets that limit."""
    rope, trained = _rope(config), getattr(config, "max_position_embeddings", None)
    if trained and trained > 0 and not getattr(config, "rope_parameters", None):
        return trained, "its table of positions"
    if rope.get("rope_type") == "dynamic":
        return trained or 0, "a rotary embedding that changes with the longest sequence so far"
    return math.inf, "nothing"


def position_limit(config: Any) -> float:
    """The longest sequence that the backbone was made for. Past it the result is exact, but may be poor."""
    rope, limit = _rope(config), getattr(config, "max_position_embeddings", None) or 0
    if rope.get("rope_type") == "yarn":  # Qwen's cards have it switched on with the old limit left in the config.
        limit = max(limit, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", limit)))
    return limit if limit > 0 else math.inf


def default_length(config: Any) -> int:
    """For scoring: as long as stays exact, and on the tree if the family is."""
    rope = _rope(config)
    switch = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return int(min(16384, length_limit(config)[0], switch or math.inf))


def _rope(config: Any) -> dict[str, Any]:
    """The rotary settings. Of several, one for each kind of layer, any that depends on the length."""
    rope = getattr(config, "rope_parameters", None) or {}
    each = [value for value in rope.values() if isinstance(value, dict)] or [rope]
    return next((x for x in each if x.get("rope_type") in ("dynamic", "longrope")), each[0])


def _layer_kinds(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["full_attention"] * (getattr(config, "num_hidden_layers", 0) or 0)


def _attention(config: Any, index: int) -> Attention:
    sliding = _layer_kinds(config)[index] == "sliding_attention"
    window = getattr(config, "sliding_window", None) if sliding else None
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[index]
    heads, groups, dim = (getattr(config, x, None) for x in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    if not isinstance(heads, int) or not heads:  # It has none, or they differ by layer in a way of its own.
        return Attention(0, 0, 0)
    dim = dim if isinstance(dim, int) else config.hidden_size // heads
    return Attention(heads, groups if isinstance(groups, int) else heads, dim, window)
