"""A policy behind an OpenAI-compatible `/v1/completions` server.

Servers differ. Each sample is a request of its own, since some ignore `n`. Ids are sent and asked for where
the server allows; otherwise text is, and the reply is tokenised here.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from typing import Any

import httpx
import tenacity

from verifier.data.probes import PROBES
from verifier.data.prompt_format import PromptFormat
from verifier.generation.config import GenerationConfig
from verifier.generation.policies.base import Continuation, Request
from verifier.runtime.console import log
from verifier.runtime.errors import RunError, UserError

ATTEMPTS, FIRST_WAIT = 6, 0.5
_PLAIN_SAMPLING: tuple[dict[str, Any], ...] = (
    {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0},
    {"generation_config": json.dumps({"do_sample": True, "top_k": 0, "min_p": None, "repetition_penalty": 1.0})},
)
"""Ways to turn a server's own defaults off. `transformers serve` takes the second, and may be greedy without it."""


class _Refusal(RunError):
    """The server will not take this request, so sending it again is no use."""


class Server:
    def __init__(self, address: str, config: GenerationConfig) -> None:
        url, _, model = address.partition("#")
        self.url = url.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1"
        key = os.environ.get("OPENAI_API_KEY")
        self.http = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(config.request_timeout, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=config.concurrency),
        )
        self.model = model or self._only_model()

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(httpx.HTTPError),
            wait=tenacity.wait_exponential(FIRST_WAIT) + tenacity.wait_random(0, FIRST_WAIT),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            reraise=True,
        )
        try:
            return retrying(self._call_once, route, body)
        except httpx.HTTPError as error:
            raise RunError(
                f"the policy server at {self.url} failed {ATTEMPTS} times ({type(error).__name__}: {error}). "
                "Finished problems are kept: once it is up, run the same command again."
            ) from error

    def _call_once(self, route: str, body: dict[str, Any] | None) -> Any:
        response = self.http.request("POST" if body else "GET", f"{self.url}/{route}", json=body)
        said = f"{response.status_code} {response.text[:300]!r}"
        if response.status_code in (401, 403):
            raise UserError(f"the policy server at {self.url} answered {said}: set OPENAI_API_KEY")
        if response.status_code in (408, 429) or response.is_server_error:
            raise httpx.HTTPError(said)
        try:
            if response.is_success:
                return response.json()
        except ValueError:
            pass
        raise _Refusal(f"the policy server at {self.url} answered {said}")

    def _only_model(self) -> str:
        try:
            models = [model["id"] for model in self.call("models")["data"]]
        except (_Refusal, KeyError, TypeError):
            models = []
        if len(models) != 1:
            raise UserError(f"the server lists {', '.join(models) or 'no models'}: name one, as in {self.url}#MODEL")
        return models[0]


class ServerPolicy:
    overlap = 3  # While one batch waits for its longest roll-out, the others keep the server busy.

    def __init__(self, server: Server, prompt_format: PromptFormat, config: GenerationConfig) -> None:
        self._server, self._format, self._config, self.identity = server, prompt_format, config, server.model
        self._fields: dict[str, Any] = {"temperature": config.temperature, "top_p": config.top_p}
        self._sends_ids, self._asks_ids = self._probe()
        self._threads = ThreadPool(config.concurrency)

    def generate(self, requests: Sequence[Request]) -> list[list[Continuation]]:
        rows = [(request, seed) for request in requests for seed in request.seeds]
        made = self._threads.imap(lambda row: self._complete(*row), rows)
        return [[next(made) for _ in range(request.n)] for request in requests]

    def close(self) -> None:
        self._threads.terminate()
        self._server.http.close()

    def _probe(self) -> tuple[bool, bool]:
        """Check the server's tokenizer, and find whether it takes ids and the request to return them."""
        text = "".join(PROBES) * 2
        ids = self._format.tokenize([text])[0].tolist()
        counted = (self._post(text, 1, 0).get("usage") or {}).get("prompt_tokens")
        if counted and counted - len(ids) not in (0, 1):  # It may add a BOS.
            raise UserError(
                f"{self._server.model} splits a probe into {counted} tokens, and the tokenizer here into {len(ids)}: "
                "pass the policy's own as --tokenizer-path"
            )
        self._set_sampling(text)
        sends_ids = False
        for fields in ({"return_token_ids": True}, {}):
            try:
                choice = self._post(ids, 1, 0, **fields)["choices"][0]
            except _Refusal:
                continue
            if fields and choice.get("token_ids"):
                self._fields |= fields
                return True, True
            sends_ids = True
            break
        log.info("%s returns text and no ids, so its replies are tokenised here", self._server.url)
        return sends_ids, False

    def _set_sampling(self, text: str) -> None:
        """Turn the server's own sampling rules off, and see that it samples at all."""
        for fields in _PLAIN_SAMPLING:
            with suppress(_Refusal):
                self._post(text, 1, 0, **fields)
                self._fields |= fields
                break
        else:
            log.warning("%s takes no top_k, min_p or penalty, so its own defaults apply", self._server.url)
        hot = (self._post(text, 8, seed, temperature=2, top_p=1)["choices"][0].get("text") for seed in range(4))
        if self._config.temperature and len(set(hot)) == 1:
            log.warning("%s seems not to sample: four replies at a temperature of 2 were the same", self._server.url)

    def _complete(self, request: Request, seed: int) -> Continuation:
        prompt = request.ids if self._sends_ids else self._format.decode(request.ids[self._added_bos(request.ids) :])
        choice = self._post(prompt, request.max_tokens, seed)["choices"][0]
        if choice.get("finish_reason") not in ("stop", "length"):
            raise RunError(f"the policy server ended a completion with {choice.get('finish_reason')!r}: run again")
        ids = choice["token_ids"] if self._asks_ids else self._format.tokenize([choice["text"]])[0].tolist()
        ended, end = choice["finish_reason"] == "stop", self._format.end_of_turn_id
        if ended and end is not None and not {end, self._format.tokenizer.eos_token_id} & set(ids[-1:]):
            ids = [*ids, end]
        return Continuation(ids[: request.max_tokens], ended and len(ids) <= request.max_tokens)

    def _added_bos(self, ids: list[int]) -> bool:
        """Whether the server will put this first token before a text by itself."""
        return self._format.tokenizer.encode("") == ids[:1]

    def _post(self, prompt: str | list[int], max_tokens: int, seed: int, **fields: Any) -> Any:
        body: dict[str, Any] = {"model": self._server.model, "prompt": prompt, "max_tokens": max_tokens, "seed": seed}
        answer = self._server.call("completions", body | self._fields | fields)
        if not isinstance(answer, dict) or not answer.get("choices"):
            raise _Refusal(f"the policy server at {self._server.url} gave no completion: {str(answer)[:300]}")
        return answer
