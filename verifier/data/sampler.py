"""The endless sampler. A step's batch is a pure function of (seed, step), so resuming replays nothing.

It uses numpy's legacy generator, the one whose stream is promised never to change.
"""

from functools import lru_cache

import numpy as np

from verifier.data.labels import CORRECT
from verifier.runtime.errors import UserError


class Sampler:
    """Shuffles small groups of a problem's neighbouring roll-outs, epoch after epoch."""

    def __init__(self, problems: np.ndarray, batch_size: int, group_size: int, seed: int) -> None:
        """`problems` gives each roll-out's problem, in ascending order."""
        within_problem = np.arange(len(problems)) - np.searchsorted(problems, problems)
        self._groups = np.cumsum(within_problem % group_size == 0) - 1
        self._batch_size, self._seed = batch_size, seed
        self._order = lru_cache(maxsize=2)(self._shuffle)

    def batch(self, step: int) -> np.ndarray:
        """The places in `problems` of the roll-outs of `step`, which counts from 1."""
        epochs, places = np.divmod(np.arange((step - 1) * self._batch_size, step * self._batch_size), len(self._groups))
        return np.concatenate([self._order(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs).tolist()])

    def _shuffle(self, epoch: int) -> np.ndarray:
        turn = np.random.RandomState([self._seed, epoch]).permutation(self._groups[-1] + 1)
        return np.argsort(turn[self._groups], kind="stable")


class PairSampler:
    """Draws roll-outs as `Sampler` does, and gives each a random partner of its problem with the other outcome."""

    def __init__(self, problems: np.ndarray, labels: np.ndarray, batch_size: int, group_size: int, seed: int) -> None:
        self._sides = 2 * problems.astype(np.int64) + (labels == CORRECT)
        self._by_side = np.argsort(self._sides, kind="stable")
        self._counts = np.bincount(self._sides, minlength=2 * problems[-1] + 2)
        self._starts = np.cumsum(self._counts) - self._counts
        self._paired = np.flatnonzero(self._counts[self._sides ^ 1])
        if not len(self._paired):
            raise UserError("--train-bt-model needs a problem with both a correct and a failed roll-out; there is none")
        self._sampler = Sampler(problems[self._paired], batch_size // 2, max(1, group_size // 2), seed)
        self._seed = seed

    def batch(self, step: int) -> np.ndarray:
        """[pairs, 2]: the correct roll-out, then the failed one."""
        drawn = self._paired[self._sampler.batch(step)]
        other = self._sides[drawn] ^ 1
        choice = np.random.RandomState([self._seed, step, 1]).randint(self._counts[other])
        pairs = np.stack([drawn, self._by_side[self._starts[other] + choice]], axis=1)
        return np.where(other[:, None] % 2, pairs[:, ::-1], pairs)
