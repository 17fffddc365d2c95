"""Losses, one to a file. The names in `__all__` are public, for a loss of your own."""

from verifier.objectives.base import Objective, Output, Targets
from verifier.objectives.outcome import Outcome
from verifier.objectives.pairwise import Pairwise

__all__ = ["Objective", "Outcome", "Output", "Pairwise", "Targets"]
