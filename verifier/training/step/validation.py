"""Validation: training's own forward pass and loss, with no gradient, on any number of ranks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from verifier.models.values import log_odds
from verifier.objectives import Objective, Output, Targets
from verifier.training.step.collate import Collator, prefetch
from verifier.training.step.losses import LossModel
from verifier.training.step.validation_metrics import Measured, report

MOST_IN_ITEMS = 1024
"""Pairs far outnumber roll-outs. The loss is over a sample of them, with this many roll-outs or the set's size."""


class _Reader(Objective):
    """A term that adds nothing to the loss, and keeps the logits at each token that has a label."""

    logits: Tensor

    def loss(self, output: Output, targets: Targets) -> Tensor:
        self.logits = output.logits
        return output.logits.new_zeros(len(targets.counts))


@torch.no_grad()
def validate(
    model: LossModel, objective: Objective, collator: Collator, step: int, bucket_starts: Sequence[int]
) -> dict[str, float]:
    """The `val/` metrics, on rank 0, which also prints them."""
    try:
        sources = [_measure(model.eval(), objective, replace(collator, data=x)) for x in collator.data.by_source()]
    finally:
        model.train()
    if not collator.ranks.first:
        return {}
    calibrates = objective.gives_probabilities and model.model.record.scale == "logit"
    return report(step, collator.data, sources, objective.gives_probabilities, calibrates, bucket_starts)


def _measure(model: LossModel, objective: Objective, collator: Collator) -> Measured:
    """The loss over the objective's items, and every roll-out's scores. All ranks' work ends up on rank 0."""
    data, reader = collator.data, _Reader()
    items = objective.items(data.sampler_index)
    if items.size > (most := max(MOST_IN_ITEMS, len(data))):
        items = items[np.sort(np.random.RandomState(0).permutation(len(items))[: most // objective.item_size])]
    in_no_item = np.setdiff1d(np.arange(len(data)), items)

    loss, scores = 0.0, dict[int, np.ndarray]()
    for chosen, objectives in ((items, [objective, reader]), (in_no_item, [reader])):
        collator = replace(collator, objectives=objectives)
        for micro in prefetch(collator.micro_batch, collator.rank_batches(chosen) if len(chosen) else []):
            losses = model(micro.tree, micro.terms)
            if len(micro.roll_outs) and model.context.rank == 0:
                loss += losses[0].item()
                found = log_odds(model.model.as_logits(reader.logits)).float().cpu().numpy()
                stops = micro.terms[-1].targets.counts.cumsum(0).tolist()
                scores.update(zip(micro.roll_outs.tolist(), np.split(found, stops[:-1]), strict=True))
    parts = collator.ranks.gather((loss, scores))
    return Measured(sum(loss for loss, _ in parts), len(items), {i: x for _, part in parts for i, x in part.items()})
