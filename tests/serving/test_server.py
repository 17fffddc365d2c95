"""A real server process, and the client."""

import asyncio
import base64
import json
import os
import pickle
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import numpy as np
import pydantic
import pytest

from tests import agent, launch, makers
from tests.data.test_prompt_format import CHATML
from verifier import Client, Scorer
from verifier.models.io.folders import weights_fingerprint
from verifier.rl.trl import VerifierReward
from verifier.serving import admission
from verifier.serving.protocol import ScoreRequest

GOOD = {"prompts": ["q"], "completions": ["a"]}
BAD = [
    (b"{", 422),
    (b"\xff", 422),
    (b"[" * 5000, 422),
    (b'{"prompts": ["\\ud83d"], "completions": ["a"]}', 422),
    (b'{"prompts": [[NaN]], "completions": ["a"]}', 422),
    (b" " * (2**20 + 1), 413),
    (GOOD | {"tools": [{}] * 40_000}, 413),
    ({"prompts": ["q"]}, 422),
    (GOOD | {"completions": []}, 422),
    (GOOD | {"token_value": True}, 422),
    (GOOD | {"finished": [True, True]}, 422),
    (GOOD | {"completions": [[2**70]]}, 422),
    (GOOD | {"completions": [[-1]]}, 422),
    (GOOD | {"completions": [[True]]}, 422),
    (GOOD | {"completions": [[]]}, 422),
    (GOOD | {"completions": [None]}, 422),
    (GOOD | {"completions": [[1, "a"]]}, 422),
    (GOOD | {"completions": None}, 422),
    (GOOD | {"prompts": [0.5]}, 422),
    (b"[]", 422),
    (GOOD | {"prompts": [[{"role": "assistant", "content": "x"}]]}, 422),
    (GOOD | {"prompts": [[{"role": 1}]]}, 422),
    (GOOD | {"completions": ["a" * 300]}, 422),
    ({"prompts": ["q"] * 41, "completions": ["a"] * 41}, 413),
    ({"prompts": ["q"] * 20, "completions": ["a" * 200] * 20}, 413),
]


@pytest.fixture(scope="module")
def scorer(value_model):
    return Scorer.from_pretrained(value_model, cache_gib=0)


def post(url, body, http=httpx, **options):
    return http.post(f"{url}/v1/score", **{"content" if isinstance(body, bytes) else "json": body}, **options)


def metric(url, name):
    return float(re.search(rf"^{name} (\S+)", httpx.get(f"{url}/metrics").text, re.M)[1])


def test_a_client_gives_what_a_scorer_does_even_past_a_requests_limits(server, scorer):
    prompts = ["q", [{"role": "user", "content": "é"}], np.array([7, 8])] * 100
    completions, finished = [f"a{i}" for i in range(300)], [i % 2 == 0 for i in range(300)]
    client = pickle.loads(pickle.dumps(Client(server)))
    for method in ("score", "probabilities", "token_values"):
        expected = np.hstack(getattr(scorer, method)(prompts, completions, finished=finished))
        assert np.hstack(getattr(client, method)(prompts, completions, finished=finished)) == pytest.approx(
            expected, abs=1e-5
        )
        later = asyncio.run(getattr(client, f"a{method}")(prompts[:3], completions[:3], finished=finished[:3]))
        assert np.hstack(later) == pytest.approx(expected[: np.hstack(later).size], abs=1e-5)
    with pytest.raises(ValueError, match="limit of 300"):
        pickle.loads(pickle.dumps(client)).score(["q"], ["a" * 300])


def test_a_client_loads_no_torch(server):
    code = f"import sys, verifier.rl.trl as t; assert t.VerifierReward({server!r})(['q'], ['a'], [[70]])[0] > 0; "
    subprocess.run([sys.executable, "-c", code + "assert not {'torch', 'transformers'} & set(sys.modules)"], check=True)


