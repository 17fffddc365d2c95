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
        self._ending = generation_prompt.astype(np.int64).tobytes()

    def targets(self, examples: Sequence[Example], paths: Sequence[np.ndarray]) -> Targets:
        lengths = [self._lengths(example) for example in examples]
        read = [path[length - 1] for path, own in zip(paths, lengths, strict=True) for length in own]
        labels = [example.outcome for example, own in zip(examples, lengths, strict=True) for _ in own]
        distinct, rows = np.unique(np.array(read, np.int64), return_inverse=True)
        counts = np.array(list(map(len, lengths)))
        return _SharedTargets(distinct, *map(torch.from_numpy, (np.array(labels, np.float32), counts, rows)))

    def loss(self, output: Output, targets: Any) -> Tensor:
        each = Targets(np.arange(len(targets.rows)), targets.labels, targets.counts)
        return self._loss(Output.of(torch.empty(0), output.logits[targets.rows]), each)

    def _lengths(self, example: Example) -> list[int]:
        """Of the prompt and of the roll-in, each once."""
        found = example.ids[: example.start].tobytes().rfind(self._ending)
        prompt, rest = divmod(found + len(self._ending), example.ids.itemsize)
        if found < 0 or rest or prompt == example.start:
            return [example.start] if example.start else []
        return [prompt, example.start]
