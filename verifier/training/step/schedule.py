"""What follows from a step's number: its learning rate and its random numbers."""

import math

import numpy as np

from verifier.training.config import OptimizerConfig


def learning_rate(step: int, config: OptimizerConfig) -> float:
    """Linear warm-up, then a cosine down to a tenth of the peak. `step` counts from 1."""
    if config.disable_lr_schedule:
        return config.max_lr
    warmup = math.ceil(config.num_steps / 20) if config.warmup_steps is None else config.warmup_steps
    warmup = min(max(warmup, 1), config.num_steps)
    if step <= warmup:
        return config.max_lr * step / warmup
    done = min(1, (step - warmup) / max(1, config.num_steps - warmup))
    return config.max_lr * (0.1 + 0.9 * (1 + math.cos(math.pi * done)) / 2)


def step_seed(seed: int, step: int, stream: int) -> int:
    """With a seed for each step, no generator's state needs saving."""
    return int(np.random.SeedSequence([seed, step, stream]).generate_state(1)[0])
