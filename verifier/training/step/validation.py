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

LAST_TOKENS_ONLY = "to be validated, an objective on several roll-outs must read each at its last token only"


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
    collator = collator if objective.item_size == 1 else replace(collator, objectives=[])
    try:
        gathered = [collator.ranks.gather(_score(model.eval(), replace(collator, data=x))) for x in data.by_source()]
    finally:
        model.train()
    if not gathered[0]:
        return {}
    calibrates = objective.gives_probabilities and model.model.record.scale == "logit"
    whole = _metrics(objective, data, [part for parts in gathered for part in parts], bucket_starts, calibrates)
    if not whole:
        log.warning("step %d gives non-finite values on the validation set, so it has no metrics", step)
        return {"val/n_rollouts": len(data)}
    _show(step, whole)
    found = whole.named("val")
    if data.source_sizes:
        sources = [_metrics(objective, *pair, bucket_starts) for pair in zip(data.by_source(), gathered, strict=True)]
        _show_sources(sources)
        for number, source in enumerate(sources):
            found |= source.named(f"val/source/{number}") if source else {}
    return found


class _Metrics(NamedTuple):
    overall: dict[str, float | None]
    buckets: list[metrics.Bucket]
    mixed_problems: int

    def named(self, prefix: str) -> dict[str, float]:
        found = dict(self.overall)
        for bucket in self.buckets:
            found |= {f"pos/{bucket.start}_{bucket.stop}/{name}": value for name, value in bucket.metrics.items()}
        return {f"{prefix}/{name}": value for name, value in found.items() if value is not None}


def _metrics(
    objective: Objective,
    data: RollOuts,
    parts: list[tuple[list[Scored], float]],
    bucket_starts: Sequence[int],
    calibrates: bool = False,
) -> _Metrics | None:
    """From what `_score` gave on each rank. None if a value is not finite."""
    scored = sorted((item for part, _ in parts for item in part), key=lambda item: item.roll_out)
    singles = objective.item_size == 1
    loss = sum(total for _, total in parts) / len(scored) if singles else _loss_by_problem(objective, data, scored)
    scores = [item.scores for item in scored]
    if not np.isfinite(loss or 0) or not all(np.isfinite(row).all() for row in scores):
        return None

    targets = outcomes = success(data.sampler_index.labels)
    last = np.array([row[-1] for row in scores])
    within = metrics.aurocs_within(last, outcomes, data.sampler_index.groups)
    values = torch.from_numpy(last).double().sigmoid().numpy()
    if stepwise := any(item.step_labels is not None for item in scored):  # Each step then counts by its own label.
        labels = [
            np.full(len(x.scores), y) if x.step_labels is None else x.step_labels
            for x, y in zip(scored, outcomes, strict=True)
        ]
        scores, targets = list(np.concatenate(scores)[:, None]), success(np.concatenate(labels))
    overall = {
        "loss": loss,
        "n_rollouts": len(scored),
        **metrics.summarize(np.concatenate(scores), np.repeat(targets, [len(row) for row in scores])),
        "auroc_last": metrics.auroc(last, outcomes),
        "auroc_within": float(np.mean(within)) if within else None,
        "mse_ratio": metrics.mse_ratio(values, outcomes) if objective.gives_probabilities else None,
        "temperature": metrics.fit_temperature(scores, targets) if calibrates else None,
    }
    return _Metrics(overall, [] if stepwise else metrics.by_position(scores, targets, bucket_starts), len(within))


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
            raise UserError(LAST_TOKENS_ONLY)
        hidden = torch.from_numpy(np.stack([scored[i].last_hidden for i in chosen]))
        logits = torch.from_numpy(np.stack([scored[i].last_logits for i in chosen]))
        output = Output.of(hidden, logits)
        means.append(item_losses(objective, output, targets).double().mean().item())
    return float(np.mean(means)) if means else None


def _show(step: int, found: _Metrics) -> None:
    overall, buckets, mixed = found
    names = ("auroc", "accuracy", "brier", "calibration_error")
    rows = [[f"{b.start}-{b.stop}", b.tokens, *(b.metrics[name] for name in names)] for b in buckets]
    rows.append(["all tokens", None, *(overall.get(name) for name in names)])
    rows.append(["last token", overall["n_rollouts"], overall["auroc_last"]])
    rows.append([f"auroc_within (problems: {mixed})", None, overall["auroc_within"]])
    loss = "" if overall["loss"] is None else f": loss {overall['loss']:.4f}"
    header = ["position", "tokens", "AUROC", "accuracy", "Brier", "calibration error"]
    show_table(f"Validation at step {step}{loss}", header, rows)
    if (ratio := overall["mse_ratio"]) is not None and ratio >= 1:
        log.warning(f"mse_ratio is {ratio:.2f}: as an audited reward, these values are no better than a constant")
    elif ratio is not None:
        log.info(f"mse_ratio is {ratio:.2f}, where 0 is a perfect verifier and 1 the best constant")


def _show_sources(sources: list[_Metrics | None]) -> None:
    names = ("n_rollouts", "loss", "auroc_last", "auroc_within", "mse_ratio")
    rows = [[number, *(x.overall[name] for name in names)] for number, x in enumerate(sources) if x]
    show_table("By source", ["source", "roll-outs", "loss", "AUROC", "within problems", "mse_ratio"], rows)
