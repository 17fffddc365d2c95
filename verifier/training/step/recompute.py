"""Gradient checkpointing, as a wrapper around each layer that follows the batch's plan."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from verifier.models.attention.dispatch import KeptAttention
from verifier.models.value_model import ValueModel


class RecomputePlan(NamedTuple):
    """How many of the last layers keep something for the backward pass. The others keep only their input."""

    layers: int = 0
    """All their activations."""
    attention: int = 0
    """Their attention's, which saves the most work for each byte."""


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
        return checkpoint(self.wrapped, *args, use_reentrant=False, **kwargs)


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