def mixed_load(url, scorer, count):
    """Every tenth request is a bad one."""
    pairs = [(f"problem {i // 8} " * 5, f"reply {i}") for i in range(count)]
    expected = scorer.score(*zip(*pairs, strict=True))

    def send(i):
        if i % 10 == 0:
            body, status = BAD[i // 10 % len(BAD)]
            assert post(url, body, http).status_code == status, str(body)[:80]
        else:
            answer = post(
                url, {"prompts": [pairs[i][0]], "completions": [pairs[i][1]], "token_values": i % 3 == 0}, http
            )
            assert answer.json()["values"] == pytest.approx([expected[i]], abs=1e-5)

    # With more threads than kept connections, httpx may close one that it has just handed to another thread.
    limits = httpx.Limits(max_keepalive_connections=None, keepalive_expiry=None)
    with httpx.Client(timeout=60, limits=limits) as http, ThreadPoolExecutor(32) as pool:
        list(pool.map(send, range(count)))


def test_concurrent_requests_get_their_values_and_bad_ones_fail_alone(server, scorer):
    mixed_load(server, scorer, 400)
    assert metric(server, "verifier_queue_depth") == 0


def test_requests_that_arrive_together_share_a_batch(server):
    body, host = json.dumps(GOOD).encode(), httpx.URL(server)
    request = b"POST /v1/score HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    before = metric(server, "verifier_batch_size_count")
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_connection((host.host, host.port), 60)) for _ in range(64)]
        for part in (request[:-1], request[-1:]):  # Each is complete only with its last byte.
            for connection in sockets:
                connection.sendall(part)
        assert all(connection.recv(100).startswith(b"HTTP/1.1 200") for connection in sockets)
    assert metric(server, "verifier_batch_size_count") - before <= 8


@pytest.mark.slow
def test_ten_thousand_requests_leave_memory_flat(value_model, scorer):
    limits = {"max_length": 300, "max_body_mib": 1, "max_items": 40, "max_request_tokens": 3000}
    job, url = launch.serve(model_path=value_model, cache_gib=0.001, **limits)
    mixed_load(url, scorer, 2000)
    before = metric(url, "process_resident_memory_bytes")
    mixed_load(url, scorer, 10_000)
    after = metric(url, "process_resident_memory_bytes")
    job.kill()
    print(f"resident MiB: {before / 2**20:.0f}, then {after / 2**20:.0f}")
    assert after < 1.03 * before


def test_a_body_of_unstated_length_is_cut_off_at_the_limit(server):
    assert httpx.post(f"{server}/v1/score", content=(b" " * 2**18 for _ in range(5))).status_code == 413


def test_a_long_list_of_the_wrong_type_is_refused_at_its_first_entry():
    body = {"prompts": [1] * 1000, "completions": [[0.5] * 1000], "finished": [None] * 1000}
    with pytest.raises(pydantic.ValidationError) as caught:
        ScoreRequest.model_validate(body)
    assert caught.value.error_count() < 20


def start_upload(url, body, length=None):
    connection = socket.create_connection((httpx.URL(url).host, httpx.URL(url).port), 60)
    connection.sendall(b"POST /v1/score HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n" % (length or len(body)))
    connection.sendall(body)
    return connection


def test_the_work_of_a_client_that_has_gone_is_dropped(value_model):
    job, url = launch.serve(model_path=value_model, micro_batch_tokens=1, cache_gib=0)
    body = {"prompts": [f"{i} " * 100 for i in range(1000)], "completions": ["a"] * 1000}
    with start_upload(url, json.dumps(body).encode()):
        launch.wait_until(lambda: metric(url, "verifier_batch_size_count"))
    launch.wait_until(lambda: not metric(url, "verifier_queue_depth"))
    passes = metric(url, "verifier_batch_size_count")
    assert post(url, GOOD).status_code == 200
    assert metric(url, "verifier_batch_size_count") <= passes + 2 < 1000
    job.kill()
    assert "answered 499" in job.output


