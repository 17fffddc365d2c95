"""Evaluation during training: every validation roll-out once, on any number of ranks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from verifier.data.batching.dataset import RollOuts
from verifier.data.batching.sampler import Index
from verifier.data.labels import success
from verifier.evaluation import metrics
from verifier.models.values import log_odds
from verifier.objectives import Objective, Output
from verifier.objectives.base import unshared_targets
from verifier.runtime.console import log, show_table
from verifier.runtime.errors import UserError
from verifier.training.step.collate import Collator, prefetch
from verifier.training.step.losses import LossModel, item_losses


class Scored(NamedTuple):
    roll_out: int
    scores: np.ndarray
    """Log-odds at each token that has a label."""
    step_labels: np.ndarray | None
    last_logits: np.ndarray
    last_hidden: np.ndarray


@torch.no_grad()
def validate(model: LossModel, collator: Collator, step: int, bucket_starts: Sequence[int]) -> dict[str, float]:
    """The `val/` metrics, on rank 0, which also prints them."""
    data, (objective,) = collator.data, collator.objectives
    singles = objective.item_size == 1
    try:
        parts = collator.ranks.gather(_score(model.eval(), collator if singles else replace(collator, objectives=[])))
    finally:
        model.train()
    if not parts:
        return {}
    scored = sorted((item for part, _ in parts for item in part), key=lambda item: item.roll_out)
    loss = sum(total for _, total in parts) / len(scored) if singles else _loss_by_problem(objective, data, scored)
    scores = [item.scores for item in scored]
    if not np.isfinite(loss or 0) or not all(np.isfinite(row).all() for row in scores):
        log.warning("step %d gives non-finite values on the validation set, so it has no metrics", step)
        return {"val/n_rollouts": len(scored)}

    targets, problems = success(data.sampler_index.labels), data.sampler_index.groups
    last, outcomes = np.array([row[-1] for row in scores]), targets
    within = metrics.aurocs_within(last, outcomes, problems)
    values = torch.from_numpy(last).double().sigmoid().numpy()
    if stepwise := any(item.step_labels is not None for item in scored):  # Each step then counts by its own label.
        labels = [
            np.full(len(x.scores), y) if x.step_labels is None else x.step_labels
            for x, y in zip(scored, targets, strict=True)
        ]
        scores, targets = list(np.concatenate(scores)[:, None]), success(np.concatenate(labels))
    calibrates = objective.gives_probabilities and model.model.record.scale == "logit"
    figures = {
        "loss": loss,
        "n_rollouts": len(scored),
        **metrics.summarize(np.concatenate(scores), np.repeat(targets, [len(row) for row in scores])),
        "auroc_last": metrics.auroc(last, outcomes),
        "mse_ratio": metrics.mse_ratio(values, outcomes) if objective.gives_probabilities else None,
        "auroc_within": float(np.mean(within)) if within else None,
        "temperature": metrics.fit_temperature(scores, targets) if calibrates else None,
    }
    buckets = [] if stepwise else metrics.by_position(scores, targets, bucket_starts)
    _show(step, figures, buckets, len(within))
    for bucket in buckets:
        figures |= {f"pos/{bucket.start}_{bucket.stop}/{name}": value for name, value in bucket.figures.items()}
    return {f"val/{name}": value for name, value in figures.items() if value is not None}


def _score(model: LossModel, collator: Collator) -> tuple[list[Scored], float]:
    """This rank's roll-outs, and the sum of their losses."""
    scored: list[Scored] = []
    total = 0.0
    for batch in prefetch(collator.micro_batch, collator.rank_batches(np.arange(len(collator.data)))):
        reads = [path[example.labelled] for example, path in zip(batch.examples, batch.paths, strict=True)]
        losses, hidden, logits = model(batch.tree, batch.terms, reads)
        if len(batch.roll_outs) and model.context.rank == 0:
            total += losses.sum().item()
            stops = np.cumsum([len(read) for read in reads])
            scores = np.split(log_odds(model.model.as_logits(logits)).float().cpu().numpy(), stops[:-1])
            step_labels = [example.labels if example.stepwise else None for example in batch.examples]
            at_ends = (x.float().cpu().numpy() for x in (logits[stops - 1], hidden))
            scored += map(Scored, batch.roll_outs.tolist(), scores, step_labels, *at_ends)
    return scored, total


def _loss_by_problem(objective: Objective, data: RollOuts, scored: list[Scored]) -> float | None:
    """For items of several roll-outs: the mean over problems of the mean over all of a problem's items.

    There are far more pairs than roll-outs, so the model has run on each roll-out once, and only last tokens are kept.
    """
    index, means = data.sampler_index, []
    for members in metrics.by_problem(index.groups):
        chosen = members[objective.items(Index(*(column[members] for column in index))).ravel()].tolist()
        if not chosen:
            continue
        distinct = {i: data.example(scored[i].roll_out) for i in set(chosen)}
        examples = [distinct[i] for i in chosen]
        targets = unshared_targets(objective, examples)
        if targets.read.tolist() != [example.spans[-1].stop - 1 for example in examples]:
            raise UserError("to be validated, an objective on several roll-outs must read each at its last token only")
        hidden = torch.from_numpy(np.stack([scored[i].last_hidden for i in chosen]))
        logits = torch.from_numpy(np.stack([scored[i].last_logits for i in chosen]))
        output = Output.of(hidden, logits)
        means.append(item_losses(objective, output, targets).double().mean().item())
    return float(np.mean(means)) if means else None


def _show(step: int, figures: dict[str, float | None], buckets: list[metrics.Bucket], mixed: int) -> None:
    names = ("auroc", "accuracy", "brier", "calibration_error")
    rows = [[f"{b.start}-{b.stop}", b.tokens, *(b.figures[name] for name in names)] for b in buckets]
    rows.append(["all tokens", None, *(figures.get(name) for name in names)])
    rows.append(["last token", figures["n_rollouts"], figures["auroc_last"]])
    rows.append([f"last, within {mixed} problems", None, figures["auroc_within"]])
    loss = "" if figures["loss"] is None else f": loss {figures['loss']:.4f}"
    header = ["position", "tokens", "AUROC", "accuracy", "Brier", "calibration"]
    show_table(f"Validation at step {step}{loss}", header, rows)
    if (ratio := figures["mse_ratio"]) is not None and ratio >= 1:
        log.warning(f"mse_ratio is {ratio:.2f}: as an audited reward, these values are no better than a constant")
    elif ratio is not None:
        log.info(f"mse_ratio is {ratio:.2f}, where 0 is a perfect verifier and 1 the best constant")
