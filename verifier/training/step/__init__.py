"""What one training step is made of: micro-batches, losses, memory, parallelism and the optimiser."""
