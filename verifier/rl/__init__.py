"""One thin adapter for each RL stack. Each takes a model's path, a server's URL, a `Scorer` or a `Client`."""
