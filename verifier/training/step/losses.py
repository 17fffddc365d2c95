"""The objectives of a run, and the module that takes a micro-batch to their losses."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from verifier.data.render.prompt_format import PromptFormat
from verifier.models.dropout import TokenDropout
from verifier.models.head_record import Scale
from verifier.models.tree import Tree
from verifier.models.value_model import ValueModel
from verifier.objectives import Objective, Outcome, Output, Pairwise, Targets
from verifier.objectives.balance import Balanced
from verifier.objectives.last_token import LastToken
from verifier.objectives.next_token import NextToken
from verifier.objectives.prompt_value import WEIGHT as PROMPT_WEIGHT
from verifier.objectives.prompt_value import PromptValue
from verifier.objectives.regression import Regression
from verifier.objectives.split_output import SplitOutput
from verifier.runtime.errors import UserError
from verifier.runtime.plugins import import_named
from verifier.runtime.ranks import ContextGroup
from verifier.training.config import TrainerConfig
from verifier.training.step.model_setup import head_kind
from verifier.training.step.recompute import RecomputePlan, in_chunks


def choose_objective(config: TrainerConfig, base: Path) -> Objective:
    """From Python, `config.loss.objective` may be the class or the object itself."""
    if not config.loss.objective:
        head = head_kind(config, base)
        return Pairwise() if config.loss.train_bt_model else Regression() if head == "linear" else Outcome()
    named: Any = config.loss.objective
    named = import_named(named, "--objective") if isinstance(named, str) else named
    try:
        objective = named() if isinstance(named, type) else named
    except TypeError as error:
        raise UserError(f"--objective {config.loss.objective} cannot be made: {error}") from error
    if not isinstance(objective, Objective):
        raise UserError(f"--objective {config.loss.objective} is not a verifier.objectives.Objective")
    return objective


class Loss(NamedTuple):
    metric: str
    objective: Objective
    weight: float


def step_losses(
    objective: Objective,
    model: ValueModel,
    scale: Scale,
    prompt_format: PromptFormat | None,
    config: TrainerConfig,
    balanced_from: float | None = None,
) -> list[Loss]:
    """The objective, and then the auxiliary losses that are on."""
    losses = [Loss("train/loss", objective, 1)]
    if config.loss.last_token_weight:
        if scale != "logit":
            raise UserError("--last-token-weight needs a head that gives logits")
        losses.append(Loss("train/last_token_loss", LastToken(), config.loss.last_token_weight))
    if balanced_from:
        losses = [loss._replace(objective=Balanced(loss.objective, balanced_from)) for loss in losses]
    if config.loss.lm_loss_weight:
        losses.append(Loss("train/lm_loss", NextToken(model), config.loss.lm_loss_weight))
    if config.loss.prompt_value:
        ending = prompt_format.generation_prompt_ids if prompt_format else np.empty(0)
        losses.append(Loss("train/prompt_loss", PromptValue(scale, ending), PROMPT_WEIGHT))
    return losses


class Term(NamedTuple):
    objective: Objective
    targets: Targets


class LossModel(nn.Module):
    """What DDP and FSDP wrap, since a loss may use weights, and sharded weights exist only inside `forward`."""

    def __init__(self, model: ValueModel, context: ContextGroup) -> None:
        super().__init__()
        self.model, self.context = model, context

    def forward(
        self,
        tree: Tree,
        terms: Sequence[Term],
        recompute: RecomputePlan | None = None,
        dropout: float = 0.0,
        seed: int = 0,
    ) -> Tensor:
        """For each term, the sum of its items' losses.

        Every rank of a context group gets the same result, and its own tokens' part of the gradient.
        """
        tree = tree.split_over(self.context)
        drop = TokenDropout(tree, self.model.backbone.width, dropout, seed) if dropout else None

        def head(read: np.ndarray, hidden: Tensor) -> Tensor:
            def logits(part: Tensor, rows: slice) -> Tensor:
                return self.model.head(drop(part, read[rows]) if drop else part)

            return in_chunks(logits, hidden) if recompute and recompute.chunked else logits(hidden, slice(None))

        reads = [term.targets.read for term in terms]
        held = [read[tree.split.holds(read)] for read in reads]
        hidden = self.model.hidden_states(tree, np.concatenate(held), recompute=recompute)
        losses = []
        for (objective, targets), tokens, states in zip(terms, held, hidden.split([*map(len, held)]), strict=True):
            output = SplitOutput(states, partial(head, tokens), tree, targets.read)
            losses.append(item_losses(objective, output, targets.moved(tree.to_device)).sum().double())
        return torch.stack(losses)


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
