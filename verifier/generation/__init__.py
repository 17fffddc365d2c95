"""Making roll-outs."""
