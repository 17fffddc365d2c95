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
_ID_BYTES = 8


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
        self._ending = generation_prompt.astype(np.int64).tobytes()

    def targets(self, examples: Sequence[Example], paths: Sequence[np.ndarray]) -> Targets:
        lengths = np.array([(self._prompt_length(example), example.start) for example in examples])  # [roll-outs, 2]
        lengths[lengths[:, 0] == lengths[:, 1], 0] = 0  # Where they are one, it counts once.
        roll_outs, _ = np.nonzero(lengths)
        offsets = np.cumsum([0, *map(len, paths[:-1])])
        read = np.concatenate(paths)[offsets[roll_outs] + lengths[lengths > 0] - 1]
        distinct, rows = np.unique(read, return_inverse=True)
        labels = np.array([example.outcome for example in examples], np.float32)[roll_outs]
        return _SharedTargets(distinct, *map(torch.from_numpy, (labels, (lengths > 0).sum(1), rows)))

    def loss(self, output: Output, targets: Any) -> Tensor:
        each = Targets(np.arange(len(targets.rows)), targets.labels, targets.counts)
        return self._loss(Output.of(torch.empty(0), output.logits[targets.rows]), each)

    def _prompt_length(self, example: Example) -> int:
        """Up to the last generation prompt in the roll-in, or 0 if it has none."""
        found = example.ids[: example.start].tobytes().rfind(self._ending)
        return (found + len(self._ending)) // _ID_BYTES if found % _ID_BYTES == 0 else 0
