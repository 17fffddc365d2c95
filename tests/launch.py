"""Running commands: in this process, under the real torchrun, or as ranks forked from a warm server.

Importing torch and transformers takes most of a short run's time, so most tests with several ranks fork.
They are real processes that talk over gloo, with the environment that torchrun would give them.
"""

import importlib
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file

from tests.makers import read_jsonl

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])


def flags(**settings):
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            words += [f"--{name}", *map(str, value if isinstance(value, tuple | list) else [value])]
    return words


def command(name, **settings):
    importlib.import_module(f"verifier.{name}").main(flags(**settings))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(name, *options, env=None, **settings):
    words = [sys.executable, "-m", "torch.distributed.run", *options, "-m", f"verifier.{name}", *flags(**settings)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env)


def on_loopback(count):
    return f"--nproc-per-node={count}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"


class Forked:
    """`function(*args, **kwargs)` on `count` ranks."""

    def __init__(self, count, function, *args, **kwargs):
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
        self.processes = [
            _context.Process(
                target=_rank, args=(shared | {"RANK": str(rank)}, self._log.name, function, args, kwargs), daemon=True
            )
            for rank in range(count)
        ]
        for process in self.processes:
            process.start()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait(self, timeout=180):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in self.processes]
        self.kill()
        return codes

    def succeed(self):
        assert set(self.wait()) == {0}, self.output
        return self.output

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def _rank(environment, log, function, args, kwargs):
    os.environ.update(environment)
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function(*args, **kwargs)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def serve(**settings):
    job = Forked(1, command, "serve", **{"port": 0} | settings)
    return job, url_of(job)


def url_of(job):
    wait_until(lambda: "Serving" in job.output or not job.processes[0].is_alive())
    assert "Serving" in job.output, job.output
    return re.search(r"http://\S+", job.output)[0]


def column(run, name):
    return [line[name] for line in read_jsonl(run / "metrics.jsonl") if name in line]


def weights(checkpoint):
    """Without the empty tensors that guard against stock loaders."""
    return {name: x for name, x in load_file(checkpoint / "model.safetensors").items() if x.numel()}
