"""`Client`: `Scorer`'s methods over HTTP. It needs httpx and tokenizers, and no torch."""

import json
import os
import random
import threading
import time
import warnings
from collections.abc import Sequence
from typing import Any

import httpx
from tokenizers import Tokenizer

from verifier.data.transcript import Transcript
from verifier.inference.base import Extras, Score, Scoring
from verifier.runtime.errors import RunError, UserError

_ITEMS_A_REQUEST = 256
_RANDOM = random.SystemRandom()  # It leaves the caller's seeded generator alone, and differs between forks.
_REST = 10.0  # seconds for which a replica that failed is tried last
_CERTIFICATES = httpx.create_ssl_context()  # slow to load, so made once
_own = threading.local()


class _TooLarge(UserError):
    pass


class Client(Scoring):
    """Spreads calls over the replicas at `urls`, and moves on when one fails. It pickles, and threads may share it.

    It raises ValueError for input that is refused, and RuntimeError once `retries` more rounds have failed or if
    the replicas serve different weights.
    """

    def __init__(
        self, urls: str | Sequence[str], *, api_key: str | None = None, timeout: float = 600.0, retries: int = 6
    ) -> None:
        self._urls = [url.strip().rstrip("/") for url in (urls.split(",") if isinstance(urls, str) else urls)]
        if not self._urls or not all(url.startswith(("http://", "https://")) for url in self._urls) or retries < 0:
            raise UserError("a client needs URLs that start with http:// or https://, and retries of 0 or more")
        self._api_key, self._timeout, self._retries = api_key, timeout, retries
        self._failed_at = dict.fromkeys(self._urls, -_REST)
        self._weights: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_failed_at": dict.fromkeys(self._urls, -_REST)}

    def _details(self, transcripts: list[Transcript], extras: Extras) -> list[Score | None]:
        starts = range(0, len(transcripts), _ITEMS_A_REQUEST)
        return [x for i in starts for x in self._score(transcripts[i : i + _ITEMS_A_REQUEST], i, extras)]

    def adds_to_prompts(self) -> bool:
        return self._call("/health").get("adds_to_prompts", True)  # An older server does not say, and may.

    def tokenizer(self) -> Tokenizer | None:
        content = self._call("/v1/tokenizer")
        return content and Tokenizer.from_str(json.dumps(content))

    def _score(self, transcripts: list[Transcript], offset: int, extras: Extras) -> list[Score | None]:
        try:
            answer = self._call("/v1/score", json.dumps(_body(transcripts, extras), default=_as_list))
        except UserError as error:
            if isinstance(error, _TooLarge) and (half := len(transcripts) // 2):
                return self._score(transcripts[:half], offset, extras) + self._score(
                    transcripts[half:], offset + half, extras
                )
            raise UserError(f"counting from item {offset}: {error}" if offset else str(error)) from None
        try:
            if "warning" in answer:
                warnings.warn(str(answer["warning"]), stacklevel=1)  # From one place, Python shows it once.
            return _scores(answer, len(transcripts), extras)
        except (KeyError, TypeError, ValueError) as error:
            raise RunError(f"the answer is not a verifier server's: {str(answer)[:200]}") from error

    def _call(self, route: str, body: str | None = None) -> Any:
        key, timeout = self._api_key or os.environ.get("VERIFIER_API_KEY"), httpx.Timeout(self._timeout, connect=5)
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        faults: dict[str, str] = {}
        for attempt in range(self._retries + 1):
            time.sleep(attempt and min(0.25 * 2**attempt, 10) * _RANDOM.uniform(0.5, 1))
            rested = time.monotonic() - _REST
            for url in sorted(self._urls, key=lambda url: (self._failed_at[url] > rested, _RANDOM.random())):
                try:
                    response = _http().request(
                        "POST" if body else "GET", url + route, content=body, headers=headers, timeout=timeout
                    )
                    answer = response.json() if response.is_success else None
                except (httpx.TransportError, ValueError) as error:
                    faults[url] = f"{type(error).__name__}: {error}"
                else:
                    if response.is_success:
                        self._check_weights(url, _weights_in(answer))
                        return answer
                    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in response.text[:500])
                    faults[url] = f"{response.status_code} {text}"
                    if response.is_client_error and response.status_code not in (408, 429):
                        raise (_TooLarge if response.status_code == 413 else UserError)(f"{url} answered {faults[url]}")
                self._failed_at[url] = time.monotonic()
        raise RunError(
            f"no verifier server could score: {'; '.join(f'{url}: {fault}' for url, fault in faults.items())}"
        )

    def _check_weights(self, url: str, weights: str | None) -> None:
        """Weights other than the last answer's are accepted only if no replica that is up names different ones."""
        if weights in (None, self._weights):
            return
        for other in self._urls:
            if other != url and (theirs := _weights_at(other)) not in (None, weights):
                raise RunError(
                    f"the replicas serve different weights: {weights!r} at {url}, and {theirs!r} at {other}. "
                    "Start them all on one checkpoint's folder."
                )
        if self._weights not in (None, weights):
            warnings.warn(
                f"the weights changed from {self._weights!r} to {weights!r} at {url}, "
                "so values from now on are not comparable with earlier ones",
                stacklevel=2,
            )
        self._weights = weights


def _body(transcripts: list[Transcript], extras: Extras) -> dict[str, Any]:
    """Only the fields that are in use, as an older server refuses those that it does not know."""
    body: dict[str, Any] = {
        "prompts": [item.prompt for item in transcripts],
        "completions": [item.completion for item in transcripts],
        "finished": [item.finished for item in transcripts],
    }
    if extras.prompts_only:
        del body["completions"]
    tools, options = [item.tools for item in transcripts], [item.template_kwargs for item in transcripts]
    for name, column in (("tools", tools), ("chat_template_kwargs", options)):
        if any(column):
            body[name] = column[0] if len({repr(x) for x in column}) == 1 else column
    return body | {name: True for name, wanted in extras._asdict().items() if wanted}


def _scores(answer: Any, count: int, extras: Extras) -> list[Score | None]:
    columns = [answer[name] for name in ("values", "probabilities", "truncated")]
    for name, wanted in zip(("token_values", "offsets", "step_values", "turn_values"), extras, strict=False):
        columns.append(answer[name] if wanted else [None] * count)
    return [
        None
        if value is None
        else Score(value, tuple(classes), cut, tokens, offsets and list(map(tuple, offsets)), steps, turns)
        for _, value, classes, cut, tokens, offsets, steps, turns in zip(range(count), *columns, strict=True)
    ]


def _weights_at(url: str) -> str | None:
    try:
        return _weights_in(_http().get(f"{url}/health", timeout=2).json())
    except (httpx.TransportError, ValueError):
        return None  # If it comes back, its first answer is checked.


def _weights_in(answer: Any) -> str | None:
    """None from an older server, which names no weights."""
    return answer.get("weights") if isinstance(answer, dict) else None


def _http() -> httpx.Client:
    """This thread's connections. One pool for many threads is slow, and a fork must not share sockets."""
    if getattr(_own, "process", None) != os.getpid():
        _own.process, _own.http = os.getpid(), httpx.Client(verify=_CERTIFICATES)
    return _own.http


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise UserError(f"expected text, messages or token ids, and found a {type(value).__name__}")
    return value.tolist()
