"""The HTTP routes, and the service behind them."""

import asyncio
import random
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from threading import Event
from typing import Any, TypeVar

import prometheus_client as prometheus
from fastapi import FastAPI, HTTPException, Request, Response

from verifier.data.example import Example
from verifier.data.transcript import Transcript
from verifier.inference.base import Extras, Score
from verifier.inference.encoder import Encoder
from verifier.inference.engine import load_engine
from verifier.models.io.formats import require_format
from verifier.rl._reward import Reward, Rewarded, ScoreFunction
from verifier.runtime.allocator import keep_freed_memory
from verifier.runtime.console import log
from verifier.runtime.errors import UserError
from verifier.runtime.hardware import choose_device, is_gpu
from verifier.serving.admission import Admission
from verifier.serving.audit import make_audit
from verifier.serving.config import ServeConfig
from verifier.serving.protocol import (
    Body,
    Formats,
    RewardRequest,
    RewardResponse,
    ScoreRequest,
    ScoreResponse,
    SlimeRequest,
    reward_batch,
)
from verifier.serving.request_batcher import RequestBatcher, count_tokens

_T = TypeVar("_T")
_Body = TypeVar("_Body", ScoreRequest, RewardRequest, SlimeRequest)
_SMALL_BODY = 1 << 14  # Below this, handing the work to a thread costs more than doing it.
_GPU_MICRO_BATCH = 32768  # Half of the engine's default, since a short request waits for the pass that is running.


class Service:
    """`size` is a request's bytes, by which its work is done on the event loop or in a thread."""

    def __init__(self, config: ServeConfig) -> None:
        self.config, device = config, choose_device()
        if is_gpu(device):
            config = replace(config, micro_batch_tokens=config.micro_batch_tokens or _GPU_MICRO_BATCH)
        # One thread does all of torch's work, loading too: a second would start a second team of CPU threads.
        thread = ThreadPoolExecutor(1, "engine")
        self.encoder, engine = thread.submit(load_engine, config.model_path, config, device, config.cache_gib).result()
        self.weights = engine.weights
        if engine.device.type == "cpu":
            keep_freed_memory()
        policy = require_format(config.policy_tokenizer_path) if config.policy_tokenizer_path else None
        self._formats = Formats(self.encoder.prompt_format, policy)

        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._audit = make_audit(config, policy or self.encoder.prompt_format, registry)
        self._tokens = prometheus.Counter("verifier_tokens", "Tokens in the sequences scored.", registry=registry)
        sizes = [4**i for i in range(7)]
        batches = prometheus.Histogram("verifier_batch_size", "Roll-outs in a batch.", buckets=sizes, registry=registry)
        self._batcher = RequestBatcher(engine, thread, batches.observe)

    async def parse(self, schema: type[_Body], content: bytearray) -> _Body:
        request = await _run(len(content), lambda: schema.parse(content))
        if (count := len(request.prompts)) > self.config.max_items:
            raise HTTPException(413, f"{count} roll-outs are more than the limit of {self.config.max_items}")
        return request

    async def score(self, transcripts: Sequence[Transcript], extras: Extras, size: int) -> list[Score | None]:
        limit, abandoned = self.config.max_request_tokens, Event()
        try:
            if size > limit:
                await _run(size, lambda: refuse_by_sample(self.encoder, transcripts, extras, limit))
            items = await _run(size, lambda: encode(self.encoder, transcripts, extras, limit, abandoned))
        finally:
            abandoned.set()  # Cancelling this call does not stop its thread.
        scores = await self._batcher.score(items, extras.token_values)
        self._tokens.inc(count_tokens(items))
        return scores

    async def reward(self, request: RewardRequest | SlimeRequest, size: int) -> Rewarded:
        key = self.encoder.record.reference_key
        batch = await _run(size, lambda: reward_batch(request, self._formats, self._audit is not None, key))
        score: ScoreFunction = partial(self._values, size=size)
        if self._audit and self.config.constant_baseline:
            score = self._audit.constant
        return await Reward(score, self._audit, lambda: key).acall(batch)

    async def _values(self, transcripts: Sequence[Transcript], size: int) -> list[float]:
        scores = await self.score(transcripts, Extras(), size)
        if not all(scores):
            raise UserError("a sequence is over the length limit, and this protocol cannot leave a reward out")
        if any(x and x.truncated for x in scores):
            log.warning("a sequence was truncated, and the RL routes' protocols have no flag for that")
        return [x.value for x in scores if x]


