"""A run on disk: its inputs, its folder, checkpoints, resuming and trackers."""
