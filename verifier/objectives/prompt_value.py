"""The auxiliary loss on the value of a prompt, which is read before any token of the roll-out."""

from collections.abc import Sequence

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


class PromptValue(Objective):
    """The roll-in's last token learns its roll-out's label. So does the prompt's, where the roll-in goes on from it."""

    def __init__(self, scale: Scale, generation_prompt: np.ndarray) -> None:
        """`generation_prompt`: the ids with which a rendered prompt ends, if those are known."""
        self._loss = Regression().loss if scale == "value" else Outcome().loss
        self._ending = generation_prompt.astype(np.int64).tobytes()

    def targets(self, examples: Sequence[Example], paths: Sequence[np.ndarray]) -> Targets:
        read, counts = [], []
        for example, path in zip(examples, paths, strict=True):
            lengths = {self._prompt_length(example), example.start} - {0}
            read += [path[length - 1] for length in lengths]
            counts.append(len(lengths))
        labels = np.array([example.outcome for example in examples], np.float32).repeat(counts)
        return Targets(np.array(read, np.int64), torch.from_numpy(labels), torch.from_numpy(np.array(counts)))

    def loss(self, output: Output, targets: Targets) -> Tensor:
        return self._loss(output, targets)

    def _prompt_length(self, example: Example) -> int:
        """Up to the last generation prompt in the roll-in, or 0 if it has none."""
        found = example.ids[: example.start].tobytes().rfind(self._ending)
        return (found + len(self._ending)) // _ID_BYTES if found % _ID_BYTES == 0 else 0
