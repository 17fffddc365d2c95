"""The value model, its tree attention and its objectives."""
