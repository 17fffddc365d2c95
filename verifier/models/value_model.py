"""The value model: a causal backbone and a small head, run on a prefix tree."""

from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from verifier.models.attention.kernel_names import KernelName
from verifier.models.attention.kernels import KERNELS
from verifier.models.backbone import Backbone, expert_weights
from verifier.models.delta_net import TreeDeltaNet, fla_kernel
from verifier.models.exactness import check_attention_kernel, check_delta_kernel
from verifier.models.experts import autocast_experts
from verifier.models.head_record import HeadRecord
from verifier.models.heads import Head
from verifier.models.tree import Tree
from verifier.runtime.allocator import keep_few_kernels
from verifier.runtime.console import warn_once
from verifier.runtime.errors import UserError
from verifier.runtime.hardware import has_bf16, is_gpu


class ValueModel(nn.Module):
    """The attribute names `model` and `score` make the paper's weight names."""

    def __init__(self, module: Any, backbone: Backbone, head: Head) -> None:
        super().__init__()
        width = backbone.width
        self.model, self.backbone = module, backbone
        self.head_design, self.score = head, head.build(width)
        self.record = HeadRecord("none")
        self.config = module.config
        self.num_labels = head.labels
        self.compute_dtype = torch.float32
        self.attention_kernel: KernelName = "auto"
        self.lm_head: nn.Linear | None = None
        """Only for the next-token loss, and only where the input embedding does not serve as the output's."""
        self._layers_name = next((name for name, part in module.named_modules() if _holds_layers(part)), None)
        autocast_experts(module)
        if self.backbone.plain:
            self.layers[-1] = NarrowLastLayer(self.layers[-1])
        self.eval()

    def forward(self, tree: Tree, read: np.ndarray) -> Tensor:
        """[len(read), labels] in fp32: the logits at the active tokens whose indices are in `read`."""
        return self.head(self.hidden_states(tree, read))

    def hidden_states(self, tree: Tree, read: np.ndarray, **to_layers: Any) -> Tensor:
        """[len(read), width]. `tree` must have been packed with `share=self.backbone.shares`.

        Of a split tree, a rank reads only tokens that it holds.
        """
        if not self.backbone.shares:
            return self._unshared(tree, read)
        rows = tree.split.rows
        tokens, positions = (tree.to_device(x[tree.active][rows]) for x in (tree.tokens, tree.positions))
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "use_cache": False, "tree": tree}
        last = tree
        if self.backbone.plain and tree.split.context.size == 1:  # Split, all would wait for the rank that reads most.
            last = tree.narrowed(read)
            inputs |= {"last_tree": last, "last_rows": tree.to_device(tree.rows[:-1][last.active])}
        with self._autocast(tree.device):
            states = self.model(**inputs, **to_layers, attention_kernel=self.attention_kernel).last_hidden_state[0]
        return states.index_select(0, tree.to_device(last.rows[read] - rows.start))

    def _unshared(self, tree: Tree, read: np.ndarray) -> Tensor:
        """Each sequence by itself, through the backbone's own forward pass."""
        wanted, order = np.unique(read, return_inverse=True)
        parts = []
        for start, stop in tree.segments:
            with self._autocast(tree.device):
                states = self.model(input_ids=tree.to_device(tree.tokens[start:stop])[None], use_cache=False)[0][0]
            parts.append(states[tree.to_device(wanted[(start <= wanted) & (wanted < stop)] - start)])
        return torch.cat(parts).index_select(0, tree.to_device(order))

    def head(self, hidden: Tensor) -> Tensor:
        last = self.score
        if self.head_design.kind == "mlp":
            with self._autocast(hidden.device):
                hidden, last = self.score[1](self.score[0](hidden)), self.score[2]
        with torch.autocast(hidden.device.type, enabled=False):
            return last(hidden.float())  # In bf16, logits would tie where the values differ.

    def as_logits(self, output: Tensor) -> Tensor:
        """The head's output as logits, whatever scale it learnt."""
        if self.record.scale == "logit":
            return output
        return output.double().logit(eps=1e-12).where(output.isfinite(), torch.nan)

    @property
    def layers(self) -> nn.ModuleList:
        return self.model.get_submodule(self._layers_name) if self._layers_name else nn.ModuleList()

    def set_precision(
        self,
        precision: Literal["auto", "fp32", "bf16"],
        device: torch.device,
        attention_kernel: KernelName = "auto",
        backward: bool = False,
    ) -> None:
        """Choose what the matrix products run in, and the GPU's attention kernel. The weights stay in fp32.

        A GPU's kernels are held to their references, and with `backward` their gradients are too.
        """
        bf16 = precision == "bf16" or (precision == "auto" and _bf16_is_fast(device, self.backbone.width))
        self.compute_dtype = torch.bfloat16 if bf16 else torch.float32
        if bf16 and device.type == "cpu":
            keep_few_kernels()
        if attention_kernel != "auto" or is_gpu(device):
            self._check_attention(attention_kernel, device, backward)
        self.attention_kernel = attention_kernel
        net = next((part for part in self.modules() if isinstance(part, TreeDeltaNet)), None)
        if net and bf16 and is_gpu(device) and (kernel := fla_kernel()):
            check_delta_kernel(net, kernel, device, backward)

    def _check_attention(self, name: KernelName, device: torch.device, backward: bool) -> None:
        """Only auto may fall back: a kernel that was asked for serves every layer, or is refused."""
        kernel, dropout = KERNELS[name], getattr(self.config, "attention_dropout", 0.0)
        if name != "auto" and not self.backbone.shares:
            raise kernel.refusal("needs a backbone that runs on the prefix tree")
        for layer in set(self.backbone.attention.values()) if self.backbone.shares else ():
            try:
                kernel.require(layer, dropout, device, self.compute_dtype)
            except UserError as reason:
                if name != "auto":
                    raise
                warn_once(f"using the slower masked attention, as the flash kernel of {reason}")
            else:
                check_attention_kernel(kernel, layer, device, backward)

    @property
    def pair_cost(self) -> float:
        return self.backbone.pair_cost(self.backbone.active_weights(self.layers))

    def training_flops(self, depths: np.ndarray) -> float:
        return self.backbone.training_flops(self._active_weights, depths)

    @cached_property
    def _active_weights(self) -> float:
        """Counted once, as a dry run asks for every pass."""
        return self.backbone.active_weights(self.layers)

    def freeze(self) -> Self:
        """For inference: hold the backbone's matrices in the compute dtype, which saves casting them in each pass."""
        if self.backbone.shares:  # Others may use them outside autocast.
            linears = [part for part in self.model.modules() if isinstance(part, nn.Linear)]
            for weight in [*expert_weights(self.model), *nn.ModuleList(linears).parameters()]:
                weight.data = weight.data.to(self.compute_dtype)
        return self.eval().requires_grad_(False)

    def _autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.compute_dtype == torch.bfloat16)


