"""The auxiliary loss on the value of a prompt, which is read before any token of the roll-out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verifier.data.example import Example
from verifier.models.head_record import Scale
from verifier.objectives.base import Objective, Output, Targets
from verifier.objectives.outcome import Outcome
from verifier.objectives.regression import Regression

WEIGHT = 1.0
"""Beside the roll-out's loss. As one more of its tokens, the prompt would count for nothing in a long roll-out."""


@dataclass(frozen=True)
class _SharedTargets(Targets):
    """`read` has each token once, since a problem's roll-outs share their prompt."""

    rows: Tensor
    """For each label, its token's place in `read`."""


class PromptValue(Objective):
    """The roll-in's last token learns its roll-out's label. So does the prompt's, where the roll-in goes on from it."""

    def __init__(self, scale: Scale, generation_prompt: np.ndarray) -> None:
        """`generation_prompt`: the ids with which a rendered prompt ends, if those are known."""
        self._loss = Regression().loss if scale == "value" else Outcome().loss
        self._ending = generation_prompt

    def targets(self, examples: Sequence[Example], paths: Sequence[np.ndarray]) -> Targets:
        ids = np.concatenate([example.ids for example in examples])
        begins = np.cumsum([0, *map(len, paths[:-1])])
        starts = begins + np.array([example.start for example in examples])
        prompt_ends = self._last_endings(ids, starts)
        goes_on = (begins + len(self._ending) <= prompt_ends) & (prompt_ends < starts)
        counted = np.column_stack([goes_on, begins < starts])  # [roll-outs, 2]
        read = np.concatenate(paths)[np.column_stack([prompt_ends, starts])[counted] - 1]
        distinct, rows = np.unique(read, return_inverse=True)
        labels = np.array([example.outcome for example in examples], np.float32)
        counts = counted.sum(1)
        return _SharedTargets(distinct, *map(torch.from_numpy, (labels.repeat(counts), counts, rows)))

    def loss(self, output: Output, targets: Any) -> Tensor:
        each = Targets(np.arange(len(targets.rows)), targets.labels, targets.counts)
        return self._loss(Output.of(torch.empty(0), output.logits.index_select(0, targets.rows)), each)

    def _last_endings(self, ids: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """Where the last generation prompt up to each limit ends, or 0 if there is none."""
        ends = np.arange(len(self._ending), len(ids) + 1)
        for back, token in enumerate(self._ending[::-1], 1):
            ends = ends[ids[ends - back] == token]
        return np.append(0, ends)[ends.searchsorted(limits, "right")]