def encode(
    encoder: Encoder, transcripts: Sequence[Transcript], extras: Extras, limit: int, abandoned: Event
) -> list[Example | None]:
    """Stops as soon as the count of tokens passes a request's limit, or nobody waits for the result."""
    examples, tokens = [], 0
    for example in encoder.each(transcripts, extras):
        if abandoned.is_set():
            return []
        tokens += len(example.ids) if example else 0
        if tokens > limit:
            raise HTTPException(413, f"{tokens} tokens or more are over a request's limit of {limit}")
        examples.append(example)
    return examples


def refuse_by_sample(encoder: Encoder, transcripts: Sequence[Transcript], extras: Extras, limit: int) -> None:
    """Counting to the limit takes many seconds, and one roll-out in 32 shows a request that is clearly over it."""
    if (count := len(transcripts) // 32) < 8:
        return
    try:
        sample = encoder.encode(random.Random(0).sample(transcripts, count), extras)
    except UserError:
        return  # The full count names the item.
    lengths = [len(example.ids) if example else 0 for example in sample]
    least = len(transcripts) * (statistics.mean(lengths) - 4 * statistics.stdev(lengths) / count**0.5)
    if least > 1.05 * limit:  # Equal lengths have no spread, and the sample may have missed a few short ones.
        raise HTTPException(413, f"by a sample, {least:.0f} tokens or more are over a request's limit of {limit}")


async def _run(size: int, work: Callable[[], _T]) -> _T:
    return work() if size < _SMALL_BODY else await asyncio.to_thread(work)


def make_app(service: Service) -> FastAPI:
    admission = Admission(service.config, service.registry)
    app = FastAPI(title="verifier", summary="How likely each roll-out is to end correct.", version="1")

    @app.post("/v1/score", openapi_extra=_takes(ScoreRequest), response_model_exclude_unset=True)
    async def score(request: Request) -> ScoreResponse:
        """Each completion's value at its last token, and on request at every token, step or turn."""
        async with admission.body_of(request) as content:
            body = await service.parse(ScoreRequest, content)
            extras = body.extras()
            scores = await service.score(body.transcripts(), extras, len(content))
            names = ["probabilities", *extras.score_fields()]
            columns: dict[str, Any] = {name: [x and getattr(x, name) for x in scores] for name in names}
            if warning := service.encoder.warning(extras):
                columns["warning"] = warning
            values, truncated = [x.value if x else None for x in scores], [bool(x and x.truncated) for x in scores]
            return ScoreResponse(values=values, truncated=truncated, weights=service.weights, **columns)

    @app.post("/get_reward", openapi_extra=_takes(RewardRequest))
    async def get_reward(request: Request) -> RewardResponse:
        """OpenRLHF's remote reward protocol."""
        async with admission.body_of(request) as content:
            rewards, values = await service.reward(await service.parse(RewardRequest, content), len(content))
            return RewardResponse(rewards=rewards, scores=values, weights=service.weights)

    @app.post("/slime", openapi_extra=_takes(SlimeRequest))
    async def slime(request: Request, response: Response) -> float:
        """slime's remote reward protocol, whose answer is a bare number. A header names the weights."""
        async with admission.body_of(request) as content:
            (reward,), _ = await service.reward(await service.parse(SlimeRequest, content), len(content))
            response.headers["Verifier-Weights"] = str(service.weights)
            return reward

    @app.get("/v1/tokenizer")
    def tokenizer(request: Request) -> Response:
        """The value model's tokenizer.json, by which a client checks its own ids; null if it has none."""
        admission.authorize(request)
        backend = service.encoder.tokenizer
        return Response(backend.to_str() if backend else "null", media_type="application/json")

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """Answers once the model is loaded, with the weights' fingerprint and the limits in force. It needs no key."""
        limits = {name: value for name, value in asdict(service.config).items() if name.startswith("max_")}
        limits["max_length"] = service.encoder.max_length
        return {
            "status": "ok",
            "weights": service.weights,
            "limits": limits,
            "reference_key": service.encoder.record.reference_key,
            "adds_to_prompts": service.encoder.adds_to_prompts,
        }

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        """For Prometheus."""
        admission.authorize(request)
        return Response(prometheus.generate_latest(service.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    return app


def _takes(schema: type[Body]) -> dict[str, Any]:
    """Bodies are read by hand, after the key and the limits are checked, so OpenAPI must be told their shape."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema.model_json_schema()}}}}
