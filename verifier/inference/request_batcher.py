"""Gathering concurrent requests into one run of the engine."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass

from verifier.data.example import Example
from verifier.inference.base import Score
from verifier.inference.engine import Engine

LINGER = 0.008
"""Seconds to wait for the rest of a burst of requests."""


@dataclass(frozen=True)
class _Waiting:
    items: list[Example | None]
    token_values: bool
    answer: asyncio.Future[list[Score | None]]


def count_tokens(items: list[Example | None]) -> int:
    return sum(len(item.ids) for item in items if item)


class RequestBatcher:
    """While the engine works on one batch, the next gathers. Use it from one event loop."""

    def __init__(self, engine: Engine, thread: Executor | None, on_batch: Callable[[int], None]) -> None:
        self._engine, self._on_batch = engine, on_batch
        self._waiting: deque[_Waiting] = deque()
        self._thread = thread
        self._worker: asyncio.Task[None] | None = None

    async def score(self, items: list[Example | None], token_values: bool) -> list[Score | None]:
        request = _Waiting(items, token_values, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await asyncio.shield(request.answer)

    async def _work(self) -> None:
        while self._waiting:
            count = 0
            while count < len(self._waiting) < 256:
                count = len(self._waiting)
                await asyncio.sleep(LINGER)
            batch, tokens = [self._waiting.popleft()], 0
            # Bounded, so that the first requests' answers do not wait for a long queue.
            while (
                self._waiting
                and (tokens := tokens + count_tokens(batch[-1].items)) < 16 * self._engine.micro_batch_tokens
            ):
                batch.append(self._waiting.popleft())
            for token_values in (False, True):
                if alike := [request for request in batch if request.token_values == token_values]:
                    await self._run(alike)

    async def _run(self, batch: list[_Waiting]) -> None:
        items = [item for request in batch for item in request.items]
        try:
            loop = asyncio.get_running_loop()
            scores = iter(await loop.run_in_executor(self._thread, self._engine.run, items, batch[0].token_values))
        except Exception as error:
            if len(batch) == 1:
                batch[0].answer.set_exception(error)
            else:  # Find the request that is at fault, and answer the others.
                await self._run(batch[: len(batch) // 2])
                await self._run(batch[len(batch) // 2 :])
            return
        self._on_batch(len(items))
        for request in batch:
            request.answer.set_result([next(scores) for _ in request.items])
