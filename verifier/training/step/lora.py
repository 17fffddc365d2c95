"""LoRA and DoRA through peft, and their merge into ordinary weights."""

from typing import Any

import torch
from torch import Tensor, nn

from verifier.models.backbone import expert_weights
from verifier.models.io.mapped import HALVES, swapped
from verifier.models.value_model import ValueModel
from verifier.runtime.console import log


def add_adapters(model: ValueModel, rank: int, dora: bool) -> None:
    """Adapt each linear layer of the backbone and freeze the rest of it. With alpha = rank the scale is 1."""
    from peft import LoraConfig, inject_adapter_in_model

    targets = {name: module for name, module in model.model.named_modules() if isinstance(module, nn.Linear)}
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=list(targets), use_dora=dora)
    # peft would round the adapters of a weight that is still in its file's bf16, so it sees a stand-in of no size.
    halves: dict[str, Any] = {name: layer.weight for name, layer in targets.items() if layer.weight.dtype in HALVES}
    with swapped(list(halves.values()), lambda weight: torch.ones(()).expand(weight.shape)):
        inject_adapter_in_model(config, model.model)
    for name, weight in halves.items() if dora else ():
        magnitude = model.model.get_parameter(f"{name}.lora_magnitude_vector.default.weight")
        magnitude.data = weight.data.float().norm(dim=1)
    if experts := sum(weight.numel() for weight in expert_weights(model.model)):
        log.warning(f"LoRA does not reach the experts or their router: the experts' {experts:,} weights stay frozen")
    if model.lm_head:
        model.lm_head.requires_grad_(False)


def merged(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict with any adapters folded in.

    peft merges in place, and undoing that rounds the frozen weights: a run would then depend on when it saved.
    """
    plain = {}
    for name, weight in weights.items():
        if name.endswith(".base_layer.weight"):
            layer = name.removesuffix(".base_layer.weight")
            weight = weight + weights[f"{layer}.lora_B.default.weight"] @ weights[f"{layer}.lora_A.default.weight"]
            if (magnitude := weights.get(f"{layer}.lora_magnitude_vector.default.weight")) is not None:
                weight = weight * (magnitude / weight.norm(dim=1))[:, None]
        if ".lora_" not in name:
            plain[name.replace(".base_layer.", ".")] = weight
    return plain
