"""This rank's micro-batches for a step or for an evaluation, made in a thread while the model works."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from verifier.data.batching.dataset import RollOuts
from verifier.data.batching.load_balance import Budget, assign
from verifier.data.batching.packing import pack
from verifier.data.example import Example
from verifier.models.tree import Tree
from verifier.objectives import Objective
from verifier.runtime.ranks import Ranks
from verifier.training.step.losses import Term
from verifier.training.step.memory import Load

Key = TypeVar("Key")
Made = TypeVar("Made")


class MicroBatch(NamedTuple):
    tree: Tree
    terms: list[Term]
    roll_outs: np.ndarray
    """Empty for a batch whose loss does not count."""
    examples: list[Example]
    paths: list[np.ndarray]

    def load(self, context_parallel: int) -> Load:
        return Load.of(self.tree, [term.targets.read for term in self.terms], context_parallel)


class StepBatch(NamedTuple):
    micro_batches: list[MicroBatch]
    """This rank's."""
    size: int
    """Roll-outs, over all ranks."""


@dataclass(frozen=True)
class Collator:
    """Assigns items to the ranks, and packs this rank's. The ranks of a context group get the same ones."""

    data: RollOuts
    objectives: Sequence[Objective]
    budget: Budget
    ranks: Ranks
    in_step: bool
    """Every rank must make as many passes, as under FSDP."""
    share: bool

    def batch(self, items: np.ndarray) -> StepBatch:
        """`items` are places among the selected roll-outs."""
        return StepBatch([self.micro_batch(roll_outs) for roll_outs in self.rank_batches(items)], items.size)

    def rank_batches(self, items: np.ndarray) -> list[np.ndarray]:
        """The roll-outs of each of this rank's micro-batches. An empty one stands where the rank must join in idly."""
        roll_outs = self.data.selected[items].reshape(len(items), -1)
        by_rank = assign(self.data, roll_outs, self.ranks.data_size, self.budget)
        batches = [batch.ravel() for batch in by_rank[self.ranks.data_rank]]
        passes = max(map(len, by_rank)) if self.in_step else 1
        return batches + [np.empty(0, np.int64)] * (passes - len(batches))

    def micro_batch(self, roll_outs: np.ndarray) -> MicroBatch:
        if not len(roll_outs):
            return idle_batch(self.objectives, self.ranks.device, self.share)
        return collate(
            list(map(self.data.example, roll_outs)), roll_outs, self.objectives, self.ranks.device, self.share
        )


def idle_batch(objectives: Sequence[Objective], device: torch.device, share: bool) -> MicroBatch:
    """A few tokens, for a rank that has no work but must take part in the others' collectives."""
    count = max((objective.item_size for objective in objectives), default=1)
    examples = [Example.of(np.zeros(7, np.int64), 5, label=0)] * count
    return collate(examples, np.empty(0, np.int64), objectives, device, share)


def collate(
    examples: list[Example], roll_outs: np.ndarray, objectives: Sequence[Objective], device: torch.device, share: bool
) -> MicroBatch:
    packed = pack([example.ids for example in examples], share)
    terms = [Term(objective, objective.targets(examples, packed.paths)) for objective in objectives]
    return MicroBatch(
        Tree(packed.tokens, packed.positions, packed.ends, device), terms, roll_outs, examples, packed.paths
    )


def prefetch(make: Callable[[Key], Made], keys: Iterable[Key]) -> Iterator[Made]:
    """`map(make, keys)`, with a worker thread one result ahead."""
    with ThreadPoolExecutor(1, "loader") as worker:
        ahead: Future[Made] | None = None
        for key in keys:
            ready, ahead = ahead, worker.submit(make, key)
            if ready:
                yield ready.result()
        if ahead:
            yield ahead.result()
