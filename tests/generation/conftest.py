import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests import makers
from verifier.generation import demo_task
from verifier.generation.policies import server as server_policy


@pytest.fixture(scope="session")
def sorter(tmp_path_factory):
    """The demo's policy, and a few of its problems."""
    folder, problems = tmp_path_factory.mktemp("sorter"), demo_task.make_problems(0)
    demo_task.make_policy(folder / "policy", problems[100:], seed=0, accuracy=0.3)
    data = makers.write_jsonl(folder / "problems.jsonl", problems[:12])
    return {"policy": folder / "policy", "data_path": data, "grader": "exact", "temperature": 1.0, "max_length": 17}


class Completions(BaseHTTPRequestHandler):
    """Always continues with the server's `reply`, in the manner of the server's `kind`."""

    def do_GET(self):
        server = self.server
        if self.path == "/v1/models":
            stated = {"max_model_len": server.context} if server.states_context and server.kind == "vllm" else {}
            return self.answer({"data": [{"id": "the-model", "owned_by": server.owner} | stated]})
        if self.path.startswith("/props") and server.kind == "llama.cpp":
            context = server.context if server.states_context else 1 << 20
            return self.answer({"default_generation_settings": {"n_ctx": context}})
        return self.answer({"error": "no"}, 404)

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(body | {"key": self.headers["Authorization"]})
            status = server.statuses.pop(0) if server.statuses else 200
            server.busy += 1
            server.busiest = max(server.busy, server.busiest)
        threading.Event().wait(1 if status == "hang" else 0.005)
        with server.lock:
            server.busy -= 1
        is_text = isinstance(body["prompt"], str)
        unknown = not is_text or body.keys() & {"return_token_ids", "stop_token_ids", "top_k"}
        if status != 200 or (server.kind == "transformers" and unknown):
            return self.answer({"error": "no"}, 422 if status in (200, "hang") else status)
        prompt = server.tokenizer.encode(body["prompt"]) if is_text else body["prompt"]
        room = server.context - len(prompt) if len(prompt) < server.context else 1
        ids = server.tokenizer.encode(server.reply)[: min(room, body.get("max_tokens") or body["n_predict"])]
        stops = {
            "vllm": body.get("stop_token_ids", []),
            "llama.cpp": server.tokenizer.convert_tokens_to_ids(body.get("preserved_tokens", [])),
            "transformers": json.loads(body.get("generation_config", "{}")).get("eos_token_id", []),
        }.get(server.kind, [])
        stops = [*stops, server.eos]
        ids = ids[: next((i + 1 for i, token in enumerate(ids) if token in stops), None)]
        if self.path == "/completion":
            return self.answer({"tokens": ids, "stop_type": "eos" if ids[-1] in stops else "limit"})
        choice = {"text": server.tokenizer.decode(ids, skip_special_tokens=True)}
        choice["finish_reason"] = "stop" if ids[-1] in stops else "length"
        if server.reasons:
            choice["finish_reason"] = server.reasons.pop(0)
        if server.kind in ("vllm", "ignores stops") and body.get("return_token_ids"):
            choice["token_ids"] = ids
        return self.answer(
            {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}}
        )

    def answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_server(monkeypatch):
    monkeypatch.setattr(server_policy, "FIRST_WAIT", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        server.url, server.kind, server.tokenizer = f"http://127.0.0.1:{server.server_port}", "vllm", makers.tokenizer()
        server.bodies, server.statuses, server.lock, server.busy, server.busiest = [], [], threading.Lock(), 0, 0
        server.reply, server.eos, server.context, server.states_context = "é 42<end>", makers.END, 1 << 20, True
        server.owner, server.reasons = "vllm", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
