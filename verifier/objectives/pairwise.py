"""The Bradley-Terry loss, on pairs of a correct and a failed roll-out of one problem, or on pairs as given."""

from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from verifier.data.batching.sampler import Batches, Index, Sampler
from verifier.data.example import Example
from verifier.data.labels import CORRECT
from verifier.models.values import log_odds
from verifier.objectives.base import Objective, Output, Targets
from verifier.runtime.errors import UserError


class Pairwise(Objective):
    """An item is the correct roll-out and then the failed one, each read at its last token."""

    item_size, default_labels, gives_probabilities = 2, 1, False
    output_is = "logit"

    def sampler(self, index: Index, batch_size: int, group_size: int, seed: int) -> Batches:
        if batch_size % 2:
            raise UserError("pairs need an even --total-batch-size")
        return PairSampler(index, batch_size, group_size, seed)

    def items(self, index: Index) -> np.ndarray:
        pairs = []
        order = np.argsort(index.groups, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(index.groups[order])) + 1):
            correct = index.labels[members] == CORRECT
            pairs.append(np.stack(np.meshgrid(members[correct], members[~correct]), axis=-1).reshape(-1, 2))
        return np.concatenate(pairs)

    def targets(self, examples: Sequence[Example], paths: Sequence[np.ndarray]) -> Targets:
        reads = [path[example.labelled[-1:]] for example, path in zip(examples, paths, strict=True)]
        return Targets.of(reads, [example.labels[-1:] for example in examples])

    def loss(self, output: Output, targets: Targets) -> Tensor:
        correct, failed = log_odds(output.logits).view(-1, 2).unbind(1)
        return F.softplus(failed - correct)


class PairSampler:
    """Draws roll-outs as `Sampler` does, and gives each a random partner of its group with the other outcome.

    A given pair is drawn once in an epoch, by its chosen side.
    """

    def __init__(self, index: Index, batch_size: int, group_size: int, seed: int) -> None:
        self._sides = 2 * index.groups.astype(np.int64) + (index.labels == CORRECT)
        self._by_side = np.argsort(self._sides, kind="stable")
        self._counts = np.bincount(self._sides, minlength=2 * index.groups.max() + 2)
        self._starts = np.cumsum(self._counts) - self._counts
        self._paired = np.flatnonzero(
            (self._counts[self._sides ^ 1] > 0) & (~index.in_pair | (index.labels == CORRECT))
        )
        if not len(self._paired):
            raise UserError("--train-bt-model needs a problem with both a correct and a failed roll-out; there is none")
        self._sampler = Sampler(index.problems[self._paired], batch_size // 2, max(1, group_size // 2), seed)
        self._seed, self.steps_per_epoch = seed, self._sampler.steps_per_epoch

    def batch(self, step: int) -> np.ndarray:
        """[pairs, 2]: the correct roll-out, then the failed one."""
        drawn = self._paired[self._sampler.batch(step)]
        other = self._sides[drawn] ^ 1
        choice = np.random.RandomState([self._seed, step, 1]).randint(self._counts[other])
        pairs = np.stack([drawn, self._by_side[self._starts[other] + choice]], axis=1)
        return np.where(other[:, None] % 2, pairs[:, ::-1], pairs)
