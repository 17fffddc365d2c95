"""What every request passes before its body is parsed: the key, the bound on bytes, and the room in the queue."""

import asyncio
import base64
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import prometheus_client as prometheus
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from verifier.runtime.console import log, printable
from verifier.runtime.errors import RunError, UserError
from verifier.serving.config import ServeConfig, api_key

UPLOAD_SLACK = 10.0  # seconds by which an upload may fall behind this rate:
UPLOAD_RATE = 1 << 14  # bytes a second
_BRACKET_BYTES = 32  # What a list or an object counts for, as parsing an empty one takes twenty times its size.


class Admission:
    def __init__(self, config: ServeConfig, registry: prometheus.CollectorRegistry) -> None:
        self._config, self._key = config, api_key().encode()
        self._requests_in_hand = self._bytes_in_hand = 0
        self._answers = prometheus.Counter(
            "verifier_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self._seconds = prometheus.Histogram("verifier_request_seconds", "Time to answer.", registry=registry)
        in_hand = prometheus.Gauge("verifier_queue_depth", "Requests in hand.", registry=registry)
        in_hand.set_function(lambda: self._requests_in_hand)

    def authorize(self, request: Request) -> None:
        """The key is a bearer token, or a URL's password, which is the only way for OpenRLHF to send one."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = token.encode() if scheme == "Bearer" else b""
        if scheme == "Basic":
            with suppress(ValueError):
                given = base64.b64decode(token).partition(b":")[2]
        if self._key and not secrets.compare_digest(given, self._key):
            raise HTTPException(401, "a bearer key is needed: set VERIFIER_API_KEY", {"WWW-Authenticate": "Bearer"})

    @asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytearray]:
        """Failures inside the block become statuses, and are logged, as some callers hide them."""
        began, status, body = time.perf_counter(), 200, bytearray()
        self._requests_in_hand += 1
        try:
            try:
                await self._read(request, body)
                async with _while_connected(request):
                    yield body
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
            self._bytes_in_hand -= len(body)
            self._answers.labels(request.url.path, status).inc()
            self._seconds.observe(time.perf_counter() - began)

    async def _read(self, request: Request, body: bytearray) -> None:
        self.authorize(request)
        if self._requests_in_hand > self._config.max_queue:
            raise _queue_is_full()
        self._check_bytes(int(request.headers.get("content-length", 0)))
        now = asyncio.get_running_loop().time
        deadline = now() + UPLOAD_SLACK
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                async for chunk in request.stream():
                    body += chunk
                    self._bytes_in_hand += len(chunk)
                    self._check_bytes(len(body))
                    deadline = min(deadline + len(chunk) / UPLOAD_RATE, now() + UPLOAD_SLACK)
                    timeout.reschedule(deadline)
        except TimeoutError:
            raise HTTPException(408, f"the upload stalled after {len(body)} bytes", {"Connection": "close"}) from None
        self._check_bytes(_BRACKET_BYTES * (body.count(b"{") + body.count(b"[")))

    def _check_bytes(self, size: int) -> None:
        limit = self._config.max_body_mib << 20
        if size > limit:
            raise HTTPException(413, f"the body is larger than the limit of {self._config.max_body_mib} MiB")
        if self._bytes_in_hand > 8 * limit:
            raise _queue_is_full()


def _queue_is_full() -> HTTPException:
    return HTTPException(429, "the queue is full", {"Retry-After": "1"})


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
