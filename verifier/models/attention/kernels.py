"""The GPU attention kernels that --attention-kernel chooses from, behind one call, and what each can do."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from verifier.models.attention.flex import flex_tree_attention
from verifier.models.attention.gpu import flash_attn_2, flash_attn_4, flash_takes, varlen_attention
from verifier.models.backbone import Attention
from verifier.models.tree import Tree
from verifier.runtime.errors import UserError
from verifier.runtime.hardware import capability


@dataclass(frozen=True)
class AttentionKernel:
    name: str
    attend: Callable[..., Tensor]
    """Takes q, k, v, the tree and the scale, and by keyword each of its features that a layer uses."""
    features: tuple[str, ...]
    module: str | None = None
    """Where its package has `flash_attn_varlen_func`. The extra that installs it has the kernel's name."""
    capability: tuple[int, int] = (8, 0)
    least_dim: int = 8

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        tree: Tree,
        scale: float,
        dropout: float = 0.0,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        options = {"dropout": dropout or None, "window": window, "sinks": sinks}
        used = {feature: value for feature, value in options.items() if value is not None}
        self._require_features(*used)
        return self.attend(q, k, v, tree, scale, **used)

    def require(self, layer: Attention, dropout: float, device: torch.device, dtype: torch.dtype) -> None:
        """Refuse, with the reason, unless this kernel can serve this layer here."""
        needs = {"dropout": dropout, "window": layer.window, "sinks": layer.sinks}
        self._require_features(*(feature for feature, needed in needs.items() if needed))
        if layer.dim < self.least_dim or not flash_takes(layer.dim):
            raise self.refusal(
                f"needs a head size that is a multiple of 8 from {self.least_dim} to 256, not {layer.dim}"
            )
        if self.module:
            try:
                importlib.import_module(self.module).flash_attn_varlen_func  # noqa: B018
            except (ImportError, AttributeError, OSError) as error:
                raise self.refusal(f"needs the extra value-verifier[{self.name}] ({error})") from error
        if dtype != torch.bfloat16 or capability(device) < self.capability:
            raise self.refusal(f"needs bf16 on a GPU of compute capability {self.capability[0]}.0 or more")

    def refusal(self, reason: str) -> UserError:
        return UserError(f"--attention-kernel {self.name} {reason}")

    def _require_features(self, *features: str) -> None:
        if lacking := [feature for feature in features if feature not in self.features]:
            raise self.refusal(f"has no attention {' or '.join(lacking)}, which this model uses: choose auto")


KERNELS = {
    kernel.name: kernel
    for kernel in (
        AttentionKernel("auto", varlen_attention, ("window", "dropout", "sinks")),
        AttentionKernel("flash-attn", flash_attn_2, ("window", "dropout"), "flash_attn"),
        AttentionKernel("flash-attn-4", flash_attn_4, ("window",), "flash_attn.cute", capability=(9, 0)),
        AttentionKernel("flex", flex_tree_attention, ("window",), least_dim=16),
    )
}
