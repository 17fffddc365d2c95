"""Evaluation during training: every validation roll-out once, on any number of ranks."""

import math
from typing import NamedTuple

import numpy as np
import torch

from verifier.data.labels import success
from verifier.evaluation import metrics
from verifier.models.value_model import ValueModel
from verifier.models.values import log_odds, outcome_losses
from verifier.runtime.console import log, show_table
from verifier.training.collate import Collator, prefetch


class Scored(NamedTuple):
    roll_out: int
    loss: float
    scores: np.ndarray


def validate(model: ValueModel, collator: Collator, step: int) -> dict[str, float]:
    """The `val/` figures, on rank 0, which also prints them."""
    parts = collator.ranks.gather(_score_own(model, collator))
    if not parts:
        return {}
    scored = sorted((item for part in parts for item in part), key=lambda item: item.roll_out)
    if not all(math.isfinite(item.loss) for item in scored):
        log.warning("step %d gives non-finite values on the validation set, so it has no figures", step)
        return {"val/n_rollouts": len(scored)}

    ids, scores = [item.roll_out for item in scored], [item.scores for item in scored]
    targets, problems = success(collator.data.index["label"][ids]), collator.data.index["problem"][ids]
    last, correct = np.array([row[-1] for row in scores]), targets >= 0.5
    within = metrics.aurocs_within(last, correct, problems)
    losses = _pair_losses(last, correct, problems) if collator.config.train_bt_model else [x.loss for x in scored]
    figures = {
        "loss": float(np.mean(losses)) if losses else None,
        "n_rollouts": len(scored),
        **metrics.summarize(np.concatenate(scores), np.repeat(targets, [len(row) for row in scores])),
        "auroc_last": metrics.auroc(last, correct),
        "auroc_within": float(np.mean(within)) if within else None,
        "temperature": None if collator.config.train_bt_model else metrics.fit_temperature(scores, targets),
    }
    buckets = metrics.by_position(scores, targets, collator.config.eval_buckets)
    _show(step, figures, buckets, len(within))
    for bucket in buckets:
        figures |= {f"pos/{bucket.start}_{bucket.stop}/{name}": value for name, value in bucket.figures.items()}
    return {f"val/{name}": value for name, value in figures.items() if value is not None}


@torch.no_grad()
def _score_own(model: ValueModel, collator: Collator) -> list[Scored]:
    model.eval()
    scored = []
    for batch in prefetch(collator.micro_batch, collator.rank_batches(collator.data.selected[:, None])):
        logits = model(batch.tree, batch.read).logits
        losses = outcome_losses(logits, batch.tree.to_device(batch.labels)).cpu().numpy()
        scores = log_odds(logits).cpu().numpy()
        for roll_out, stop, count in zip(batch.roll_outs, np.cumsum(batch.counts), batch.counts, strict=True):
            own = slice(stop - count, stop)
            scored.append(Scored(int(roll_out), float(losses[own].mean(dtype=np.float64)), scores[own]))
    model.train()
    return scored


def _pair_losses(last: np.ndarray, correct: np.ndarray, problems: np.ndarray) -> list[float]:
    """For each problem with both outcomes, the Bradley-Terry loss over all its pairs."""
    sides = ((last[own][correct[own]], last[own][~correct[own]]) for own in metrics.by_problem(problems))
    return [float(np.logaddexp(0, bad[:, None] - good).mean()) for good, bad in sides if len(good) and len(bad)]


def _show(step: int, figures: dict[str, float | None], buckets: list[metrics.Bucket], mixed: int) -> None:
    names = ("auroc", "accuracy", "brier", "calibration_error")
    rows = [[f"{b.start}-{b.stop}", b.tokens, *(b.figures[name] for name in names)] for b in buckets]
    rows.append(["all tokens", None, *(figures.get(name) for name in names)])
    rows.append(["last token", figures["n_rollouts"], figures["auroc_last"]])
    rows.append([f"last, within {mixed} problems", None, figures["auroc_within"]])
    loss = "" if figures["loss"] is None else f": loss {figures['loss']:.4f}"
    header = ["position", "tokens", "AUROC", "accuracy", "Brier", "calibration"]
    show_table(f"Validation at step {step}{loss}", header, rows)