def serve_impatiently(**settings):
    admission.UPLOAD_SLACK = 1.5
    launch.command("serve", port=0, **settings)


def test_stalled_and_trickling_uploads_time_out_and_let_the_server_stop(value_model):
    url = launch.url_of(job := launch.Forked(1, serve_impatiently, model_path=value_model))
    with start_upload(url, b" " * 2**22, 2**23) as stalled, start_upload(url, b"{", 1000) as trickling:
        launch.wait_until(lambda: metric(url, "verifier_queue_depth") == 2)
        os.kill(job.processes[0].pid, signal.SIGTERM)
        for _ in range(60):
            if select.select([trickling], [], [], 0.2)[0]:
                break
            trickling.sendall(b" ")
        else:
            pytest.fail("a trickle kept its place in the queue")
        assert stalled.recv(12) == trickling.recv(12) == b"HTTP/1.1 408"
        assert job.wait(60) == [0]


def test_a_refusal_spells_out_control_characters(server):
    for body in (GOOD | {"completions": [[{"role": "\x1b[2j\x9b", "content": "a"}]]}, GOOD | {"\x1b[2j\x9b": 1}):
        assert r"\x1b[2j\x9b" in post(server, body).json()["detail"]


def test_replicas_that_differ_are_refused_and_a_restart_on_other_weights_is_a_warning(server, value_model, tmp_path):
    model = makers.PaperModel.random()
    model.score[2].weight.data.neg_()
    model.save_pretrained(tmp_path)
    makers.tokenizer().save_pretrained(tmp_path)
    job, url = launch.serve(model_path=tmp_path)
    weights = weights_fingerprint(tmp_path)
    answers = httpx.get(f"{url}/health"), post(url, GOOD), reward(url, "q", "qa")
    assert [answer.json()["weights"] for answer in answers] == [weights] * 3
    assert weights in job.output
    with pytest.raises(RuntimeError, match=f"different weights.*{weights}"):
        Client([url, server]).score(["q"], ["a"])

    client = Client(url)
    with warnings.catch_warnings(action="error"):
        before = client.score(["q"], ["a"])
    job.kill()
    job, _ = launch.serve(model_path=value_model, port=httpx.URL(url).port)
    with pytest.warns(UserWarning, match=f"weights changed from '{weights}'") as caught:
        after = [pickle.loads(pickle.dumps(client)).score(["q"], ["a"]), client.score(["q"], ["a"])]
        client.score(["q"], ["a"])
    job.kill()
    assert len(caught) == 2  # once for each client
    assert before not in after


def test_a_server_for_other_machines_needs_a_key_or_an_opt_out(tmp_path, monkeypatch, capsys):
    """The folder holds no model, so a server that may start stops before it listens."""

    def is_refused(**settings):
        with pytest.raises(SystemExit, match="2"):
            launch.command("serve", model_path=tmp_path, port=0, **settings)
        return "--allow-unauthenticated" in capsys.readouterr().err

    monkeypatch.setenv("VERIFIER_API_KEY", " ")
    assert is_refused(host="0.0.0.0") and is_refused(host="")
    assert not is_refused(host="localhost") and not is_refused(host="0.0.0.0", allow_unauthenticated=True)
    monkeypatch.setenv("VERIFIER_API_KEY", "secret")
    assert not is_refused(host="0.0.0.0")


