"""The HTTP routes, with their key, limits and metrics."""

import asyncio
import math
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from threading import Event
from typing import Any, TypeVar

import prometheus_client as prometheus
import pydantic
from fastapi import FastAPI, HTTPException, Request, Response
from starlette.requests import ClientDisconnect

from verifier.data.example import Example
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.transcript import Transcript, as_transcripts
from verifier.inference.base import Extras, Score
from verifier.inference.engine import load_engine
from verifier.inference.scorer import adds_to_prompts
from verifier.models.io.folders import find_model
from verifier.rl._audit_metrics import METRICS
from verifier.rl._batch import Batch
from verifier.rl._reward import Reward, Rewarded
from verifier.runtime.allocator import keep_freed_memory
from verifier.runtime.console import log, printable
from verifier.runtime.errors import RunError, UserError
from verifier.runtime.hardware import choose_device, is_gpu
from verifier.serving.audit import make_audit
from verifier.serving.config import ServeConfig
from verifier.serving.large_body import read_score_request
from verifier.serving.protocol import (
    RewardRequest,
    RewardResponse,
    ScoreRequest,
    ScoreResponse,
    SlimeRequest,
    reward_batch,
    reward_transcripts,
)
from verifier.serving.request_batcher import RequestBatcher, count_tokens
from verifier.serving.token_limit import TokenLimit

Body = TypeVar("Body", bound=pydantic.BaseModel)
_SMALL_BODY = 1 << 14  # Below this, handing the work to a thread costs more than doing it.
_LARGE_BODY = 1 << 18  # Below this, parsing in one call holds the other requests up for a few milliseconds.
_GPU_MICRO_BATCH = 32768  # Half of the engine's default, since a short request waits for the pass that is running.
_UPLOAD_SLACK = 10.0  # seconds by which an upload may fall behind this rate:
_UPLOAD_RATE = 1 << 14  # bytes a second


