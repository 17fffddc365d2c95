"""Each tracker's real client, offline, and the real hub client against a mock on loopback."""

import base64
import json
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from tests import launch, makers
from tests.launch import column
from verifier.training.run import hub as uploads
from verifier.training.run import trackers


def test_tensorboard_shows_each_step_once_after_steps_are_taken_again(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (train(track=True) / "model_6" / "manifest.json").unlink()
    run = train(track=True, max_lr=0.1, logger_tags=("a", "b"))
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == column(run, "step")[1:]
    assert [event.value for event in events.Scalars("val/loss")] == pytest.approx(column(run, "val/loss"))
    assert b"logger_tags: ['a', 'b']" in events.Tensors("config/text_summary")[-1].tensor_proto.string_val[0]


def test_wandb_gets_config_tags_and_metrics_and_continues_under_one_id(train, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    options = {"track": True, "tracker": "wandb", "logger_tags": ("a-tag",)}
    train(num_steps=2, **options)
    run = train(**options)
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    stored = b"".join(file.read_bytes() for file in files)
    assert all(word in stored for word in (b"a-tag", b"total_batch_size", b"train/loss"))
    assert all(repr(loss).encode() in stored for loss in column(run, "train/loss"))


def test_neptune_gets_config_tags_and_metrics_and_forks_on_resume(train, monkeypatch):
    monkeypatch.setenv("NEPTUNE_MODE", "offline")
    options = {"track": True, "tracker": "neptune", "logger_tags": ("a-tag",)}
    parent = json.loads((train(num_steps=2, **options) / "model_2" / "run_state.json").read_text())["tracker_id"]
    (fork,) = (path for path in train(**options).glob("neptune/*/*.sqlite3") if parent not in str(path))
    with closing(sqlite3.connect(fork)) as database:
        stored = b"".join(row[0] for row in database.execute("select operation from run_operations"))
    assert all(word.encode() in stored for word in (parent, "a-tag", "config/total_batch_size", "val/loss"))


@pytest.mark.parametrize("fault", [lambda *_: 1 / 0, lambda *_: threading.Event().wait(30)], ids=["raises", "hangs"])
def test_a_tracker_that_fails_costs_one_warning(train, monkeypatch, capsys, fault):
    monkeypatch.setitem(trackers.BACKENDS, "tensorboard", lambda *_: trackers.Backend(fault, lambda: None))
    monkeypatch.setattr(trackers, "CLOSE_TIMEOUT", 0.2)
    assert column(train(track=True), "step")[-1] == 6
    assert capsys.readouterr().out.count("warning: tensorboard") == 1


def test_a_missing_tracker_is_named_with_its_extra(refused, monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, "wandb", None)
    assert "pip install 'value-verifier[wandb]'" in refused(track=True, tracker="wandb")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer([])

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        hub.answering.wait(60)
        if hub.refusing:
            self.answer({"error": "no write access"}, 403)
        elif self.path.endswith("/repos/create"):
            hub.created.append(json.loads(body))
            self.answer({"url": f"{hub.url}/someone/{hub.created[-1]['name']}"})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.answer({"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]})
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.answer({"commitUrl": f"{hub.url}/someone/run/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.answer({})

    def answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.created, server.files = f"http://127.0.0.1:{server.server_port}", [], {}
        server.refusing, server.answering = False, threading.Event()
        server.answering.set()
        monkeypatch.setenv("HF_TOKEN", "hf_mock")
        for name, value in {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.refusing = True
        server.answering.set()
        for thread in threading.enumerate():
            if thread.name == "uploader":
                thread.join(10)
        server.shutdown()


def test_the_last_checkpoint_reaches_a_private_repository_with_a_card(train, hub, tmp_path):
    run = train(push_to_hub=True, run_name="mine", max_keep_ckpts=1)
    assert all(made.get("private") or made.get("visibility") == "private" for made in hub.created)
    assert hub.files["model.safetensors"] == (run / "model_6" / "model.safetensors").read_bytes()
    assert {"config.json", "tokenizer.json", "prompt_format.json", "validation.json"} < hub.files.keys()
    assert not any("optimizer" in name or "run_state" in name for name in hub.files)
    assert b"step: 6 of 6" in hub.files["README.md"] and str(tmp_path.parent).encode() not in hub.files["README.md"]


def test_a_hub_that_refuses_costs_a_warning_and_running_again_uploads(train, hub, capsys):
    hub.refusing = True
    assert column(train(push_to_hub=True), "step")[-1] == 6
    assert "could not upload model_6" in capsys.readouterr().out
    hub.refusing = False
    train(push_to_hub=True)
    assert b"step: 6 of 6" in hub.files["README.md"]


def test_a_hub_that_hangs_holds_up_nothing(train, hub, capsys, monkeypatch):
    hub.answering.clear()
    monkeypatch.setattr(uploads, "_PATIENCE", 0)
    assert column(train(push_to_hub=True), "step")[-1] == 6
    assert "gave up waiting" in capsys.readouterr().out


@pytest.mark.slow
def test_the_papers_command_line_runs_as_typed(lm, hub, tmp_path, monkeypatch):
    from verifier.train import main

    rows = [
        {"roll_in_ids": [[p]] * 56, "roll_outs_ids": [[i, 7] for i in range(56)], "labels": [0, 1] * 28} for p in (8, 9)
    ]
    data = makers.write_jsonl(tmp_path / "d.jsonl", rows)
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    line = (
        f"--eval_every -1 --save_every 486 --num_steps 3 --max_lr 0.0001 --data_path {data} --data_num_response 56 "
        f"--model_path {lm} --total_batch_size 64 --micro_batch_size 8 --small_group_size 2 "
        "--run_name single_node_run --track --compile --push_to_hub"
    )
    main(line.split())
    assert launch.column(tmp_path / "runs" / "single_node_run", "step") == [1, 2, 3]
    assert hub.created[0]["name"] == "single_node_run" and "model.safetensors" in hub.files
