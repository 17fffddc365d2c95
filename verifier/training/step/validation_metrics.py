"""From a validation's losses and scores to the `val/` metrics, and the table that shows them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from verifier.data.batching.dataset import RollOuts
from verifier.data.labels import success
from verifier.evaluation import metrics
from verifier.runtime.console import log, show_table


class Measured(NamedTuple):
    loss_sum: float
    items: int
    scores: dict[int, np.ndarray]
    """By roll-out: the log-odds at each token that has a label."""


class _Metrics(NamedTuple):
    overall: dict[str, float | None]
    buckets: list[metrics.Bucket]
    mixed_problems: int

    def named(self, prefix: str) -> dict[str, float]:
        found = dict(self.overall)
        for bucket in self.buckets:
            found |= {f"pos/{bucket.start}_{bucket.stop}/{name}": value for name, value in bucket.metrics.items()}
        return {f"{prefix}/{name}": value for name, value in found.items() if value is not None}


def report(
    step: int,
    data: RollOuts,
    sources: list[Measured],
    probabilities: bool,
    calibrates: bool,
    bucket_starts: Sequence[int],
) -> dict[str, float]:
    """`probabilities`: the values estimate the labels. `calibrates`: a temperature can be fitted to them too."""
    if not (overall := _metrics(data, sources, probabilities, calibrates, bucket_starts)):
        log.warning("step %d gives non-finite values on the validation set, so it has no metrics", step)
        return {"val/n_rollouts": len(data)}
    _show(step, overall)
    found = overall.named("val")
    if data.source_sizes:
        pairs = zip(data.by_source(), sources, strict=True)
        each = [_metrics(source, [measured], probabilities, False, bucket_starts) for source, measured in pairs]
        _show_sources(each)
        for number, source in enumerate(each):
            found |= source.named(f"val/source/{number}") if source else {}
    return found


def _metrics(
    data: RollOuts, parts: list[Measured], probabilities: bool, calibrates: bool, bucket_starts: Sequence[int]
) -> _Metrics | None:
    """None if a value is not finite."""
    items = sum(part.items for part in parts)
    loss = sum(part.loss_sum for part in parts) / items if items else None
    by_roll_out = {roll_out: row for part in parts for roll_out, row in part.scores.items()}
    scores = [by_roll_out[roll_out] for roll_out in data.selected.tolist()]
    if not np.isfinite(loss or 0) or not all(np.isfinite(row).all() for row in scores):
        return None

    targets = outcomes = success(data.sampler_index.labels)
    last = np.array([row[-1] for row in scores])
    within = metrics.aurocs_within(last, outcomes, data.sampler_index.groups)
    values = torch.from_numpy(last).double().sigmoid().numpy()
    if stepwise := data.has_step_labels:  # Each step then counts by its own label.
        labels = np.concatenate([data.example(roll_out).labels for roll_out in data.selected])
        scores, targets = list(np.concatenate(scores)[:, None]), success(labels)
    overall = {
        "loss": loss,
        "n_rollouts": len(data),
        **metrics.summarize(np.concatenate(scores), np.repeat(targets, [len(row) for row in scores])),
        "auroc_last": metrics.auroc(last, outcomes),
        "auroc_within": float(np.mean(within)) if within else None,
        "mse_ratio": metrics.mse_ratio(values, outcomes) if probabilities else None,
        "temperature": metrics.fit_temperature(scores, targets) if calibrates else None,
    }
    return _Metrics(overall, [] if stepwise else metrics.by_position(scores, targets, bucket_starts), len(within))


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
    if (ratio := overall["mse_ratio"]) is not None and ratio >= 1 and step:
        log.warning(f"mse_ratio is {ratio:.2f}: as an audited reward, these values are no better than a constant")
    elif ratio is not None:
        log.info(f"mse_ratio is {ratio:.2f}, where 0 is a perfect verifier and 1 the best constant")


def _show_sources(sources: list[_Metrics | None]) -> None:
    names = ("n_rollouts", "loss", "auroc_last", "auroc_within", "mse_ratio")
    rows = [[number, *(x.overall[name] for name in names)] for number, x in enumerate(sources) if x]
    show_table("By source", ["source", "roll-outs", "loss", "AUROC", "within problems", "mse_ratio"], rows)
