"""A mixture's experts under autocast, which does not reach torch's grouped matrix product.

In fp32 that product also misses the GPU's fused kernel, and then waits for the device and runs each expert apart.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

_NAME = "autocast_grouped_mm"


def autocast_experts(module: Any) -> None:
    """Experts that transformers runs one by one stay as they are: autocast reaches those."""
    if getattr(module.config, "_experts_implementation", None) in ("auto", "grouped_mm"):
        module.config._experts_implementation = _NAME


class _Cast:
    """The experts, with their matrices in `dtype`."""

    def __init__(self, experts: nn.Module, dtype: torch.dtype) -> None:
        self._experts, self._dtype = experts, dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._experts, name)
        return value.to(self._dtype) if isinstance(value, Tensor) and value.ndim == 3 else value


def _forward(experts: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if torch.is_autocast_enabled(hidden.device.type):
        experts = _Cast(experts, torch.get_autocast_dtype(hidden.device.type))
    return grouped_mm_experts_forward(experts, hidden, *args, **kwargs)


ExpertsInterface.register(_NAME, _forward)
