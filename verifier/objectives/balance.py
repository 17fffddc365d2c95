"""`--balance-labels`: as many correct as failed roll-outs of each problem, and values that keep the data's odds."""

import copy
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from verifier.data.batching.sampler import Index, Sampler
from verifier.data.example import Example
from verifier.data.labels import CORRECT
from verifier.objectives.base import Objective, Output, Targets
from verifier.runtime.errors import UserError


class BalancedSampler:
    """An epoch has each roll-out of a problem's rarer outcome once, beside a partner that is drawn for that epoch."""

    def __init__(self, index: Index, batch_size: int, group_size: int, seed: int, item_size: int) -> None:
        self._sides = 2 * index.problems.astype(np.int64) + (index.labels != CORRECT)
        counts = np.bincount(self._sides, minlength=2 * index.problems[-1] + 2).reshape(-1, 2)
        problems = np.repeat(np.arange(len(counts)), counts.min(axis=1))  # one entry for each pair
        if not len(problems):
            raise UserError("--balance-labels needs a problem with both a correct and a failed roll-out; there is none")
        starts = counts.cumsum().reshape(-1, 2) - counts
        self._places = starts[problems] + (np.arange(len(problems)) - problems.searchsorted(problems))[:, None]
        self._sampler = Sampler(problems, batch_size // 2, max(1, group_size // 2), seed)
        self._seed, self._item_size, self._pairs_of = seed, item_size, lru_cache(maxsize=2)(self._draw)
        self.steps_per_epoch = self._sampler.steps_per_epoch

    def batch(self, step: int) -> np.ndarray:
        """Correct and failed roll-outs in turn."""
        drawn = self._sampler.batch(step)
        epochs = ((step - 1) * len(drawn) + np.arange(len(drawn))) // len(self._places)
        pairs = [self._pairs_of(epoch)[drawn[epochs == epoch]] for epoch in np.unique(epochs).tolist()]
        return np.concatenate(pairs).reshape(-1, self._item_size)

    def _draw(self, epoch: int) -> np.ndarray:
        turn = np.random.RandomState([self._seed, epoch, 2]).permutation(len(self._sides))
        return np.lexsort((turn, self._sides))[self._places]


class Balanced(Objective):
    """`objective` on balanced batches. The data's log-odds are taken off the head's, so the head learns to hold them.

    Without that, a roll-out about which nothing is known would be valued at a half, whatever the pass rate.
    """

    def __init__(self, objective: Objective, pass_rate: float) -> None:
        self._objective, self._log_odds = objective, math.log(pass_rate / (1 - pass_rate))
        self.item_size, self.gives_probabilities = objective.item_size, objective.gives_probabilities

    def items(self, index: Index) -> np.ndarray:
        return self._objective.items(index)

    def targets(self, examples: Sequence[Example], paths: Sequence[np.ndarray]) -> Targets:
        return self._objective.targets(examples, paths)

    def loss(self, output: Output, targets: Targets) -> Tensor:
        logits = output.logits
        is_value = torch.arange(logits.shape[1], device=logits.device) == min(CORRECT, logits.shape[1] - 1)
        shifted = copy.copy(output)  # To read `hidden` would gather it from a context group's ranks.
        shifted.logits = logits - self._log_odds * is_value
        return self._objective.loss(shifted, targets)
