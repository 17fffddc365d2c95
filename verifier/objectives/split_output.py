"""The `Output` that a loss gets, where a tree's tokens may be split over ranks."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from torch import Tensor

from verifier.models.tree import Tree
from verifier.objectives.base import Output


class SplitOutput(Output):
    """Every rank of a context group sees all the tokens that are read, so a loss may look across a roll-out.

    Only what the loss asks for is gathered. Logits are a few numbers a token, and hidden states are thousands.
    """

    def __init__(self, local: Tensor, head: Callable[[Tensor], Tensor], tree: Tree, read: np.ndarray) -> None:
        self.local, self.split = local, tree.split
        """[this rank's tokens, width]: the hidden states that `select` picks."""
        self._head, self._tree, self._read = head, tree, read

    @cached_property
    def hidden(self) -> Tensor:  # type: ignore[override]
        return self._gather(self.local)

    @cached_property
    def logits(self) -> Tensor:
        return self._gather(self._head(self.local))

    def select(self, x: Tensor) -> Tensor:
        """Of a row for each token that is read, this rank's."""
        return x if self.split.context.size == 1 else x.index_select(0, self._places)

    def _gather(self, x: Tensor) -> Tensor:
        if self.split.context.size == 1:
            return x
        return self.split.sum(x.new_zeros(len(self._read), x.shape[1]).index_copy_(0, self._places, x))

    @cached_property
    def _places(self) -> Tensor:
        return self._tree.to_device(np.flatnonzero(self.split.holds(self._read)))
