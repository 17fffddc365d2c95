"""Requests near the limits: the work that is not done for them, and their values."""

import json
from dataclasses import replace
from threading import Event

import httpx
import pytest
from fastapi import HTTPException

from tests.serving.test_server import BAD, GOOD, post
from verifier import Scorer
from verifier.data.transcript import Transcript
from verifier.inference.base import Extras
from verifier.serving.large_body import read_score_request
from verifier.serving.token_limit import TokenLimit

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
        for body, status in [*BAD, (GOOD | {"completions": None}, 422), (GOOD | {"completions": [[1, "a"]]}, 422)]:
            assert post(server, enlarged(body), http).status_code == status, body


def test_ids_are_counted_before_any_is_parsed():
    def refuse(lengths):
        raise HTTPException(413, lengths)

    body = b'{"prompts": [[ 1,2], "1,2,3", [{"a": 1, "b": 2}]], "completions": [[3, 4, "no id"], [5]]}'
    with pytest.raises(HTTPException) as caught:
        read_score_request(bytearray(body), refuse)
    assert caught.value.detail == [5, 1, 0]


@pytest.mark.parametrize("as_sent", [str, lambda text: [CHAT[1] | {"content": text}]])
def test_text_far_over_the_limit_is_refused_from_a_sample(encoder, as_sent):
    with pytest.raises(HTTPException, match="413"):
        TokenLimit(encoder, 4_000_000).encode([Transcript("q", as_sent(TEXT))] * 1000, Extras(), Event())
    assert encoder.prompt_format.tokenised < 200_000


def test_the_limit_is_exact_and_counts_only_what_is_scored(encoder):
    items = [Transcript(f"q{i}", TEXT) for i in range(100)]
    total = sum(len(x.ids) for x in encoder.encode(items, Extras()))
    assert len(TokenLimit(encoder, total).encode(items, Extras(), Event())) == 100
    with pytest.raises(HTTPException, match=f"{total} tokens"):
        TokenLimit(encoder, total - 1).encode(items, Extras(), Event())
    for overlong in ("truncate", "skip"):
        cutting = replace(encoder, max_length=50, overlong=overlong)
        assert len(TokenLimit(cutting, 5000).encode(items, Extras(), Event())) == 100


def test_padding_and_roll_outs_that_only_just_are_skipped_do_not_count(encoder):
    padded = [Transcript("q", "a" + encoder.prompt_format.tokenizer.pad_token * 1000)] * 100
    assert len(TokenLimit(encoder, 10_000).encode(padded, Extras(), Event())) == 100
    skipping = replace(encoder, max_length=len(TEXT), overlong="skip")
    assert TokenLimit(skipping, 10_000).encode([Transcript("q", TEXT)] * 100, Extras(), Event()) == [None] * 100


@pytest.mark.parametrize("why", ["the client has gone", "the count has passed the limit"])
def test_tokenising_stops_early(encoder, why):
    """The sample leaves out a prompt's replies."""
    earlier = [CHAT[0], CHAT[1] | {"content": TEXT}]
    items, abandoned = [Transcript([*earlier, CHAT[0] | {"content": str(i)}], "a") for i in range(1000)], Event()
    if why == "the client has gone":
        abandoned.set()
        assert TokenLimit(encoder, 10**9).encode(items, Extras(), abandoned) == []
    else:
        with pytest.raises(HTTPException, match="413"):
            TokenLimit(encoder, 10_000).encode(items, Extras(), abandoned)
    assert encoder.prompt_format.tokenised < 500_000
