"""What an audit asks of the TRL trainer that calls it: advantages that keep its correction, and logs that add up."""

import warnings
from collections.abc import Callable
from statistics import fmean
from typing import Any

from verifier.rl._reward import group_scaling_message
from verifier.runtime.errors import UserError

MIN_AUDITS_TO_SCALE = 8
"""With fewer expected in a batch, a correction dominates the deviation that it is divided by."""
COUNTS = ("audit/judged", "audit/failures")


def disable_reward_scaling(trainer: Any, share: float) -> None:
    """Refuse scaling by group, and turn off scaling by a batch that is too small."""
    args = trainer.args
    if getattr(args, "multi_objective_aggregation", None) == "normalize_then_sum":
        raise UserError(group_scaling_message('set GRPOConfig(multi_objective_aggregation="sum_then_normalize")'))
    scaling = getattr(args, "scale_rewards", None)
    if scaling == "group":
        cure = 'set GRPOConfig(scale_rewards="none"), or scale_rewards="batch" if batches are large'
        raise UserError(group_scaling_message(cure))
    too_few = scaling == "batch" and args.generation_batch_size * share < MIN_AUDITS_TO_SCALE
    if too_few and trainer.scale_rewards != "none":
        trainer.scale_rewards = "none"
        warnings.warn(
            f"a batch of {args.generation_batch_size} roll-outs holds too few audits to be scaled by its deviation, "
            'which would reward hacking the verifier. Training goes on with scale_rewards="none".',
            stacklevel=4,
        )


def warn_of_unseen_trainer() -> None:
    """`AsyncGRPOTrainer` gives a reward nothing by which to reach it."""
    cure = "if this is TRL's AsyncGRPOTrainer, set its loop_cls to verifier.rl.trl.CenteredRolloutLoop"
    warnings.warn(f"the reward cannot see its trainer's settings, and {group_scaling_message(cure)}", stacklevel=4)


def is_validating(trainer: Any) -> bool:
    return hasattr(trainer, "model") and not trainer.model.training


def log_audit(log_metric: Callable[[str, float], None], metrics: dict[str, float], values: list[float]) -> None:
    """TRL averages a metric over ranks and steps, while a count must be the latest total of all ranks."""
    trainer = getattr(log_metric, "__self__", None)
    log_metric("audit/value", fmean(values))
    if is_validating(trainer):
        return
    if trainer is not None and hasattr(trainer, "accelerator"):
        for name in COUNTS:
            trainer._metrics["train"].pop(name, None)
            metrics[name] *= trainer.accelerator.num_processes
    for name, number in metrics.items():
        log_metric(name, number)
