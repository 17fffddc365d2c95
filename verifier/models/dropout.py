"""The dropout before the head, whose mask for a token depends on neither the packing nor the number of ranks."""

import numpy as np
import torch
from torch import Tensor

from verifier.models.tree import Tree

_MASKS = 65521


class TokenDropout:
    """A token's mask is a window of one random sequence, chosen by its id and position."""

    def __init__(self, tree: Tree, width: int, p: float, seed: int) -> None:
        generator = torch.Generator(tree.device).manual_seed(seed)
        keep = torch.rand(_MASKS + width, generator=generator, device=tree.device) >= p
        self._tree, self._masks = tree, (keep / (1 - p)).unfold(0, width, 1)

    def __call__(self, hidden: Tensor, read: np.ndarray) -> Tensor:
        """`hidden` has a row for each token in `read`."""
        identities = self._tree.tokens[read] * 7919 + self._tree.positions[read] * 40503
        return hidden * self._masks[self._tree.to_device(identities % _MASKS)]