@contextmanager
def redirecting(target):
    """A server that sends every request on to `target`. Yields its host and the credentials that it has seen."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            seen.append(self.headers["Authorization"])
            self.send_response(307)
            self.send_header("Location", target)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{listener.server_port}", seen
        listener.shutdown()


def test_a_key_or_a_password_reaches_only_its_host_and_is_never_printed(monkeypatch):
    def refusal(url, **options):
        with pytest.raises((RuntimeError, ValueError)) as caught, ThreadPoolExecutor(1) as new_thread:
            new_thread.submit(lambda: Client(url, retries=0, **options).score(["q"], ["a"])).result()
        return "".join(traceback.format_exception(caught.value))

    password = "hunter" + "2"  # A traceback shows this file's lines.
    with redirecting("/") as (elsewhere, leaked), redirecting(f"http://{elsewhere}") as (host, seen):
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://{elsewhere}")
        said = refusal(f"http://me:{password}@{host},http://{host}/other", api_key="key\n")
        assert sorted(seen) == [f"Basic {base64.b64encode(b'me:hunter2').decode()}", "Bearer key"] and not leaked
        assert host in said and password not in said
        for login in (f"me:{password}/x", f"me:1/{password}", f"me:{password},x", f"me:1#{password}"):
            assert password not in refusal(f"http://{login}@{host}")
        with pytest.raises(ValueError, match="a server's URL is") as caught:
            VerifierReward(f"htp://me:{password}@{host}")
        assert password not in str(caught.value) and len(seen) == 2


def test_the_key_the_queue_limit_and_draining(value_model, monkeypatch):
    monkeypatch.setenv("VERIFIER_API_KEY", "secret")
    job, url = launch.serve(model_path=value_model, max_queue=1)
    key, release = {"Authorization": "Bearer secret"}, threading.Event()
    assert (post(url, GOOD).status_code, httpx.get(f"{url}/health").status_code) == (401, 200)
    assert len(Client(url).score(["q"], ["a"])) == 1
    with pytest.raises(ValueError, match="401"):
        Client(url, api_key="wrong").score(["q"], ["a"])
    monkeypatch.delenv("VERIFIER_API_KEY")
    assert len(Client(url.replace("//", "//:secret@")).score(["q"], ["a"])) == 1
    assert [post(url.replace("//", f"//{login}@"), GOOD).status_code for login in ("secret:", ":wrong")] == [401] * 2

    def slowly():
        yield b'{"prompts": ["q"], '
        release.wait(60)
        yield b'"completions": ["a"]}'

    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(httpx.post, f"{url}/v1/score", content=slowly(), headers=key)
        launch.wait_until(lambda: "verifier_queue_depth 1" in httpx.get(f"{url}/metrics", headers=key).text)
        assert post(url, GOOD, headers=key).status_code == 429
        os.kill(job.processes[0].pid, signal.SIGTERM)
        job.processes[0].join(0.5)
        release.set()
        assert held.result().status_code == 200
    assert job.wait() == [0]


def test_killing_one_of_two_replicas_loses_no_request(server, value_model, scorer):
    job, doomed = launch.serve(model_path=value_model)
    client, completions = Client([doomed, server], retries=1), [f"a{i}" for i in range(300)]

    def score(i):
        if i == 150:
            assert metric(doomed, "verifier_tokens_total") > 0
            job.kill()
        return client.score(["q"], [completions[i]])[0]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(score, range(300))) == pytest.approx(scorer.score(["q"] * 300, completions), abs=1e-5)
    with pytest.raises(RuntimeError, match="no verifier server could score"):
        Client(doomed, retries=1).score(["q"], ["a"])


def test_a_busy_port_is_one_message(server, value_model, capsys):
    with pytest.raises(SystemExit, match="2"):
        launch.command("serve", model_path=value_model, port=server.rpartition(":")[2])
    assert "cannot listen" in capsys.readouterr().err


def test_openapi_describes_the_routes(server):
    paths = httpx.get(f"{server}/openapi.json").json()["paths"]
    assert set(paths) == {"/v1/score", "/get_reward", "/slime", "/v1/tokenizer", "/health", "/metrics"}
    assert paths["/v1/score"]["post"]["requestBody"]["content"]["application/json"]["schema"]["required"] == ["prompts"]


def reward(url, prompt, query):
    return httpx.post(f"{url}/get_reward", json={"query": [query], "prompts": [prompt], "labels": [None]})


def test_openrlhfs_route_reads_rendered_text(server, scorer):
    prompt = "<s><user>q<end>\n<assistant>"
    ended, cut = scorer.score(["q"] * 2, ["a"] * 2, finished=[True, False])
    turns = [{"role": role, "content": x} for role, x in zip(["assistant", "user", "assistant"], "abc", strict=True)]
    for sent, query, value in [
        (prompt, prompt + "a<end>", ended),
        (prompt, prompt + "a", cut),
        ("q", prompt + "a<end>", ended),
        (prompt, prompt + "a<end>\n<user>b<end>\n<assistant>c<end>", *scorer.score(["q"], [turns])),
    ]:
        assert reward(server, sent, query).json()["rewards"] == pytest.approx([value], abs=1e-5)
    assert "--policy-tokenizer-path" in reward(server, "<|im_start|>q", "<|im_start|>qa").text


@pytest.mark.parametrize("turn", ["<user>x", "<user>x<end>", "<user>x<end>\n<assistant>", "<tool>x<end><end><end>"])
def test_a_reply_that_spells_out_another_turn_hides_nothing(server, scorer, turn):
    prompt, reply = "<s><user>q<end>\n<assistant>", f"a<end>\n{turn}"
    as_text, hidden = scorer.score(["q"] * 2, [reply, "a<end>"], finished=False)
    values = [reward(server, sent, prompt + reply).json()["rewards"][0] for sent in (prompt, "cut")]
    values.append(httpx.post(f"{server}/slime", json={"prompt": prompt, "response": reply}).json())
    assert values == pytest.approx([as_text] * 3, abs=1e-5) and abs(as_text - hidden) > 1e-3


def test_openrlhfs_route_converts_from_the_policys_template(value_model, scorer, tmp_path):
    template = CHATML.replace("<s>", "<|a|>").replace("<end>", "<|z|>")
    makers.tokenizer(template, special=["<|a|>", "<|z|>"]).save_pretrained(tmp_path)
    job, url = launch.serve(model_path=value_model, policy_tokenizer_path=tmp_path)
    prompt = "<|a|>system\nS<|z|>\n<|a|>user\nq<|z|>\n<|a|>assistant\n"
    answer = reward(url, prompt, prompt + "a<|z|>").json()
    job.kill()
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "q"}]
    assert answer["rewards"] == pytest.approx(scorer.score([messages], ["a"]), abs=1e-5)


def test_steps_and_offsets_come_over_http(server, scorer):
    client, solutions = Client(server), [["é.", "bc"], ["d"]]
    expected = scorer.details(["q"] * 2, solutions, steps=True, offsets=True)
    for values, score in zip(asyncio.run(client.astep_values(["q"] * 2, solutions)), expected, strict=True):
        assert values == pytest.approx(score.step_values, abs=1e-5)
    assert [x.offsets for x in client.details(["q"] * 2, solutions, steps=True, offsets=True)] == [
        x.offsets for x in expected
    ]
    assert not client.adds_to_prompts()


def test_tools_and_template_options_come_over_http_for_all_or_for_each(tmp_path):
    job, url = launch.serve(model_path=agent.save_model(tmp_path))
    try:
        score, chats = Client(url).score, ([agent.ASK] * 2, ["Five."] * 2)
        for_all = score(*chats, tools=agent.TOOLS, chat_template_kwargs=agent.NO_THINKING)
        for_each = score(*chats, tools=[agent.TOOLS, None], chat_template_kwargs=[None, agent.NO_THINKING])
    finally:
        job.kill()
    tools, options = {"tools": agent.TOOLS}, agent.NO_THINKING
    expected = [agent.value(tmp_path, **x) for x in (tools | options, tools | options, tools, options)]
    assert for_all + for_each == pytest.approx(expected, abs=1e-5)
