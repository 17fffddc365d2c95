"""A policy behind an OpenAI-compatible `/v1/completions` server.

Servers differ. Each sample is a request of its own, since some ignore `n`. Ids are sent and asked for where
the server allows; otherwise text is, and the reply is tokenised here.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import httpx
import tenacity
from transformers.utils import cached_file

from verifier.data.render.probes import PROBES
from verifier.data.render.prompt_format import PromptFormat
from verifier.generation.config import GenerationConfig
from verifier.generation.policies.base import Continuation, Request, stop_ids, until_stop
from verifier.inference.client import split_login
from verifier.runtime.console import log
from verifier.runtime.errors import RunError, UserError, located

ATTEMPTS, FIRST_WAIT = 6, 0.5
_OPENAI = "https://api.openai.com"
_SGLANG_RESERVE = 8  # It keeps back a few tokens of the context that it states.
_PROBE = "".join(PROBES) * 2


class _Refusal(RunError):
    """The server will not take this request, so sending it again is no use."""


def _origin(address: str) -> tuple[str, bytes]:
    url = httpx.URL(split_login(address)[0])
    return url.scheme, url.netloc


class Server:
    def __init__(self, address: str, config: GenerationConfig) -> None:
        text, _, model = address.partition("#")
        if "@" in model:  # In me:123#4@host, what looks like a port and a model is a password.
            raise UserError("in a policy's URL, write a # in the password as %23, and an @ in the model's name as %40")
        url, login = split_login(text)
        self.url = url.partition("?")[0].rstrip("/").removesuffix("/completions").removesuffix("/v1")
        """Without a password, so that it may be printed."""
        key = os.environ.get("OPENAI_API_KEY")
        with located("OPENAI_BASE_URL"):
            is_for_it = key and _origin(url) == _origin(os.environ.get("OPENAI_BASE_URL") or _OPENAI)
        self.http = httpx.Client(
            auth=login,
            headers={"Authorization": f"Bearer {key}"} if is_for_it else {},
            timeout=httpx.Timeout(config.request_timeout, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=config.concurrency),
        )
        self.model = model.replace("%40", "@") or self._only_model()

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

    def complete(self, prompt: str | list[int], max_tokens: int, **fields: Any) -> Any:
        answer = self.call("v1/completions", {"model": self.model, "prompt": prompt, "max_tokens": max_tokens} | fields)
        if not isinstance(answer, dict) or not answer.get("choices"):
            raise _Refusal(f"the policy server at {self.url} gave no completion: {str(answer)[:300]}")
        return answer

    def describe(self, route: str, **query: str) -> dict[str, Any]:
        """What the server says of itself at a route that not every server has, or nothing."""
        with suppress(httpx.HTTPError, ValueError):
            response = self.http.get(f"{self.url}/{route}", params=query)
            if response.is_success and isinstance(answer := response.json(), dict):
                return answer
        return {}

    def _call_once(self, route: str, body: dict[str, Any] | None) -> Any:
        response = self.http.request("POST" if body else "GET", f"{self.url}/{route}", json=body)
        said = f"{response.status_code} {response.text[:300]!r}"
        if response.status_code in (401, 403):
            raise UserError(
                f"the policy server at {self.url} answered {said}. "
                f"Put its key in OPENAI_API_KEY, and name the key's host with OPENAI_BASE_URL={self.url}/v1"
            )
        if response.status_code in (408, 429) or response.is_server_error:
            raise httpx.HTTPError(said)
        with suppress(ValueError):
            if response.is_success:
                if (reason := _finish_reason(answer := response.json())) in ("abort", "error"):
                    raise httpx.HTTPError(f"it ended a completion with {reason!r}")
                return answer
        raise _Refusal(f"the policy server at {self.url} answered {said}")

    def _only_model(self) -> str:
        try:
            models = [model["id"] for model in self.call("v1/models")["data"]]
        except (_Refusal, KeyError, TypeError):
            models = []
        if len(models) != 1:
            raise UserError(f"the server lists {', '.join(models) or 'no models'}: name one, as in {self.url}#MODEL")
        return models[0]


def _finish_reason(answer: Any) -> Any:
    match answer:
        case {"choices": [{"finish_reason": reason}, *_]}:
            return reason
    return None


def check_tokenizer(server: Server, prompt_format: PromptFormat) -> None:
    expected = len(prompt_format.tokenize([_PROBE])[0])
    counted = (server.complete(_PROBE, 1).get("usage") or {}).get("prompt_tokens")
    if counted and counted - expected not in (0, 1):  # It may add a BOS.
        raise UserError(
            f"{server.model} splits a probe into {counted} tokens, and the tokenizer here into {expected}: "
            "pass the policy's own as --tokenizer-path"
        )


class ServerPolicy:
    overlap = 3  # While one batch waits for its longest roll-out, the others keep the server busy.

    def __init__(self, server: Server, prompt_format: PromptFormat, config: GenerationConfig) -> None:
        self._server, self._format, self._config, self.identity = server, prompt_format, config, server.model
        if (context := self._context()) and context < (config.max_new_tokens or config.max_length):
            raise self._short_context(context)
        eos = _configured_eos(config.tokenizer_path or server.model)
        self._stops = stop_ids(
            prompt_format.tokenizer.eos_token_id if eos is None else eos, prompt_format.end_of_turn_id
        )
        self._fields: dict[str, Any] = {"temperature": config.temperature, "top_p": config.top_p}
        self._negotiate()
        self._threads = ThreadPool(config.concurrency)

    def generate(self, requests: Sequence[Request]) -> list[list[Continuation]]:
        rows = [(request, seed) for request in requests for seed in request.seeds]
        made = self._threads.imap(lambda row: self._complete(*row), rows)
        return [[next(made) for _ in range(request.n)] for request in requests]

    def close(self) -> None:
        self._threads.terminate()
        self._server.http.close()

    def _context(self) -> int | None:
        """How many tokens a sequence may have, if the server says."""
        models = self._server.describe("v1/models").get("data") or ()
        model: dict[str, Any] = next((model for model in models if model.get("id") == self._server.model), {})
        stated = model.get("max_model_len")
        return stated - _SGLANG_RESERVE if stated and model.get("owned_by") == "sglang" else stated

    def _short_context(self, limit: int) -> UserError:
        return UserError(
            f"the policy server at {self._server.url} has a context of {limit} tokens for each request, and "
            f"--max-length is {self._config.max_length}: give the server a longer context, or pass --max-length {limit}"
        )

    def _negotiate(self) -> None:
        """Find the fields that make this server sample and stop as the local policy does, and return ids."""
        url, plain = self._server.url, {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
        # `transformers serve` takes only this form, and may be greedy without it.
        generation = plain | {"do_sample": True, "top_k": 0, "min_p": None, "eos_token_id": self._stops or None}
        if not (self._adopt(**plain) or self._adopt(generation_config=json.dumps(generation))):
            log.warning("%s takes no top_k, min_p or penalty, so its own defaults apply", url)
        if "generation_config" not in self._fields and not self._adopt(stop_token_ids=self._stops):
            log.warning("%s takes no stop_token_ids, so a base model may run past the end of its turn", url)
        hot = (self._post(_PROBE, 8, seed, temperature=2, top_p=1)["choices"][0].get("text") for seed in range(4))
        if self._config.temperature and len(set(hot)) == 1:
            log.warning("%s seems not to sample: four replies at a temperature of 2 were the same", url)

        ids = self._format.tokenize([_PROBE])[0].tolist()
        self._sends_ids = False
        for fields in ({"return_token_ids": True}, {}):
            with suppress(_Refusal):
                choice = self._post(ids, 1, 0, **fields)["choices"][0]
                self._sends_ids = True
                if fields and choice.get("token_ids"):
                    self._fields |= fields
                    return
                break
        log.info("%s returns text and no ids, so its replies are tokenised here", url)

    def _adopt(self, **fields: Any) -> bool:
        """Send these with every request from now on, if the server takes them."""
        try:
            self._post(_PROBE, 1, 0, **fields)
        except _Refusal:
            return False
        self._fields |= fields
        return True

    def _complete(self, request: Request, seed: int) -> Continuation:
        ids, stopped, written = self._sample(request, seed)
        made = until_stop(ids[: request.max_tokens], self._stops)  # A server may have ignored them.
        if made.ended:
            return made
        if not stopped and written is not None and written < request.max_tokens:
            raise self._short_context(len(request.ids) + written)
        return Continuation(made.ids, ended=stopped and len(ids) <= request.max_tokens)

    def _sample(self, request: Request, seed: int) -> tuple[list[int], bool, int | None]:
        """The ids, with any end token; whether the model stopped; and how many tokens the server had room for."""
        prompt = request.ids if self._sends_ids else self._format.decode(request.ids[self._added_bos(request.ids) :])
        answer = self._post(prompt, request.max_tokens, seed)
        choice, reason = answer["choices"][0], _finish_reason(answer)
        if reason not in ("stop", "length", "repetition"):
            raise RunError(f"the policy server ended a completion with {reason!r}: run again")
        stopped, ends = reason == "stop", set(self._stops)
        if "return_token_ids" in self._fields:
            ids = choice["token_ids"]
            written: int | None = len(ids)
            ends.update(self._format.tokenizer.added_tokens_decoder if stopped else ())  # It may know other stops.
        else:
            # A cut inside a character leaves U+FFFD, which the policy did not write.
            text = choice["text"] if stopped else choice["text"].rstrip("\ufffd") or choice["text"]
            ids = self._format.tokenize([text])[0].tolist()
            written = (answer.get("usage") or {}).get("completion_tokens")
        if stopped and self._format.end_of_turn_id is not None and ends.isdisjoint(ids[-1:]):
            ids = [*ids, self._format.end_of_turn_id]
        return ids, stopped, written if reason == "length" else None

    def _added_bos(self, ids: list[int]) -> bool:
        """Whether the server will put this first token before a text by itself."""
        return self._format.tokenizer.encode("") == ids[:1]

    def _post(self, prompt: str | list[int], max_tokens: int, seed: int, **fields: Any) -> Any:
        return self._server.complete(prompt, max_tokens, seed=seed, **self._fields | fields)


def _configured_eos(model: str) -> int | list[int] | None:
    """The `eos_token_id` that a local policy would have, if the model's settings are on this machine."""
    for name in ("generation_config.json", "config.json"):
        with suppress(OSError, ValueError):
            if file := cached_file(Path(model).expanduser(), name, local_files_only=True):
                return json.loads(Path(file).read_text()).get("eos_token_id")
    return None
