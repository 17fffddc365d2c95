"""The objectives of a run, and the module that takes a micro-batch to their losses."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from verifier.models.tree import Tree
from verifier.models.value_model import ValueModel, dropout_mask
from verifier.objectives import Objective, Outcome, Output, Pairwise, Targets
from verifier.objectives.regression import Regression
from verifier.runtime.errors import UserError
from verifier.runtime.plugins import import_named
from verifier.training.config import TrainerConfig
from verifier.training.step.model_setup import head_kind
from verifier.training.step.recompute import RecomputePlan


def choose_objective(config: TrainerConfig, base: Path) -> Objective:
    """From Python, `config.objective` may be the class or the object itself."""
    if not config.objective:
        head = head_kind(config, base)
        return Pairwise() if config.train_bt_model else Regression() if head == "linear" else Outcome()
    named: Any = config.objective
    named = import_named(named, "--objective") if isinstance(named, str) else named
    try:
        objective = named() if isinstance(named, type) else named
    except TypeError as error:
        raise UserError(f"--objective {config.objective} cannot be made: {error}") from error
    if not isinstance(objective, Objective):
        raise UserError(f"--objective {config.objective} is not a verifier.objectives.Objective")
    return objective


class Term(NamedTuple):
    objective: Objective
    targets: Targets


class Result(NamedTuple):
    losses: Tensor
    """For each term, the sum over its items."""
    hidden: Tensor
    logits: Tensor
    """Both at the watched tokens."""


class LossModel(nn.Module):
    """What DDP and FSDP wrap, since a loss may use weights, and sharded weights exist only inside `forward`."""

    def __init__(self, model: ValueModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        tree: Tree,
        terms: Sequence[Term],
        watched: np.ndarray,
        recompute: RecomputePlan | None = None,
        dropout: float = 0.0,
        seed: int = 0,
    ) -> Result:
        def head(read: np.ndarray, hidden: Tensor) -> Tensor:
            if dropout:
                hidden = hidden * dropout_mask(tree, read, hidden.shape[1], dropout, seed)
            return self.model.head(hidden)

        reads = [*(term.targets.read for term in terms), watched]
        hidden = self.model.hidden_states(tree, np.concatenate(reads), recompute=recompute)
        *parts, rest = hidden.split([len(read) for read in reads])
        losses = [
            item_losses(objective, Output(part, partial(head, targets.read)), targets.moved(tree.to_device)).sum()
            for (objective, targets), part in zip(terms, parts, strict=True)
        ]
        summed = torch.stack([loss.double() for loss in losses]) if losses else torch.zeros(0)
        return Result(summed, rest.detach(), self.model.head(rest).detach())


def item_losses(objective: Objective, output: Output, targets: Targets) -> Tensor:
    """A mean or a sum in place of each item's loss would make the result depend on the packing, unseen."""
    losses, items = objective.loss(output, targets), len(targets.counts) // objective.item_size
    if not isinstance(losses, Tensor) or losses.shape != (items,):
        found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise UserError(
            f"{type(objective).__name__}.loss must return one loss for each of the {items} items, and gave {found}. "
            "targets.mean(losses) turns tokens' losses into roll-outs'."
        )
    return losses
