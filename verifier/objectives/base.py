"""What a loss is: which roll-outs a step draws, which of their tokens it reads, and what it makes of the logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from verifier.data.batching.sampler import Batches, Index, Sampler
from verifier.data.example import Example
from verifier.models.head_record import Scale


@dataclass(frozen=True)
class Targets:
    """The tokens that a loss reads, roll-out after roll-out. A token that roll-outs share stands once for each.

    A subclass may add fields. Those that are tensors are moved to the model's device.
    """

    read: np.ndarray
    """[tokens]: indices into the packed tree."""
    labels: Tensor
    """[tokens]"""
    counts: Tensor
    """[roll-outs]: how many of the tokens each has."""

    @classmethod
    def of(cls, reads: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> Self:
        """From each roll-out's indices and labels."""
        counts = torch.tensor([len(read) for read in reads])
        return cls(np.concatenate(reads), torch.from_numpy(np.concatenate(labels)), counts)

    @cached_property
    def roll_outs(self) -> Tensor:
        """[tokens]: the roll-out that each belongs to, counted from 0."""
        return torch.repeat_interleave(self.counts, output_size=len(self.read))

    def mean(self, losses: Tensor) -> Tensor:
        """From a loss for each token, each roll-out's mean."""
        sums = losses.new_zeros(len(self.counts), dtype=torch.float64).index_add(0, self.roll_outs, losses.double())
        return sums / self.counts.clamp_min(1)

    def moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        tensors = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return replace(self, **{name: move(x) for name, x in tensors.items() if isinstance(x, Tensor)})  # type: ignore[arg-type]


class Output:
    """The model at the tokens of `Targets.read`."""

    def __init__(self, hidden: Tensor, head: Callable[[Tensor], Tensor]) -> None:
        self.hidden, self._head = hidden, head
        """[tokens, width]: the backbone's last hidden states."""

    @classmethod
    def of(cls, hidden: Tensor, logits: Tensor) -> Self:
        """Where the head has run already."""
        return cls(hidden, lambda _: logits)

    @cached_property
    def logits(self) -> Tensor:
        """[tokens, labels], in fp32."""
        return self._head(self.hidden)


class Objective(ABC):
    """Training and validation both call it. A step's loss is the mean over its items."""

    item_size = 1
    """The roll-outs in an item, which go through the model together."""
    default_labels = 3
    """The size of a new head, unless --num-labels is given."""
    gives_probabilities = True
    """Values estimate the labels, so labels may be fractions and values can be calibrated."""
    output_is: Scale | None = None
    """What the loss takes the head's output for: "logit", or the "value" itself. By default only a linear head's is."""

    def sampler(self, index: Index, batch_size: int, group_size: int, seed: int) -> Batches:
        return Sampler(index.problems, batch_size, group_size, seed)

    def items(self, index: Index) -> np.ndarray:
        """[items, item_size]: every item that these roll-outs make, once."""
        return np.arange(len(index.problems))[:, None]

    def targets(self, examples: Sequence[Example], paths: Sequence[np.ndarray]) -> Targets:
        """By default, each token that has a label. `paths[i]` maps example i's positions into the tree."""
        reads = [path[example.labelled] for example, path in zip(examples, paths, strict=True)]
        return Targets.of(reads, [example.labels for example in examples])

    @abstractmethod
    def loss(self, output: Output, targets: Targets) -> Tensor:
        """[items]. An item's loss must not depend on the others, as memory decides which come together."""


def unshared_targets(objective: Objective, examples: Sequence[Example]) -> Targets:
    """What `objective` reads with no tree: `read` holds each example's own positions."""
    positions = np.arange(max(len(example.ids) for example in examples))
    return objective.targets(examples, [positions[: len(example.ids)] for example in examples])