class Service:
    def __init__(self, config: ServeConfig) -> None:
        self.config, self._key = config, os.environ.get("VERIFIER_API_KEY")
        device = choose_device()
        if is_gpu(device):
            config = replace(config, micro_batch_tokens=config.micro_batch_tokens or _GPU_MICRO_BATCH)
        # One thread does all of torch's work, loading too: a second would start a second team of CPU threads.
        thread = ThreadPoolExecutor(1, "engine")
        self.encoder, engine = thread.submit(load_engine, config.model_path, config, device, config.cache_gib).result()
        self.weights, self.adds_to_prompts = engine.weights, adds_to_prompts(self.encoder)
        self._token_limit = TokenLimit(self.encoder, config.max_request_tokens)
        if engine.device.type == "cpu":
            keep_freed_memory()
        self.policy_format = _load_policy_format(config.policy_tokenizer_path)
        self._audit = audit = make_audit(config, self.policy_format or self.encoder.prompt_format)
        self._requests_in_hand = self._bytes_in_hand = 0

        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._answers = prometheus.Counter(
            "verifier_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self._seconds = prometheus.Histogram("verifier_request_seconds", "Time to answer.", registry=registry)
        self._tokens = prometheus.Counter("verifier_tokens", "Tokens in the sequences scored.", registry=registry)
        in_hand = prometheus.Gauge("verifier_queue_depth", "Requests in hand.", registry=registry)
        in_hand.set_function(lambda: self._requests_in_hand)
        sizes = [4**i for i in range(7)]
        batches = prometheus.Histogram("verifier_batch_size", "Roll-outs in a batch.", buckets=sizes, registry=registry)
        for name, meaning in METRICS.items() if audit else ():
            gauge = prometheus.Gauge(f"verifier_audit_{name}", meaning, registry=registry)
            gauge.set_function(partial(lambda audit, name: audit.metrics().get(name, math.nan), audit, name))
        self._batcher = RequestBatcher(engine, thread, batches.observe)

    def authorize(self, request: Request) -> None:
        given = request.headers.get("authorization", "")
        if self._key and not secrets.compare_digest(given.encode(), f"Bearer {self._key}".encode()):
            raise HTTPException(401, "a bearer key is needed: set VERIFIER_API_KEY", {"WWW-Authenticate": "Bearer"})

    @asynccontextmanager
    async def admitted(self, request: Request, schema: type[Body]) -> AsyncIterator[tuple[Body, int]]:
        """The request's body and its size. Failures become statuses, and are logged, as some callers hide them."""
        began, status, body, size = time.perf_counter(), 200, bytearray(), 0
        self._requests_in_hand += 1
        try:
            try:
                await self._read(request, body)
                async with _while_connected(request):
                    parsed = await self._parse(schema, body)
                    size, body = len(body), bytearray()  # Its memory is free for the ids.
                    yield parsed, size
            except pydantic.ValidationError as error:
                first = error.errors(include_input=False)[0]
                place = ".".join(map(str, first["loc"][:2])) or "body"
                raise HTTPException(422, printable(f"{place}: {first['msg']}")) from None
            except (UserError, RunError) as error:
                raise HTTPException(500 if isinstance(error, RunError) else 422, printable(str(error))) from None
            except ClientDisconnect:
                raise HTTPException(499, "the client has gone, so its request is dropped") from None
        except Exception as error:
            status = error.status_code if isinstance(error, HTTPException) else 500
            log.warning("%s answered %d: %.300r", request.url.path, status, getattr(error, "detail", error))
            raise
        finally:
            self._requests_in_hand -= 1
            self._bytes_in_hand -= size + len(body)
            self._answers.labels(request.url.path, status).inc()
            self._seconds.observe(time.perf_counter() - began)

    async def score(
        self, transcripts: Callable[[], list[Transcript]], count: int, size: int, extras: Extras
    ) -> list[Score | None]:
        """`transcripts` is called once their `count` is accepted, and off the event loop if the body is large."""
        self._check_count(count)

        def encode() -> list[Example | None]:
            return self._token_limit.encode(transcripts(), extras, abandoned)

        abandoned = Event()
        try:
            items = encode() if size < _SMALL_BODY else await asyncio.to_thread(encode)
        finally:
            abandoned.set()  # Cancelling this call does not stop its thread.
        scores = await self._batcher.score(items, extras.token_values)
        self._tokens.inc(count_tokens(items))
        return scores

    async def reward(
        self, transcripts: Callable[[], list[Transcript]], prompts: list[Any], golds: Any, size: int
    ) -> Rewarded:
        """For an RL stack. `prompts` and `golds` are the request's."""
        self._check_count(len(prompts))
        if self._audit and (not isinstance(golds, list) or len(golds) != len(prompts) or None in golds):
            raise UserError("the server audits with --grader, so each roll-out needs its gold answer as its label")

        def read() -> Batch:
            items = transcripts()
            return reward_batch(items, prompts, golds, self.encoder.prompt_format) if self._audit else Batch(items)

        batch = read() if size < _SMALL_BODY else await asyncio.to_thread(read)
        return await Reward(_RequestScoring(self, size), self._audit).acall(batch)

    async def _parse(self, schema: type[Body], body: bytearray) -> Any:
        """The RL routes' bodies are a few long texts, which parse quickly."""
        if schema is not ScoreRequest or len(body) < _LARGE_BODY:
            return schema.model_validate_json(body)

        def check_ids(lengths: list[int]) -> None:
            self._check_count(len(lengths))
            self._token_limit.check_lengths(lengths)

        return await asyncio.to_thread(read_score_request, body, check_ids)

    def _check_count(self, count: int) -> None:
        if count > self.config.max_items:
            raise HTTPException(413, f"{count} roll-outs are more than the limit of {self.config.max_items}")

    async def _read(self, request: Request, body: bytearray) -> None:
        self.authorize(request)
        limit = self.config.max_body_mib << 20

        def check(size: int) -> None:
            if size > limit:
                raise HTTPException(413, f"the body is larger than the limit of {self.config.max_body_mib} MiB")
            if self._requests_in_hand > self.config.max_queue or self._bytes_in_hand > 8 * limit:
                raise HTTPException(429, "the queue is full", {"Retry-After": "1"})

        check(int(request.headers.get("content-length", 0)))
        now = asyncio.get_running_loop().time
        deadline = now() + _UPLOAD_SLACK
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                async for chunk in request.stream():
                    body += chunk
                    self._bytes_in_hand += len(chunk)
                    if len(body) > limit or self._bytes_in_hand > 8 * limit:
                        check(len(body))
                    deadline = min(deadline + len(chunk) / _UPLOAD_RATE, now() + _UPLOAD_SLACK)
                    timeout.reschedule(deadline)
        except TimeoutError:
            raise HTTPException(408, f"the upload stalled after {len(body)} bytes", {"Connection": "close"}) from None


@dataclass(frozen=True)
class _RequestScoring:
    """Values for the `Reward` of one request, whose body has `size` bytes."""

    service: Service
    size: int

    async def ascore(self, **roll_outs: Any) -> list[float]:
        transcripts = partial(as_transcripts, **roll_outs)
        scores = await self.service.score(transcripts, len(roll_outs["prompts"]), self.size, Extras())
        if not all(scores):
            raise UserError("a sequence is over the length limit, and this protocol cannot leave a reward out")
        if any(x and x.truncated for x in scores):
            log.warning("a sequence was truncated, and the RL routes' protocols have no flag for that")
        return [x.value for x in scores if x]


def _load_policy_format(path: str | None) -> PromptFormat | None:
    if not path:
        return None
    if policy_format := PromptFormat.load(find_model(path, weights=False)):
        return policy_format
    raise UserError(f"{path} holds no tokenizer")


@asynccontextmanager
async def _while_connected(request: Request) -> AsyncIterator[None]:
    """Cancels the block and raises ClientDisconnect if the client goes. The body must have been read."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        raise ClientDisconnect from None


def make_app(service: Service) -> FastAPI:
    config, policy_format = service.config, service.policy_format
    app = FastAPI(title="verifier", summary="How likely each roll-out is to end correct.", version="1")

    @app.post("/v1/score", openapi_extra=_takes(ScoreRequest), response_model_exclude_unset=True)
    async def score(request: Request) -> ScoreResponse:
        """Each completion's value at its last token, and on request at every token, step or turn."""
        async with service.admitted(request, ScoreRequest) as (body, size):
            extras = Extras(body.token_values, body.offsets, body.steps, body.turns, body.prompts_only)
            scores = await service.score(body.transcripts, len(body.prompts), size, extras)
            wanted = {
                "probabilities": True,
                "token_values": body.token_values,
                "offsets": body.offsets,
                "step_values": body.steps,
                "turn_values": body.turns,
            }
            columns: dict[str, Any] = {
                name: [x and getattr(x, name) for x in scores] for name in wanted if wanted[name]
            }
            columns["values"] = [x and x.value for x in scores]
            if warning := service.encoder.warning(extras):
                columns["warning"] = warning
            truncated = [bool(x and x.truncated) for x in scores]
            return ScoreResponse(truncated=truncated, weights=service.weights, **columns)

    @app.post("/get_reward", openapi_extra=_takes(RewardRequest))
    async def get_reward(request: Request) -> RewardResponse:
        """OpenRLHF's remote reward protocol."""
        async with service.admitted(request, RewardRequest) as (body, size):
            transcripts = partial(reward_transcripts, body, service.encoder.prompt_format, policy_format)
            rewards, values = await service.reward(transcripts, body.prompts, body.labels, size)
            return RewardResponse(rewards=rewards, scores=values, weights=service.weights)

    @app.post("/slime", openapi_extra=_takes(SlimeRequest))
    async def slime(request: Request, response: Response) -> float:
        """slime's remote reward protocol, whose answer is a bare number. A header names the weights."""
        async with service.admitted(request, SlimeRequest) as (body, size):
            transcripts = partial(body.transcripts, service.encoder.prompt_format, policy_format)
            (reward,), _ = await service.reward(transcripts, [body.prompt], [body.label], size)
            response.headers["Verifier-Weights"] = str(service.weights)
            return reward

    @app.get("/v1/tokenizer")
    def tokenizer(request: Request) -> Response:
        """The value model's tokenizer.json, by which a client checks its own ids; null if it has none."""
        service.authorize(request)
        own = service.encoder.tokenizer
        return Response(own.to_str() if own else "null", media_type="application/json")

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """Answers once the model is loaded, with the weights' fingerprint and the limits in force. It needs no key."""
        limits = {name: value for name, value in asdict(config).items() if name.startswith("max_")}
        limits["max_length"] = service.encoder.max_length
        return {
            "status": "ok",
            "weights": service.weights,
            "limits": limits,
            "adds_to_prompts": service.adds_to_prompts,
        }

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        """For Prometheus."""
        service.authorize(request)
        return Response(prometheus.generate_latest(service.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    return app


def _takes(schema: type[pydantic.BaseModel]) -> dict[str, Any]:
    """Bodies are read by hand, after the key and the limits are checked, so OpenAPI must be told their shape."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema.model_json_schema()}}}}
