"""The auxiliary loss at a roll-out's last token: where it is scored, and otherwise one token among hundreds."""

from verifier.objectives.outcome import Outcome
from verifier.objectives.pairwise import Pairwise


class LastToken(Outcome):
    targets = Pairwise.targets
