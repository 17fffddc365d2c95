"""Start-up checks that the prefix tree gives this backbone, on this device, the numbers of a plain forward pass."""

from typing import Any

import numpy as np
import torch

from verifier.models.attention import TREE_ATTENTION, reference_attention
from verifier.models.attention_gpu import varlen_attention
from verifier.models.tree import Tree
from verifier.runtime.errors import RunError, UserError


def forked_tree(device: torch.device, vocabulary: int, length: int = 3) -> Tree:
    """Four runs of `length` tokens: a trunk, two branches off its end, and an unrelated sequence."""
    tokens = np.random.default_rng(0).integers(vocabulary, size=4 * length)
    positions = np.tile(np.arange(length), 4) + np.repeat([0, 1, 1, 0], length) * length
    return Tree(tokens, positions, np.repeat([3, 2, 3, 4], length) * length, device)


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def kv_heads(config: Any) -> int:
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads


def exact_length(config: Any) -> tuple[float, str]:
    """The longest sequence that the tree serves exactly, and what sets that limit."""
    limits = [(float("inf"), "nothing")]
    layer_types = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    if getattr(config, "sliding_window", None) and "sliding_attention" in layer_types:
        limits.append((config.sliding_window, "its sliding window"))
    if getattr(config, "attention_chunk_size", None):
        limits.append((config.attention_chunk_size, "its chunked attention"))
    rope = getattr(config, "rope_parameters", None)
    trained = getattr(config, "max_position_embeddings", None)
    if trained and not rope:
        limits.append((trained, "its table of positions"))
    elif rope and rope.get("rope_type") in ("dynamic", "longrope"):
        original = rope.get("original_max_position_embeddings", trained)
        limits.append((original, "a rotary embedding that changes with the batch's longest sequence"))
    return min(limits)


def check_length(config: Any, max_length: int) -> None:
    limit, cause = exact_length(config)
    if max_length > limit:
        raise UserError(f"this backbone is exact up to {limit} tokens, because of {cause}: pass --max-length {limit}")


@torch.no_grad()
@torch.autocast("cpu", enabled=False)  # A caller may load a model inside autocast.
def check_backbone(backbone: Any) -> None:
    """Switch `backbone` to tree attention, after comparing it with the backbone's own on a tiny tree."""
    name = backbone.config.model_type
    layer_types = set(getattr(backbone.config, "layer_types", None) or [])
    if other := layer_types - {"full_attention", "sliding_attention", "chunked_attention"}:
        raise UserError(f"{name} has {', '.join(sorted(other))} layers, which a prefix tree cannot serve exactly")
    if getattr(backbone.config, "is_encoder_decoder", False):
        raise UserError(f"{name} is an encoder-decoder, and a value model needs a causal backbone")

    tree = forked_tree(backbone.device, backbone.config.vocab_size)
    tokens, positions = tree.to_device(tree.tokens), tree.to_device(tree.positions)
    path = tree.visible(0, len(tree))[8]  # the trunk and the second branch
    plain = backbone(input_ids=tokens[path][None], use_cache=False).last_hidden_state[0]
    if not plain.isfinite().all():
        raise UserError("the model's output is not finite: its weights hold NaN or infinity")
    refusal = f"{name} is not a plain causal backbone, so a prefix tree cannot serve it exactly"
    try:
        backbone.set_attn_implementation(TREE_ATTENTION)
        output = backbone(input_ids=tokens[None], position_ids=positions[None], use_cache=False, tree=tree)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{refusal}: {error}") from error
    error_on_tree = _error(output.last_hidden_state[0, path], plain)
    if backbone.config._attn_implementation != TREE_ATTENTION or not error_on_tree < 1e-4:
        raise UserError(refusal)


@torch.inference_mode(False)  # A caller may load a model inside that mode.
def check_flash_kernel(config: Any, device: torch.device) -> None:
    """Hold the GPU kernel's output and gradients to the reference, at this backbone's head shape."""
    heads, groups, dim = config.num_attention_heads, kv_heads(config), head_dim(config)
    tree = forked_tree(device, vocabulary=1, length=75)
    generator = torch.Generator(device).manual_seed(0)
    *qkv, grad = (
        torch.randn(1, n, len(tree), dim, device=device, generator=generator) for n in (heads, groups, groups, heads)
    )
    results = []
    for attend, dtype in ((varlen_attention, torch.bfloat16), (reference_attention, torch.float32)):
        q, k, v = (x.detach().to(dtype).requires_grad_() for x in qkv)
        with torch.enable_grad():
            out = attend(q, k, v, tree, dim**-0.5)
        results.append([out.detach(), *torch.autograd.grad(out, (q, k, v), grad.to(dtype))])
    errors = [_error(fast, exact) for fast, exact in zip(*results, strict=True)]
    if not all(error < 0.03 for error in errors):
        raise RunError(
            f"the flash attention kernel is off by {max(errors):.0%} from the reference on this GPU. "
            "Reinstall or remove flash-attn, or pass --precision fp32."
        )


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected).norm() / expected.norm().clamp_min(1e-30))
