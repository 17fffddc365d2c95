"""The order of the server's passes, on a real engine."""

import asyncio

import numpy as np
import pytest

from verifier import Scorer
from verifier.data.example import Example
from verifier.runtime.errors import RunError
from verifier.serving import request_batcher
from verifier.serving.request_batcher import RequestBatcher


@pytest.fixture
def scorer(value_model):
    return Scorer.from_pretrained(value_model, micro_batch_tokens=100, cache_gib=0)


@pytest.fixture
def passes(scorer):
    """The tokens in each tree that the model runs."""
    sizes = []
    scorer._engine.model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    return sizes


def examples(*sequences):
    return [Example.of(np.array(sequence), 1) for sequence in sequences]


LONG = examples(*([token] * 60 for token in range(30, 10, -1)))


def test_a_short_request_waits_for_one_pass_of_the_long_ones(scorer, passes):
    async def run():
        started = asyncio.Event()
        batcher = RequestBatcher(scorer._engine, None, lambda _: started.set())
        longs = asyncio.gather(batcher.score([None, *LONG], False), batcher.score(LONG, True))
        await started.wait()
        await batcher.score(examples([7, 8], [40, 8]), False)
        return await longs

    (skipped, *scores), by_token = asyncio.run(run())
    assert passes == [60, 60, 4] + [60] * 38
    expected = scorer.score([x.ids[:1] for x in LONG], [x.ids[1:] for x in LONG])
    assert skipped is None
    assert [x.value for x in scores] == pytest.approx(expected, abs=1e-5)
    assert [x.token_values[-1] for x in by_token] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("length", "turn"), [(55, [55, 60]), (2, [2, 2, 2, 2, 60])])
def test_a_stream_of_short_requests_does_not_starve_a_long_one(scorer, passes, monkeypatch, length, turn):
    monkeypatch.setattr(request_batcher, "LINGER", 0)

    async def run():
        batcher = RequestBatcher(scorer._engine, None, lambda _: None)
        long = asyncio.create_task(batcher.score(LONG[:3], False))

        async def stream(token_values):  # Of two kinds, so that one always waits while the other runs.
            while not long.done() and len(passes) < 50:
                await batcher.score(examples([7] * length), token_values)

        await asyncio.gather(stream(False), stream(True), long)

    asyncio.run(run())
    assert passes[: 3 * len(turn)] == turn * 3


def test_interleaved_groups_are_each_computed_in_one_tree(scorer, passes):
    async def run():
        batcher = RequestBatcher(scorer._engine, None, lambda _: None)
        sequences = [[prompt] * 60 + [reply] * 5 for reply in (13, 11, 14, 12) for prompt in (8, 7, 9)]
        await asyncio.gather(*(batcher.score(examples(sequence), False) for sequence in sequences))

    asyncio.run(run())
    assert passes == [80] * 3


def test_the_wait_for_a_burst_ends_though_requests_keep_coming(scorer, passes, monkeypatch):
    monkeypatch.setattr(request_batcher, "LINGER", 60)

    async def run():
        batcher, calls = RequestBatcher(scorer._engine, None, lambda _: None), []
        while not passes:
            assert len(calls) < 200
            calls.append(asyncio.create_task(batcher.score(examples([7, 8]), False)))
            await asyncio.sleep(0.02)
        await asyncio.gather(*calls)

    asyncio.run(run())


def test_a_fault_in_the_engine_fails_only_the_request_that_caused_it(scorer, monkeypatch):
    sound, sizes = scorer._engine.run, []

    def fragile(items, token_values):
        if any(item.ids[0] == 13 for item in items):
            raise RunError("unlucky")
        return sound(items, token_values)

    async def burst():
        batcher = RequestBatcher(scorer._engine, None, sizes.append)
        calls = (batcher.score(examples([i, 7]), False) for i in range(10, 18))
        return await asyncio.gather(*calls, return_exceptions=True)

    monkeypatch.setattr(scorer._engine, "run", fragile)
    answers = asyncio.run(burst())
    assert [isinstance(answer, RunError) for answer in answers] == [i == 13 for i in range(10, 18)]
    assert answers[5][0].value == pytest.approx(scorer.score([[15]], [[7]])[0], abs=1e-5)
    assert sizes == [2, 1, 4]
