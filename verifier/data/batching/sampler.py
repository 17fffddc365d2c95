"""The endless sampler. A step's batch is a pure function of (seed, step), so resuming replays nothing.

It uses numpy's legacy generator, the one whose stream is promised never to change.
"""

from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np


class Index(NamedTuple):
    """What a sampler may know of the roll-outs, with one entry for each. `problems` is in ascending order."""

    problems: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    """Equal for roll-outs that may be compared: those of a problem, or the two of a given pair."""
    in_pair: np.ndarray
    """It is a row's `chosen` or `rejected`."""


class Batches(Protocol):
    steps_per_epoch: float

    def batch(self, step: int) -> np.ndarray:
        """The items of `step`, as places in the index: [items], or [items, item_size]. It must keep no state."""


class Sampler:
    """Shuffles small groups of a problem's neighbouring roll-outs, epoch after epoch."""

    def __init__(self, problems: np.ndarray, batch_size: int, group_size: int, seed: int) -> None:
        """`problems` gives each roll-out's problem, in ascending order."""
        within_problem = np.arange(len(problems)) - np.searchsorted(problems, problems)
        self._groups = np.cumsum(within_problem % group_size == 0) - 1
        self._batch_size, self._seed = batch_size, seed
        self.steps_per_epoch = len(problems) / batch_size
        self._order = lru_cache(maxsize=2)(self._shuffle)

    def batch(self, step: int) -> np.ndarray:
        """The places in `problems` of the roll-outs of `step`, which counts from 1."""
        epochs, places = np.divmod(np.arange((step - 1) * self._batch_size, step * self._batch_size), len(self._groups))
        return np.concatenate([self._order(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs).tolist()])

    def _shuffle(self, epoch: int) -> np.ndarray:
        turn = np.random.RandomState([self._seed, epoch]).permutation(self._groups[-1] + 1)
        return np.argsort(turn[self._groups], kind="stable")
