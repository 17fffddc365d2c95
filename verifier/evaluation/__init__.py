"""How good a value model is: metrics and answer selection."""
