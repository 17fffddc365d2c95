"""Start-up checks that the prefix tree gives this backbone, on this device, the numbers of a plain forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verifier.models.attention.dispatch import TREE_ATTENTION, reference_attention
from verifier.models.attention.kernels import AttentionKernel
from verifier.models.backbone import Attention, Backbone, length_limit
from verifier.models.delta_net import Kernel, TreeDeltaNet, delta_rule, reference_kernel, torch_kernels
from verifier.models.tree import Tree
from verifier.runtime.errors import RunError, UserError


def forked_tree(device: torch.device, vocabulary: int, length: int = 3) -> Tree:
    """Four runs of `length` tokens: a trunk, two branches off its end, and an unrelated sequence."""
    tokens = np.random.default_rng(0).integers(vocabulary, size=4 * length)
    positions = np.tile(np.arange(length), 4) + np.repeat([0, 1, 1, 0], length) * length
    return Tree(tokens, positions, np.repeat([3, 2, 3, 4], length) * length, device)


def check_length(config: Any, max_length: int) -> None:
    limit, cause = length_limit(config)
    if max_length > limit:
        raise UserError(f"this backbone is exact up to {limit} tokens, because of {cause}: pass --max-length {limit}")


@torch.no_grad()
@torch.autocast("cpu", enabled=False)  # A caller may load a model inside autocast.
def choose_path(module: Any, backbone: Backbone) -> Backbone:
    """Put `module` on the tree if its family is known to allow that, and this installation gives its own numbers."""
    tree = forked_tree(module.device, module.config.vocab_size, length=5)
    path = tree.visible(0, len(tree))[14]  # the trunk and the second branch
    ids = tree.to_device(tree.tokens)[path]
    with torch_kernels(module):
        plain, start = (module(input_ids=part[None], use_cache=False)[0][0] for part in (ids, ids[:5]))
    if not plain.isfinite().all():
        raise UserError("the model's output is not finite: its weights hold NaN or infinity")
    if not _error(plain[:5], start) < 1e-3:
        raise UserError(f"{module.config.model_type} reads later tokens, and a value model needs a causal backbone")
    if not backbone.shares:
        return backbone

    stock_attention, seen = module.config._attn_implementation, dict[int, Attention]()
    nets = {layer: layer.linear_attn for layer in module.modules() if hasattr(layer, "linear_attn")}
    try:
        module.set_attn_implementation(TREE_ATTENTION)
        for layer, net in nets.items():
            layer.linear_attn = TreeDeltaNet(net)
        inputs = {"input_ids": tree.to_device(tree.tokens)[None], "position_ids": tree.to_device(tree.positions)[None]}
        error = _error(module(**inputs, use_cache=False, tree=tree, seen=seen)[0][0, path], plain)
        fault = None if error < 1e-4 else f"the prefix tree is off by {error:.0e} from its own forward pass"
    except (TypeError, ValueError, RuntimeError, AttributeError) as failure:
        fault = f"the prefix tree fails on it ({failure})"
    # No short probe reaches a window, so see that each layer that has one says so to the kernel.
    windowed = {index for index, layer in seen.items() if layer.window}
    if not fault and (seen.keys() != backbone.attention.keys() or backbone.windowed_layers - windowed):
        fault = "its layers do not attend as its config says"
    if not fault:
        return replace(backbone, attention=seen)
    module.set_attn_implementation(stock_attention)
    for layer, net in nets.items():
        layer.linear_attn = net
    return replace(backbone, unshared_because=fault)


def check_attention_kernel(
    kernel: AttentionKernel, layer: Attention, device: torch.device, backward: bool = True
) -> None:
    """Hold a GPU kernel to the reference at this layer's head shape, with a window that the probe passes."""
    tree, window = forked_tree(device, vocabulary=1, length=75), layer.window and 40
    shapes = [(1, heads, len(tree), layer.dim) for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]

    def through(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda q, k, v, sinks=None: attend(q, k, v, tree, layer.dim**-0.5, 0.0, window, sinks)

    shapes += [(layer.heads,)] * layer.sinks  # type: ignore[list-item]
    advice = "Choose another --attention-kernel"
    _compare(
        f"{kernel.name} attention", advice, through(kernel), through(reference_attention), shapes, device, backward
    )


def check_delta_kernel(net: TreeDeltaNet, kernel: Kernel, device: torch.device, backward: bool = True) -> None:
    """The same for the delta rule, on chains that are longer than a chunk and whose state decays slowly."""
    tree = forked_tree(device, vocabulary=1, length=75)
    each = len(tree), net.num_v_heads
    shapes = [(*each, net.head_k_dim), (*each, net.head_k_dim), (*each, net.head_v_dim), each, each]

    def through(kernel: Kernel) -> Callable[..., Tensor]:
        return lambda q, k, v, a, b: delta_rule(q, k, v, -a.float().sigmoid() / 50, b.sigmoid(), tree, kernel)

    advice = "Upgrade flash-linear-attention and Triton (to 3.7.1 or later on Hopper), or remove the former"
    _compare("delta rule", advice, through(kernel), through(reference_kernel), shapes, device, backward)


@torch.inference_mode(False)  # A caller may load a model inside that mode.
def _compare(
    name: str,
    advice: str,
    fast: Callable[..., Tensor],
    exact: Callable[..., Tensor],
    shapes: Sequence[Any],
    device: torch.device,
    backward: bool,
) -> None:
    """The output of `fast` in bf16, and with `backward` its gradients, against those of `exact` in fp32."""
    generator = torch.Generator(device).manual_seed(0)
    inputs = [torch.randn(shape, device=device, generator=generator) for shape in shapes]

    def results(function: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        operands = [x.detach().to(dtype).requires_grad_(backward) for x in inputs]
        with torch.enable_grad():
            out = function(*operands)
        grad = torch.randn(out.shape, device=device, generator=generator.manual_seed(1))
        return [out.detach(), *(torch.autograd.grad(out, operands, grad.to(dtype)) if backward else ())]

    try:
        found = results(fast, torch.bfloat16)
    except RuntimeError as error:
        raise RunError(f"the {name} kernel fails on this GPU: {error}\n{advice}, or pass --precision fp32.") from error
    errors = [_error(*pair) for pair in zip(found, results(exact, torch.float32), strict=True)]
    if not all(error < 0.03 for error in errors):
        raise RunError(
            f"the {name} kernel is off by {max(errors):.0%} from the reference on this GPU. "
            f"{advice}, or pass --precision fp32."
        )


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected).norm() / expected.norm().clamp_min(1e-30))
