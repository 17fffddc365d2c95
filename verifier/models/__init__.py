"""The value model and its tree attention."""
