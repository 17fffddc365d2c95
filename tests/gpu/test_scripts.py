"""The scripts for GPU machines, as far as a CPU can run them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launch import on_loopback, wait_until
from tests.makers import read_jsonl

SCRIPTS = Path(__file__).parents[2] / "scripts"
TESTS = """
import os, time, pytest
pytestmark = pytest.mark.gpu
def test_hangs(): time.sleep(600)
def test_fails(): assert 1 + 1 == 3
def test_crashes(): os._exit(1)
def test_skips(): pytest.skip()
def test_passes(): pass
"""
WORKER = """
import os, pathlib, signal, sys, time
folder, rank, asked = pathlib.Path(sys.argv[1]), os.environ["RANK"], []
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
(folder / f"started{rank}").touch()
while not asked:
    time.sleep(0.01)
time.sleep(2)
(folder / f"saved{rank}").touch()
"""


@pytest.mark.slow
def test_gpu_check_records_each_result_and_goes_on_after_a_hang_or_a_crash(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    flags = ["--cpu", "--tests", "test_it.py", "--test-seconds", "2", "--output-dir", "."]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run([sys.executable, SCRIPTS / "gpu_check.py", *flags], cwd=tmp_path, env=environment)
    results = {line["name"].split("::")[-1]: line for line in read_jsonl(tmp_path / "results.jsonl")}
    assert {name: line["outcome"] for name, line in results.items()} == {
        "test_hangs": "timed out",
        **dict.fromkeys(["test_fails", "test_crashes"], "failed"),
        **dict.fromkeys(["test_skips", "kernel flash-attn", "kernel flash-attn-4", "kernel flex"], "skipped"),
        **dict.fromkeys(["machine", "test_passes", "kernel auto", "training benchmark", "scoring benchmark"], "passed"),
        "training job": "passed",
    }
    assert run.returncode == 1
    assert "== 3" in results["test_fails"]["output"] and "ms forward" in results["kernel auto"]["output"]
    assert "tokens a second" in results["scoring benchmark"]["output"]


@pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")
def test_a_save_may_take_longer_than_torchrun_would_wait(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"}
    command = [SCRIPTS / "torchrun.sh", *on_loopback(2), "--max-restarts=3", tmp_path / "worker.py", tmp_path]
    process = subprocess.Popen(command, env=environment, start_new_session=True)
    wait_until(lambda: len(list(tmp_path.glob("started*"))) == 2)
    os.killpg(process.pid, signal.SIGTERM)  # A scheduler may signal torchrun too.
    assert process.wait(60) == 143
    assert len(list(tmp_path.glob("saved*"))) == 2
