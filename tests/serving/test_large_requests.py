"""Requests near the limits: the work that is not done for them, and their values."""

import json
import resource
import sys
from dataclasses import replace
from threading import Event

import httpx
import psutil
import pytest
from fastapi import HTTPException

from tests import launch
from tests.serving.test_server import BAD, GOOD, post
from verifier import Scorer
from verifier.data.transcript import Transcript
from verifier.inference.base import Extras
from verifier.serving.app import encode, refuse_by_sample

CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
TEXT = "Six times seven is 42. " * 200  # a token for each character


def enlarged(body):
    return (body if isinstance(body, bytes) else json.dumps(body).encode()) + b" " * 2**18


@pytest.fixture
def encoder(value_model, monkeypatch):
    """Its format counts the characters that it tokenises."""
    encoder = Scorer.from_pretrained(value_model, cache_gib=0)._encoder
    prompt_format, tokenize = encoder.prompt_format, encoder.prompt_format.tokenize

    def counting(parts):
        prompt_format.tokenised += sum(map(len, parts))
        return tokenize(parts)

    prompt_format.tokenised = 0
    monkeypatch.setattr(prompt_format, "tokenize", counting)
    return encoder


def test_a_large_body_gets_the_answer_of_a_small_one(server):
    mixed = {"prompts": ["q", [6, 7], CHAT[:1], [6]], "completions": ["é", [8], CHAT[1:], [0, 9]], "token_values": True}
    steps = GOOD | {"completions": [["a", "b"]], "steps": True}
    for body in (mixed, steps):
        large, small = (post(server, x).json() for x in (enlarged(body), body))
        assert large.keys() == small.keys() and large["values"] == pytest.approx(small["values"], abs=1e-6)
    with httpx.Client() as http:
        for body, status in BAD:
            assert post(server, enlarged(body), http).status_code == status, body


def serve_within(growth, **settings):
    """With this much more memory than the process has mapped now."""
    limit = psutil.Process().memory_info().data + growth
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    launch.command("serve", port=0, **settings)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
def test_a_text_over_the_limit_is_refused_on_every_route_without_the_memory_to_tokenise_it(value_model):
    prompt, job = "<s><user>q<end>\n<assistant>", launch.Forked(1, serve_within, 700 << 20, model_path=value_model)
    url = launch.url_of(job)
    for text in ("a b " * 750_000, "a b " * 2_000_000):
        for route, body in [
            ("get_reward", {"prompts": ["cut"], "query": [prompt + text]}),
            ("get_reward", {"prompts": ["cut"], "query": [f"<s><user>{text}<end>\n<assistant>a"]}),
            ("get_reward", {"prompts": [prompt], "query": [prompt + text]}),
            ("slime", {"prompt": prompt, "response": text}),
            ("slime", {"prompt": [CHAT[0] | {"content": text}], "response": "a"}),
            ("v1/score", GOOD | {"completions": [text]}),
        ]:
            answer = httpx.post(f"{url}/{route}", json=body, timeout=60)
            assert answer.status_code == 422 and "over the limit" in answer.text
    assert post(url, GOOD).status_code == 200
    job.kill()


def test_the_limit_is_exact_and_counts_only_what_is_scored(encoder):
    items = [Transcript(f"q{i}", TEXT) for i in range(100)]
    total = sum(len(x.ids) for x in encoder.encode(items, Extras()))
    assert len(encode(encoder, items, Extras(), total, Event())) == 100
    with pytest.raises(HTTPException, match=f"{total} tokens"):
        encode(encoder, items, Extras(), total - 1, Event())
    for overlong in ("truncate", "skip"):
        cutting = replace(encoder, max_length=50, overlong=overlong)
        assert len(encode(cutting, items, Extras(), 5000, Event())) == 100


def test_a_sample_refuses_only_a_request_that_is_clearly_over_the_limit(encoder):
    items = [Transcript("q", TEXT[: 200 + i % 40]) for i in range(1000)]
    total, tokenised = sum(len(x.ids) for x in encoder.encode(items, Extras())), encoder.prompt_format.tokenised
    with pytest.raises(HTTPException, match="413"):
        refuse_by_sample(encoder, items, Extras(), total / 1.15)
    assert encoder.prompt_format.tokenised < 1.04 * tokenised
    refuse_by_sample(encoder, items, Extras(), total)


def test_padding_and_roll_outs_that_only_just_are_skipped_do_not_count(encoder):
    padded = [Transcript("q", "a" + encoder.prompt_format.tokenizer.pad_token * 1000)] * 100
    assert len(encode(encoder, padded, Extras(), 10_000, Event())) == 100
    skipping = replace(encoder, max_length=len(TEXT), overlong="skip")
    assert encode(skipping, [Transcript("q", TEXT)] * 100, Extras(), 10_000, Event()) == [None] * 100


@pytest.mark.parametrize("why", ["the client has gone", "the count has passed the limit"])
def test_tokenising_stops_early(encoder, why):
    earlier = [CHAT[0], CHAT[1] | {"content": TEXT}]
    items, abandoned = [Transcript([*earlier, CHAT[0] | {"content": str(i)}], "a") for i in range(1000)], Event()
    if why == "the client has gone":
        abandoned.set()
        assert encode(encoder, items, Extras(), 10**9, abandoned) == []
    else:
        with pytest.raises(HTTPException, match="413"):
            encode(encoder, items, Extras(), 10_000, abandoned)
    assert encoder.prompt_format.tokenised < 500_000
