"""The value model: a causal backbone and the paper's head, run on a prefix tree."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from verifier.models.attention import KeptAttention
from verifier.models.attention_gpu import has_flash_kernel
from verifier.models.exactness import check_backbone, check_flash_kernel, head_dim
from verifier.models.next_token import NextTokens, next_token_loss
from verifier.models.tree import Tree
from verifier.runtime.console import log

DROPOUT_MASKS = 65521
_PRE_NORM_FAMILIES = ("qwen2", "qwen3", "llama", "mistral")
"""Their layers are as `_narrow_last_layer` has it, and attend once, as `KeptAttention` needs."""


class Output(NamedTuple):
    logits: Tensor
    """[len(read), labels] in fp32."""
    next_token_loss: Tensor


class RecomputePlan(NamedTuple):
    """Under `checkpoint_layers`, how many of the last layers keep something for the backward pass all the same."""

    layers: int = 0
    """All their activations."""
    attention: int = 0
    """Their attention's, which saves the most work for each byte."""


class ValueModel(nn.Module):
    """The attribute names `model` and `score` make the paper's weight names."""

    def __init__(self, backbone: Any, num_labels: int) -> None:
        super().__init__()
        check_backbone(backbone.eval())
        width = backbone.config.hidden_size
        self.model = backbone
        self.score = nn.Sequential(nn.Linear(width, width, bias=False), nn.ReLU(), nn.Linear(width, num_labels, False))
        for weight in self.score.parameters():
            nn.init.normal_(weight, std=0.02)
        self.config = backbone.config
        self.num_labels = num_labels
        self.compute_dtype = torch.float32
        self.lm_head: nn.Linear | None = None
        """Only for the next-token loss, and only where the input embedding does not serve as the output's."""
        self.kept = RecomputePlan()
        self._known_layers = backbone.config.model_type in _PRE_NORM_FAMILIES
        if self._known_layers:
            self.layers[-1].forward = partial(_narrow_last_layer, self.layers[-1])
        self.eval()

    def forward(
        self, tree: Tree, read: np.ndarray, dropout: float = 0.0, seed: int = 0, next_tokens: NextTokens | None = None
    ) -> Output:
        """Logits at the active tokens whose indices are in `read`, and the loss on `next_tokens` or else 0."""
        tokens, positions = tree.to_device(tree.tokens[tree.active]), tree.to_device(tree.positions[tree.active])
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "use_cache": False, "tree": tree}
        wanted = np.concatenate([read, next_tokens.sources]) if next_tokens else read
        last = tree.narrowed(wanted) if self._known_layers else tree
        if self._known_layers:
            inputs |= {"last_tree": last, "last_rows": tree.to_device(tree.rows[:-1][last.active])}
        with torch.autocast(tree.device.type, torch.bfloat16, enabled=self.compute_dtype == torch.bfloat16):
            states = self.model(**inputs).last_hidden_state[0]
            hidden = states.index_select(0, tree.to_device(last.rows[read]))
            if dropout:
                identities = tree.to_device(tree.tokens[read] * 7919 + tree.positions[read] * 40503)
                hidden = hidden * _dropout_mask(identities, hidden.shape[1], dropout, seed)
            hidden = self.score[1](self.score[0](hidden))
        logits = self.score[2](hidden.float())  # In bf16, logits would tie where the values differ.
        if not next_tokens:
            return Output(logits, logits.new_zeros(()))
        rows, targets, weights = map(tree.to_device, (last.rows[next_tokens.sources], *next_tokens[1:]))
        vocabulary = (self.lm_head or self.model.get_input_embeddings()).weight
        loss = next_token_loss(states.index_select(0, rows), vocabulary, targets, weights, self.compute_dtype)
        return Output(logits, loss)

    @property
    def layers(self) -> list[nn.Module]:
        return [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]

    def set_precision(self, precision: Literal["auto", "fp32", "bf16"], device: torch.device) -> None:
        """Choose what the matrix products run in. The weights stay in fp32."""
        bf16 = precision == "bf16" or (precision == "auto" and _bf16_is_fast(device, self.config.hidden_size))
        self.compute_dtype = torch.bfloat16 if bf16 else torch.float32
        if has_flash_kernel(device, self.compute_dtype):
            check_flash_kernel(self.config, device)
        elif device.type == "cuda":
            log.warning("flash attention needs bf16 and an Ampere or newer GPU: using the slower masked attention")

    @property
    def pair_cost(self) -> float:
        """The work of one query attending to one key, relative to a token's pass through the weights."""
        width = self.config.hidden_size
        weights = sum(p.numel() for p in self.layers[0].parameters()) if self.layers else 12 * width**2
        return 2 * self.config.num_attention_heads * head_dim(self.config) / weights

    def freeze(self) -> Self:
        """For inference: hold the backbone's matrices in the compute dtype, which saves casting them in each pass."""
        for module in self.model.modules():
            if isinstance(module, nn.Linear):
                module.to(self.compute_dtype)
        return self.eval().requires_grad_(False)

    def compile_layers(self) -> None:
        torch._dynamo.config.optimize_ddp = False  # With a graph for each layer, DDP overlaps its syncs already.
        # Frozen, recomputed and last layers each need graphs of their own, and all count against one limit.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
        for layer in self.layers:
            layer.forward = torch.compile(layer.forward, dynamic=True)

    def checkpoint_layers(self) -> None:
        """Keep only a layer's input, and run the layer again in the backward pass. Call it after compiling."""

        def run(above: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._known_layers:
                kwargs["kept_attention"] = KeptAttention(self.kept.layers <= above < self.kept.attention)
            if above < self.kept.layers:
                return forward(*args, **kwargs)
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)

        for above, layer in enumerate(reversed(self.layers)):
            layer.forward = partial(run, above, layer.forward)


def _narrow_last_layer(
    layer: Any, hidden: Tensor, *, position_embeddings: Any, last_tree: Tree, last_rows: Tensor, **extras: Any
) -> Tensor:
    """The last layer's output only at the tokens that are read. The others just give their keys and values."""
    attended, _weights = layer.self_attn(
        hidden_states=layer.input_layernorm(hidden),
        position_embeddings=position_embeddings,
        attention_mask=None,
        tree=last_tree,
        query_rows=last_rows,
        kept_attention=extras.get("kept_attention"),
    )
    hidden = hidden.index_select(1, last_rows) + attended.index_select(1, last_rows)
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


def _bf16_is_fast(device: torch.device, width: int) -> bool:
    if device.type == "cuda":
        return has_flash_kernel(device, torch.bfloat16)
    # Emulated bf16 is many times slower than fp32, and in a narrow model the casts cost what the products gain.
    return torch.cpu._is_avx512_bf16_supported() and width >= 512


def _dropout_mask(identities: Tensor, width: int, p: float, seed: int) -> Tensor:
    """[tokens, width]: for each token, a window of one random sequence, chosen by its id and position.

    A token's mask so depends on neither the packing nor the number of ranks.
    """
    generator = torch.Generator(identities.device).manual_seed(seed)
    keep = torch.rand(DROPOUT_MASKS + width, generator=generator, device=identities.device) >= p
    return (keep / (1 - p)).unfold(0, width, 1)[identities % DROPOUT_MASKS]
