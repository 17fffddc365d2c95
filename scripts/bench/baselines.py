"""Training and scoring without a prefix tree, on plain transformers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModel

from verifier.models.attention.gpu import varlen_attention
from verifier.models.tree import Tree
from verifier.models.value_model import ValueModel
from verifier.runtime.hardware import has_flash_kernel
from verifier.training.step.recompute import unwrapped_name


class RollOut(NamedTuple):
    ids: np.ndarray
    start: int
    label: int


def _packed_attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, **extras: Any) -> tuple[Tensor, None]:
    """Sequences end to end: one varlen call on a GPU, and the fused kernel on each of them on a CPU."""
    q, k, forest = q.to(v.dtype), k.to(v.dtype), extras["forest"]
    if has_flash_kernel(q.device, q.dtype):
        return varlen_attention(q, k, v, forest, extras["scaling"]).transpose(1, 2), None
    sequences = zip(*(x.split([stop - start for start, stop in forest.segments], 2) for x in (q, k, v)), strict=True)
    parts = [
        F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
        for q, k, v in sequences
    ]
    return torch.cat(parts, 1), None


AttentionInterface.register("packed", _packed_attention)


class Baseline:
    """It shares the weights and the optimiser of `like`, so that a GPU holds them once."""

    def __init__(self, folder: Path, like: ValueModel, optimizer: Any = None, checkpointing: bool = False) -> None:
        self.backbone, self.device = (
            AutoModel.from_pretrained(folder, dtype=torch.float32, use_kernels=False),
            like.model.device,
        )
        self.backbone.load_state_dict(
            {unwrapped_name(name): x for name, x in like.model.state_dict(keep_vars=True).items()}, assign=True
        )
        self.backbone.to(self.device).train(like.training)
        if checkpointing:
            self.backbone.gradient_checkpointing_enable({"use_reentrant": False})
        self.head, self.dtype, self.optimizer = like.score, like.compute_dtype, optimizer
        self.parameters = [*self.backbone.parameters(), *self.head.parameters()]

    def train_padded(self, batch: list[RollOut], size: int, mask: bool) -> float:
        """Padding is on the right, so a causal model gives the same result with no mask, and faster."""
        groups = [batch[i : i + size] for i in range(0, len(batch), size)]
        return self._step((self._padded(group, mask), group, len(batch)) for group in groups)

    def train_packed(self, batch: list[RollOut], budget: int) -> float:
        groups: list[list[RollOut]] = [[]]
        for item in batch:
            if groups[-1] and sum(len(other.ids) for other in groups[-1]) + len(item.ids) > budget:
                groups.append([])
            groups[-1].append(item)
        return self._step((self._packed(group), group, len(batch)) for group in groups)

    @torch.inference_mode()
    def score_padded(self, batch: list[RollOut], budget: int) -> list[float]:
        """Sorted by length, in batches of at most `budget` padded tokens; at 1, one sequence at a time."""
        order = sorted(range(len(batch)), key=lambda i: -len(batch[i].ids))
        values = torch.empty(len(batch), device=self.device)
        while order:
            count = max(1, budget // len(batch[order[0]].ids))
            members, order = order[:count], order[count:]
            hidden = self._padded([batch[i] for i in members], mask=False)
            last = torch.stack([states[-1] for states in hidden])
            values[members] = self.head(last.float()).softmax(1)[:, 1]
        return values.tolist()

    def _step(self, passes: Iterator[tuple[list[Tensor], list[RollOut], int]]) -> float:
        total = torch.zeros((), device=self.device)
        for hidden, group, batch_size in passes:
            read = [states[item.start :] for states, item in zip(hidden, group, strict=True)]
            counts = np.array([len(states) for states in read])
            labels, weights = (self._tensor(np.repeat(x, counts)) for x in ([r.label for r in group], 1 / counts))
            with self._autocast():
                loss = F.cross_entropy(self.head(torch.cat(read)), labels, reduction="none")
            loss = (loss * weights.float()).sum() / batch_size
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(self.parameters, 5.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total.item()

    def _padded(self, group: list[RollOut], mask: bool) -> list[Tensor]:
        lengths = np.array([len(item.ids) for item in group])
        ids = self._tensor(np.stack([np.pad(item.ids, (0, lengths.max() - len(item.ids))) for item in group]))
        real = self._tensor(np.arange(lengths.max()) < lengths[:, None]) if mask else None
        hidden = self._run("sdpa", input_ids=ids, attention_mask=real)
        return [states[:length] for states, length in zip(hidden, lengths, strict=True)]

    def _packed(self, group: list[RollOut]) -> list[Tensor]:
        lengths = [len(item.ids) for item in group]
        ids, positions = np.concatenate([item.ids for item in group]), np.concatenate([np.arange(n) for n in lengths])
        forest = Tree(ids, positions, np.repeat(np.cumsum(lengths), lengths), self.device)
        inputs = {"input_ids": self._tensor(ids)[None], "position_ids": self._tensor(positions)[None], "forest": forest}
        return list(self._run("packed", **inputs)[0].split(lengths))

    def _run(self, attention: str, **inputs: Any) -> Tensor:
        self.backbone.config._attn_implementation = attention
        with self._autocast():
            return self.backbone(**inputs, use_cache=False).last_hidden_state

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
