"""The training loop and what surrounds it: schedule, parallelism, checkpoints and trackers."""