class NarrowLastLayer(nn.Module):
    """The last layer's output only at the tokens that are read. The others just give their keys and values.

    Without `last_rows` it runs at every token.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.self_attn, self.mlp = layer.self_attn, layer.mlp
        self.input_layernorm, self.post_attention_layernorm = layer.input_layernorm, layer.post_attention_layernorm

    def forward(
        self, hidden: Tensor, *, position_embeddings: Any, tree: Tree, last_rows: Tensor | None = None, **extras: Any
    ) -> Tensor:
        attended, _weights = self.self_attn(
            hidden_states=self.input_layernorm(hidden),
            position_embeddings=position_embeddings,
            attention_mask=None,
            tree=extras.get("last_tree", tree),
            query_rows=last_rows,
            kept_attention=extras.get("kept_attention"),
            attention_kernel=extras["attention_kernel"],
        )
        if last_rows is not None:
            hidden, attended = hidden.index_select(1, last_rows), attended.index_select(1, last_rows)
        hidden = hidden + attended
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


def _holds_layers(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList) and any(isinstance(x, GradientCheckpointingLayer) for x in module)


def _bf16_is_fast(device: torch.device, width: int) -> bool:
    """In a narrow model on a CPU, the casts cost what the products gain."""
    return has_bf16(device) and (is_gpu(device) or width >= 512)
