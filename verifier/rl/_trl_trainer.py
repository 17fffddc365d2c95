"""What the reward asks of the TRL trainer that calls it: advantages that keep its meaning, and logs that add up."""

import inspect
import warnings
from collections.abc import Callable
from statistics import fmean
from typing import Any

from verifier.rl._audit import Audit
from verifier.rl._reward import group_scaling_message
from verifier.runtime.errors import UserError

MIN_AUDITS_TO_SCALE = 8
"""With fewer expected in a batch, a correction dominates the deviation that it is divided by."""
COUNTS = ("audit/judged", "audit/failures")


def find_trainer(log_metric: Any) -> Any:
    """TRL passes no trainer, only one of its methods. If a wrapper has hidden that, the trainer is a caller."""
    found, frame = getattr(log_metric, "__self__", None), inspect.currentframe()
    while frame and not hasattr(found, "reward_funcs"):
        found = frame.f_locals.get("self") if frame.f_code.co_name == "_calculate_rewards" else None
        frame = frame.f_back
    return found if hasattr(found, "reward_funcs") else None


def weight_of(reward: Any, trainer: Any) -> float:
    """In the trainer's sum of rewards. One that is wrapped cannot be found there, and counts as 1."""
    weights = zip(trainer.reward_funcs, trainer.reward_weights.tolist(), strict=False)
    return next((weight for function, weight in weights if function is reward), 1.0)


def disable_reward_scaling(trainer: Any, audit: Audit | None) -> None:
    """Where it would blow up the noise among close values and shrink a correction: by group, or by a small batch."""
    if audit and getattr(trainer, "multi_objective_aggregation", None) == "normalize_then_sum":
        raise UserError(group_scaling_message('set GRPOConfig(multi_objective_aggregation="sum_then_normalize")'))
    scaling = getattr(trainer, "scale_rewards", None)
    too_few = scaling == "batch" and audit and trainer.args.generation_batch_size * audit.least < MIN_AUDITS_TO_SCALE
    if scaling == "group" or too_few:
        trainer.scale_rewards = "none"
        what = "a batch with too few audits" if too_few else "each group"
        message = f'training goes on with scale_rewards="none", as scaling {what} rewards hacking the verifier'
        warnings.warn(message, stacklevel=4)


def guard_unseen_trainer(audit: Audit, is_grpo: bool) -> None:
    """`AsyncGRPOTrainer` gives a reward nothing by which to reach it, and neither does the user's own loop."""
    unseen = "the reward cannot see its trainer's settings, and"
    if is_grpo and audit.most < 1:
        cure = "pass it the trainer's own log_metric, or let the audit share rise to 1, as it does by default"
        raise UserError(f"{unseen} {group_scaling_message(cure)}")
    cure = "if this is TRL's AsyncGRPOTrainer, set its loop_cls to verifier.rl.trl.CenteredRolloutLoop"
    warnings.warn(f"{unseen} {group_scaling_message(cure, audit)}", stacklevel=4)


def is_validating(trainer: Any) -> bool:
    return hasattr(trainer, "model") and not trainer.model.training


def log_audit(
    log_metric: Callable[[str, float], None], trainer: Any, metrics: dict[str, float], values: list[float]
) -> None:
    """TRL averages a metric over ranks and steps, while a count must be the latest total of all ranks."""
    log_metric("audit/value", fmean(values))
    if is_validating(trainer):
        return
    if hasattr(trainer, "accelerator"):
        for name in COUNTS:
            trainer._metrics["train"].pop(name, None)
            metrics[name] *= trainer.accelerator.num_processes
    for name, number in metrics.items():
        log_metric(name, number)
