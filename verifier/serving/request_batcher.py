"""Scheduling concurrent requests on the engine, one micro-batch at a time."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import islice, tee
from typing import NamedTuple

from verifier.data.batching.packing import common_prefix, prefix_order
from verifier.data.example import Example
from verifier.inference.base import Score
from verifier.inference.engine import Engine, first_micro_batch

LINGER = 0.008
"""Seconds to wait for the next request of a burst."""
MAX_LINGER = 0.04
"""Seconds that a request may spend waiting for the rest of its burst."""
_LOOKAHEAD = 16  # micro-batches of waiting tokens that are searched for shared prefixes


@dataclass(eq=False)
class _Request:
    tokens: int
    token_values: bool
    pending: dict[int, Example]
    """The roll-outs that have no score yet, by their index, in prefix order."""
    scores: list[Score | None]
    answer: asyncio.Future[list[Score | None]]
    arrived: float = field(default_factory=time.monotonic)

    def roll_outs(self) -> Iterator["_RollOut"]:
        return (_RollOut(self, number, example) for number, example in self.pending.items())


class _RollOut(NamedTuple):
    request: _Request
    number: int
    example: Example


def count_tokens(items: list[Example | None]) -> int:
    return sum(len(item.ids) for item in items if item)


class RequestBatcher:
    """The smallest request goes first, but the oldest has a pass once half a micro-batch, or 4 passes, overtook it.

    Cancelling a call drops its roll-outs. Use it from one event loop.
    """

    def __init__(self, engine: Engine, thread: Executor | None, on_batch: Callable[[int], None]) -> None:
        self._engine, self._thread, self._on_batch = engine, thread, on_batch
        self._waiting: list[_Request] = []  # oldest first
        self._worker: asyncio.Task[None] | None = None

    async def score(self, items: list[Example | None], token_values: bool) -> list[Score | None]:
        present = [(number, item) for number, item in enumerate(items) if item]
        scores: list[Score | None] = [None] * len(items)
        if not present:
            return scores
        pending = dict(present[i] for i in prefix_order([item.ids for _, item in present]))
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append(_Request(count_tokens(items), token_values, pending, scores, answer))
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await answer

    async def _work(self) -> None:
        budget, overtaken = self._engine.micro_batch_tokens, 0.0
        while waiting := self._unanswered():
            oldest = waiting[0]
            burst_ends = min(waiting[-1].arrived + LINGER, oldest.arrived + MAX_LINGER)
            if (wait := burst_ends - time.monotonic()) > 0:
                await asyncio.sleep(wait)
                continue
            leader = oldest if overtaken >= budget / 2 else min(waiting, key=lambda request: request.tokens)
            sized, offered = tee(_candidates(leader, waiting, budget))
            count, tokens = first_micro_batch((x.example.ids for x in sized), budget)
            overtaken = 0 if leader is oldest else overtaken + max(tokens, budget / 8)  # A tiny pass takes time too.
            await self._run(list(islice(offered, count)))

    def _unanswered(self) -> list[_Request]:
        self._waiting = [request for request in self._waiting if not request.answer.done()]
        return self._waiting

    async def _run(self, batch: list[_RollOut]) -> None:
        requests = list(dict.fromkeys(x.request for x in batch))
        try:
            scores = await asyncio.get_running_loop().run_in_executor(
                self._thread, self._engine.run, [x.example for x in batch], requests[0].token_values
            )
        except Exception as error:
            if half := set(requests[: len(requests) // 2]):  # Find the request that is at fault, and answer the others.
                await self._run([x for x in batch if x.request in half])
                await self._run([x for x in batch if x.request not in half])
            elif not requests[0].answer.done():
                requests[0].answer.set_exception(error)
            return
        self._on_batch(len(batch))
        for (request, number, _), score in zip(batch, scores, strict=True):
            request.scores[number] = score
            del request.pending[number]
            if not request.pending and not request.answer.done():
                request.answer.set_result(request.scores)


def _candidates(leader: _Request, waiting: list[_Request], budget: int) -> Iterator[_RollOut]:
    """The leader's roll-outs, then other requests' to fill the pass, those that share the most with it first."""
    yield from leader.roll_outs()
    largest = max(budget, 2 * leader.tokens)  # A far larger request would only hold the leader up.
    others: list[_RollOut] = []
    tokens = 0
    for request in waiting:
        if request is not leader and request.token_values == leader.token_values and request.tokens <= largest:
            others += request.roll_outs()
            if (tokens := tokens + request.tokens) >= _LOOKAHEAD * budget:
                break
    last = next(reversed(leader.pending.values())).ids
    in_order = [others[i] for i in prefix_order([x.example.ids for x in others])]
    yield from sorted(in_order, key=lambda x: -common_prefix(last, x.example.ids))
