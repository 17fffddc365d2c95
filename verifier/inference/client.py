"""`Client`: `Scorer`'s methods over HTTP. It needs httpx and tokenizers, and no torch."""

import json
import os
import random
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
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
_NO_PROXY = dict.fromkeys(["all://localhost", "all://127.0.0.1", "all://[::1]"])  # It would see the key.
_thread = threading.local()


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
        self._logins = dict(map(split_login, urls.split(",") if isinstance(urls, str) else urls))
        if not self._logins or retries < 0:
            raise UserError("a client needs a URL, and retries of 0 or more")
        self._api_key, self._timeout, self._retries = api_key, timeout, retries
        self._failed_at: dict[str, float] = {}
        self._weights: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_failed_at": {}}

    def _details(self, transcripts: list[Transcript], extras: Extras) -> list[Score | None]:
        starts = range(0, len(transcripts), _ITEMS_A_REQUEST)
        return [x for i in starts for x in self._score(transcripts[i : i + _ITEMS_A_REQUEST], i, extras)]

    def adds_to_prompts(self) -> bool:
        return self.call("/health")[1]["adds_to_prompts"]

    def reference_key(self) -> str | None:
        return self.call("/health")[1].get("reference_key")

    def tokenizer(self) -> Tokenizer | None:
        _, content = self.call("/v1/tokenizer")
        return content and Tokenizer.from_str(json.dumps(content))

    def _score(self, transcripts: list[Transcript], offset: int, extras: Extras) -> list[Score | None]:
        try:
            url, answer = self.call("/v1/score", _body(transcripts, extras))
        except UserError as error:
            if isinstance(error, _TooLarge) and (half := len(transcripts) // 2):
                first = self._score(transcripts[:half], offset, extras)
                return first + self._score(transcripts[half:], offset + half, extras)
            raise UserError(f"counting from item {offset}: {error}" if offset else str(error)) from None
        try:
            scores, weights = [_score_at(answer, i, extras) for i in range(len(transcripts))], answer["weights"]
        except (LookupError, TypeError) as error:
            raise RunError(f"the answer is not a verifier server's: {str(answer)[:200]}") from error
        if weights != self._weights:
            self._accept_weights(url, weights)
        if "warning" in answer:
            warnings.warn(str(answer["warning"]), stacklevel=1)  # From one place, Python shows it once.
        return scores

    def call(self, route: str, body: Any = None) -> tuple[str, Any]:
        """The replica that answered, and its answer. It posts `body` if there is one."""
        content = None if body is None else json.dumps(body, default=_as_list)
        faults: dict[str, str] = {}
        for attempt in range(self._retries + 1):
            time.sleep(attempt and min(0.25 * 2**attempt, 10) * _RANDOM.uniform(0.5, 1))
            rested = time.monotonic() - _REST
            for url in sorted(self._logins, key=lambda x: (self._failed_at.get(x, rested) > rested, _RANDOM.random())):
                try:
                    response = self._send(url, route, content, httpx.Timeout(self._timeout, connect=5))
                    if response.is_success:
                        return url, response.json()
                except (httpx.TransportError, ValueError) as error:
                    faults[url] = f"{type(error).__name__}: {error}"
                else:
                    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in response.text[:500])
                    faults[url] = f"{response.status_code} {text}"
                    if response.is_client_error and response.status_code not in (408, 429):
                        raise (_TooLarge if response.status_code == 413 else UserError)(f"{url} answered {faults[url]}")
                self._failed_at[url] = time.monotonic()
        reasons = "; ".join(f"{url}: {fault}" for url, fault in faults.items())
        raise RunError(f"no verifier server could score: {reasons}")

    def _send(self, url: str, route: str, content: str | None, timeout: httpx.Timeout) -> httpx.Response:
        """A URL's login takes the key's place. No redirect is followed, so neither reaches another host."""
        key = (self._api_key or os.environ.get("VERIFIER_API_KEY", "")).strip()  # httpx would quote a bad header.
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        method, login = "POST" if content else "GET", self._logins[url]
        return _http().request(method, url + route, content=content, headers=headers, auth=login, timeout=timeout)

    def _accept_weights(self, url: str, weights: str) -> None:
        """Only if no replica that is up names different ones. One that is down is checked when it next answers."""
        for other in self._logins.keys() - {url}:
            with suppress(httpx.TransportError, ValueError, KeyError):
                if (theirs := self._send(other, "/health", None, httpx.Timeout(2)).json()["weights"]) != weights:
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


def split_login(text: str) -> tuple[str, tuple[str, str] | None]:
    """A URL that is safe to print, and the user and the password that it held."""
    with suppress(httpx.InvalidURL):
        url = httpx.URL(text.strip().rstrip("/"))
        bare = str(url.copy_with(userinfo=b""))
        if url.scheme in ("http", "https") and url.host and "@" not in bare:
            return bare, (url.username, url.password) if url.userinfo else None
    raise UserError("a server's URL is http://HOST:PORT or https://HOST, and a password in it must be percent-encoded")


def _body(transcripts: list[Transcript], extras: Extras) -> dict[str, Any]:
    def once_if_equal(column: list[Any]) -> Any:
        return column[0] if len(set(map(repr, column))) == 1 else column

    return extras._asdict() | {
        "prompts": [item.prompt for item in transcripts],
        "completions": None if extras.prompts_only else [item.completion for item in transcripts],
        "finished": [item.finished for item in transcripts],
        "tools": once_if_equal([item.tools for item in transcripts]),
        "chat_template_kwargs": once_if_equal([item.template_kwargs for item in transcripts]),
        "references": [item.reference for item in transcripts],
    }


def _score_at(answer: Any, row: int, extras: Extras) -> Score | None:
    if answer["values"][row] is None:
        return None
    fields = {name: answer[name][row] for name in ("truncated", *extras.score_fields())}
    if fields.get("offsets"):
        fields["offsets"] = list(map(tuple, fields["offsets"]))
    return Score(answer["values"][row], tuple(answer["probabilities"][row]), **fields)


def _http() -> httpx.Client:
    """This thread's connections. One pool for many threads is slow, and a fork must not share sockets."""
    if getattr(_thread, "process", None) != os.getpid():
        _thread.process, _thread.http = os.getpid(), httpx.Client(verify=_CERTIFICATES, mounts=_NO_PROXY)
    return _thread.http


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise UserError(f"expected text, messages or token ids, and found a {type(value).__name__}")
    return value.tolist()
