"""The padding around a decoded text, and the tokens at which a policy stops."""

from typing import Any

_STOPS = (  # Models stop at these too, where their vocabulary has them.
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|call|>", "<|return|>", "<|tool_response>", "<|observation|>", "<|user|>"),
)


class Endings:
    def __init__(self, tokenizer: Any, end_of_turn: str) -> None:
        added = {token.content for token in tokenizer.backend_tokenizer.get_added_tokens_decoder().values()}
        self._pad: str = tokenizer.pad_token or ""
        self._stops = tuple(token for token in (end_of_turn, tokenizer.eos_token, *added.intersection(_STOPS)) if token)

    def has_stopped(self, text: str) -> bool:
        return text.rstrip().endswith(self._stops)

    def unpad_start(self, text: str) -> str:
        start = 0
        while self._pad and text.startswith(self._pad, start):
            start += len(self._pad)
        return text[start:]

    def unpad_end(self, text: str) -> str:
        """Where the pad token is a stop token too, the first may be the one that the policy wrote."""
        stop = len(text)
        while self._pad and text.endswith(self._pad, 0, stop):
            stop -= len(self._pad)
        if stop < len(text) and self._pad in self._stops and not self.has_stopped(text[:stop]):
            stop += len(self._pad)
        return text[:stop]
