"""This rank's micro-batches for a step or for an evaluation, made in a thread while the model works."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from verifier.data.dataset import RollOuts
from verifier.data.labels import success
from verifier.data.load_balance import Budget, assign
from verifier.data.packing import Packed, pack
from verifier.data.sampler import PairSampler, Sampler
from verifier.models.next_token import NextTokens
from verifier.models.tree import Tree
from verifier.runtime.ranks import Ranks
from verifier.training.config import TrainConfig

Key = TypeVar("Key")
Made = TypeVar("Made")


@dataclass(frozen=True)
class MicroBatch:
    """A tree, and the loss as a list: one token can stand in it several times, once for each roll-out it serves."""

    tree: Tree
    read: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    """Parallel to `read`. A roll-out's weights sum to 1."""
    roll_outs: np.ndarray
    counts: np.ndarray
    """Parallel to `roll_outs`: how many entries of `read` each has."""
    unshared_tokens: int
    next_tokens: NextTokens | None


@dataclass(frozen=True)
class Collator:
    """Assigns roll-outs to the ranks, and packs this rank's."""

    data: RollOuts
    config: TrainConfig
    budget: Budget
    ranks: Ranks

    def rank_batches(self, items: np.ndarray) -> list[np.ndarray]:
        """The items of each of this rank's micro-batches. An empty one stands where the rank must join in idly."""
        by_rank = assign(self.data, items, self.ranks.size, self.budget)
        batches = by_rank[self.ranks.rank]
        passes = max(map(len, by_rank)) if self.config.sharding == "fsdp" else 1
        return batches + [items[:0]] * (passes - len(batches))

    def micro_batch(self, items: np.ndarray) -> MicroBatch:
        """Single roll-outs are read at every token after the roll-in, and pairs at their last tokens."""
        if not len(items):
            return idle_batch(self.config, self.ranks)
        roll_outs = items.ravel()
        packed = pack([self.data.sequence(roll_out) for roll_out in roll_outs])
        starts = self.data.index["start"][roll_outs]
        reads = [path[start if items.shape[1] == 1 else -1 :] for path, start in zip(packed.paths, starts, strict=True)]
        counts = np.array([len(read) for read in reads])
        labels = self.data.index["label"][roll_outs]
        return MicroBatch(
            Tree(packed.tokens, packed.positions, packed.ends, self.ranks.device),
            read=np.concatenate(reads),
            labels=np.repeat(success(labels) if self.config.num_labels == 1 else labels, counts),
            weights=np.repeat(1 / counts, counts).astype(np.float32),
            roll_outs=roll_outs,
            counts=counts,
            unshared_tokens=sum(map(len, packed.paths)),
            next_tokens=_next_tokens(packed, starts) if self.config.lm_loss_weight else None,
        )


def _next_tokens(packed: Packed, starts: np.ndarray) -> NextTokens:
    """Each token of a roll-out, to be predicted from the one before. A roll-out's weights sum to 1."""
    paths = [path[max(start, 1) - 1 :] for path, start in zip(packed.paths, starts, strict=True)]
    counts = np.array([len(path) - 1 for path in paths])
    return NextTokens(
        sources=np.concatenate([path[:-1] for path in paths]),
        targets=packed.tokens[np.concatenate([path[1:] for path in paths])],
        weights=np.repeat(1 / np.maximum(counts, 1), counts).astype(np.float32),
    )


def idle_batch(config: TrainConfig, ranks: Ranks) -> MicroBatch:
    """A few tokens of weight 0, for a rank that has no work but must take part in the others' collectives."""
    tree = Tree(np.zeros(7, np.int64), np.arange(7), np.full(7, 7), ranks.device)
    zeros, nothing = np.zeros(2, np.float32), np.empty(0, np.int64)
    next_tokens = NextTokens(np.arange(2), np.arange(2), zeros) if config.lm_loss_weight else None
    return MicroBatch(tree, np.arange(2), zeros, zeros, nothing, nothing, 0, next_tokens)


def step_batches(collator: Collator) -> Callable[[int], list[MicroBatch]]:
    """The function from a step to this rank's micro-batches."""
    data, config = collator.data, collator.config
    problems, labels = data.index["problem"][data.selected], data.index["label"][data.selected]
    settings = config.total_batch_size, config.small_group_size, config.seed
    sampler = PairSampler(problems, labels, *settings) if config.train_bt_model else Sampler(problems, *settings)

    def make(step: int) -> list[MicroBatch]:
        chosen = data.selected[sampler.batch(step)]
        return [collator.micro_batch(items) for items in collator.rank_batches(chosen.reshape(len(chosen), -1))]

    return make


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
