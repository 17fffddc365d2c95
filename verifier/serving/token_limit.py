"""The limit on a request's tokens. A request that is far over it is refused without being tokenised."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any

import numpy as np
from fastapi import HTTPException

from verifier.data.example import Example
from verifier.data.limits import check_text
from verifier.data.transcript import Transcript
from verifier.inference.base import Extras
from verifier.inference.encoder import Encoder

_WINDOWS, _WINDOW = 256, 512  # A sample of the text is this many stretches of this many characters.
_STANDARD_ERRORS = 5


@dataclass(frozen=True)
class TokenLimit:
    encoder: Encoder
    limit: int

    def encode(self, transcripts: Sequence[Transcript], extras: Extras, abandoned: Event) -> list[Example | None]:
        """Stops as soon as the count passes the limit, or nobody waits for the result."""
        self._check_sample(transcripts)
        examples, tokens = [], 0
        for example in self.encoder.each(transcripts, extras):
            if abandoned.is_set():
                return []
            self._check(tokens := tokens + (len(example.ids) if example else 0))
            examples.append(example)
        return examples

    def check_lengths(self, lengths: Iterable[float]) -> None:
        """`lengths`: for each roll-out, the tokens that it has at least. Those that will be cut off do not count."""
        if self.encoder.overlong == "truncate":
            lengths = (min(x, self.encoder.max_length) for x in lengths)
        if self.encoder.overlong != "skip":  # Any of them may turn out too long to be scored.
            self._check(int(sum(lengths)))

    def _check(self, tokens: int) -> None:
        if tokens > self.limit:
            raise HTTPException(413, f"{tokens} tokens or more are over a request's limit of {self.limit}")

    def _check_sample(self, transcripts: Sequence[Transcript]) -> None:
        """Tokenising up to the limit takes seconds, and a random sample of the text gives its rate in milliseconds."""
        if not (own := self.encoder.prompt_format):
            return
        texts = [
            [
                *map(own.endings.unpad_start, _texts(item.prompt, replies=False)),
                *map(own.endings.unpad_end, _texts(item.completion, replies=True)),
            ]
            for item in transcripts
        ]
        sizes = np.array([sum(map(len, parts)) for parts in texts])
        if sizes.sum() < max(self.limit, 2 * _WINDOWS * _WINDOW):
            return
        random, windows = np.random.default_rng(0), []
        for row in random.choice(len(texts), _WINDOWS, p=sizes / sizes.sum()):
            text = "".join(texts[row])
            start = random.integers(max(1, len(text) - _WINDOW))
            windows.append(check_text(text[start : start + _WINDOW]))
        counts = np.array([len(ids) for ids in own.tokenize(windows)])
        rates = (counts - 2) / [len(window) for window in windows]  # Each edge of a window may split a token.
        self.check_lengths(sizes * (rates.mean() - _STANDARD_ERRORS * rates.std() / _WINDOWS**0.5))


def _texts(item: Any, replies: bool) -> Iterator[str]:
    """What is sure to be tokenised. A chat template may leave out the reasoning of a prompt's replies."""
    if isinstance(item, str):
        yield item
    elif isinstance(item, list) and item and not isinstance(item[0], int):
        for part in item:
            yield from _texts(part, replies)
    elif isinstance(item, dict) and (replies or item.get("role") != "assistant"):
        yield from _texts(item.get("content") or item.get("text"), replies)
