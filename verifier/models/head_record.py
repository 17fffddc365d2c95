"""What a head has learnt: at which tokens, on what scale, and to what length. Training writes it; readers ask it."""

from dataclasses import dataclass
from typing import Literal

Tokens = Literal["all", "last", "steps", "some", "chat_end", "step_token", "none"]
Scale = Literal["logit", "value"]

_TRAINED_AT: dict[Tokens, str] = {
    "last": "each roll-out's last token",
    "steps": "the last token of each step",
    "some": "the tokens that its own objective chose",
    "chat_end": "the end of whole chats",
    "step_token": "its step token",
}


@dataclass(frozen=True)
class HeadRecord:
    tokens: Tokens = "all"
    """all: each that the policy wrote. chat_end and step_token are for other people's models, none for a new head."""
    scale: Scale = "logit"
    """logit: the value is the output's sigmoid or softmax. value: it is the output itself, clamped to [0, 1]."""
    max_length: int | None = None
    prompt_value: bool = False
    """A prompt's last token was trained too."""
    reference_key: str | None = None
    """The column of the reference that it reads before each prompt."""

    def warning(self, use: str, at_steps: bool = False) -> str | None:
        """For a `use` that reads inside a roll-out: what to tell the user, if those tokens were not trained."""
        if self.tokens not in _TRAINED_AT or (at_steps and self.tokens in ("steps", "step_token")):
            return None
        return f"this model was trained only at {_TRAINED_AT[self.tokens]}, so {use} will rest on untrained tokens"
