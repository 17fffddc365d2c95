"""Gradient checkpointing, as a wrapper around each layer that follows the batch's plan."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from verifier.models.attention.dispatch import KeptAttention
from verifier.models.split import even_slices
from verifier.models.value_model import ValueModel

CHUNKS = 8


class RecomputePlan(NamedTuple):
    """How many of the last layers keep something for the backward pass. The others keep only their input."""

    layers: int = 0
    """All their activations."""
    attention: int = 0
    """Their attention's, which saves the most work for each byte."""
    chunked: bool = False
    """The MLPs and the head hold the activations of one chunk of the tokens at a time, and run once more for it."""
    bf16_inputs: bool = False
    """A layer's input is kept in bf16. The forward pass is unchanged, and the gradient changes by rounding."""


class Recomputed(nn.Module):
    """Takes the plan from the keyword `recompute`, which the backbone hands on to its layers."""

    def __init__(self, layer: nn.Module, above: int, attends_once: bool) -> None:
        super().__init__()
        self.wrapped, self.above, self.attends_once = layer, above, attends_once

    def __getattr__(self, name: str) -> Any:
        """Backbones read their layers' attributes."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__"):
                raise
            return getattr(super().__getattr__("wrapped"), name)

    def forward(self, *args: Any, recompute: RecomputePlan | None = None, **kwargs: Any) -> Any:
        plan = recompute or RecomputePlan()
        if self.attends_once:
            kwargs["kept_attention"] = KeptAttention(
                torch.is_grad_enabled() and plan.layers <= self.above < plan.attention
            )
        if self.above < plan.layers or not torch.is_grad_enabled():
            return self.wrapped(*args, **kwargs)
        with _saved_in_bf16(args[0].shape) if plan.bf16_inputs else nullcontext():
            return checkpoint(self._chunked if plan.chunked else self.wrapped, *args, use_reentrant=False, **kwargs)

    def _chunked(self, *args: Any, **kwargs: Any) -> Any:
        mlp: Any = self.wrapped.mlp
        mlp.forward = partial(in_chunks, lambda part, _rows: type(mlp).forward(mlp, part))
        try:
            return self.wrapped(*args, **kwargs)
        finally:
            del mlp.forward


@torch.compiler.disable
def in_chunks(function: Callable[[Tensor, slice], Tensor], x: Tensor) -> Tensor:
    """`function(x[..., rows, :], rows)` for each chunk of the tokens, which the backward pass recomputes in turn."""
    chunks = even_slices(x.shape[-2], CHUNKS)
    parts = x.split([rows.stop - rows.start for rows in chunks], dim=-2)
    outputs = [checkpoint(function, part, rows, use_reentrant=False) for part, rows in zip(parts, chunks, strict=True)]
    return torch.cat(outputs, dim=-2)


def _saved_in_bf16(shape: torch.Size) -> torch.autograd.graph.saved_tensors_hooks:
    """Around a checkpoint, these hooks see only its inputs. The one of this shape is the residual stream."""

    def pack(x: Tensor) -> tuple[Tensor, torch.dtype]:
        return x.detach().to(torch.bfloat16 if x.shape == shape else x.dtype), x.dtype

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1]))


def wrap_layers(model: ValueModel, recompute: bool = True) -> None:
    """An unshared backbone may hand its layers no plan, so it does its own checkpointing, of every layer."""
    if not model.backbone.shares:
        if recompute and model.model.supports_gradient_checkpointing and len(model.layers):
            renamed = getattr(model.model, "activation_checkpointing_enable", None)  # within transformers 5
            (renamed or model.model.gradient_checkpointing_enable)({"use_reentrant": False})
        return
    layers = model.layers
    for index, layer in enumerate(layers):
        layers[index] = Recomputed(layer, len(layers) - 1 - index, model.backbone.plain)


def compile_layers(model: ValueModel) -> None:
    """Compile inside the wrappers, so that neither recomputation nor sharding is part of a graph."""
    torch._dynamo.config.optimize_ddp = False  # With a graph for each layer, DDP overlaps its syncs already.
    # Frozen, recomputed and last layers each need graphs of their own, and all count against one limit.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    for layer in model.layers:
        (layer.wrapped if isinstance(layer, Recomputed) else layer).compile(dynamic=True)


def unwrapped_name(name: str) -> str:
    """A parameter's name as checkpoints have it."""
    return name.replace(".wrapped.", ".")
