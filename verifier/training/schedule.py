"""The learning rate: linear warm-up, then a cosine down to a tenth of the peak."""

import math

from verifier.training.config import TrainConfig


def learning_rate(step: int, config: TrainConfig) -> float:
    """The rate of `step`, which counts from 1."""
    if config.disable_lr_schedule:
        return config.max_lr
    warmup = math.ceil(config.num_steps / 20) if config.warmup_steps is None else config.warmup_steps
    warmup = min(max(warmup, 1), config.num_steps)
    if step <= warmup:
        return config.max_lr * step / warmup
    done = (step - warmup) / (config.num_steps - warmup)
    return config.max_lr * (0.1 + 0.9 * (1 + math.cos(math.pi * done)) / 2)
