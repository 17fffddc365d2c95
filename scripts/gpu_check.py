"""Run the GPU tests, the attention kernels, two benchmarks and a short training job, in under 10 minutes."""

import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import tyro

BEGAN, ROOT = time.monotonic(), Path(__file__).resolve().parent.parent
TESTS_END, KERNELS_END, TRAINING_ENDS, SCORING_ENDS, JOB_ENDS = 270, 350, 425, 470, 560
"""Seconds from the start. A part that ends early leaves its time to the next."""
KERNEL_SECONDS = 60


@dataclass(frozen=True)
class Config:
    output_dir: Path = ROOT / "runs/gpu-check"
    """Each result is appended to results.jsonl here, and what the step in hand prints is in step.log."""
    tests: tuple[str, ...] = ()
    """Test files. By default all that have GPU tests."""
    test_seconds: float = 75
    """The time limit of each test."""
    cpu: bool = False
    """Run on the tests' stand-in for a GPU, at tiny shapes and with four times the time."""

    def deadline(self, seconds: float) -> float:
        return BEGAN + seconds * (4 if self.cpu else 1)


class Results:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self.log = folder.resolve() / "results.jsonl", folder.resolve() / "step.log"
        self.outcomes: dict[str, str] = {}

    def add(self, name: str, outcome: str, seconds: float = 0, output: str = "") -> None:
        self.outcomes[name] = outcome
        line = {"name": name, "outcome": outcome, "seconds": round(seconds, 1), "output": output[-20_000:]}
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        print(f"{outcome:9} {seconds:5.1f} s  {name}\n{line['output']}".rstrip(), flush=True)


class Child:
    """`work(pipe)` in a forked process group, so that a hang or a broken CUDA context costs only that step."""

    def __init__(self, work: Callable[[Connection], object], log: Path) -> None:
        self.pipe, theirs = multiprocessing.Pipe(duplex=False)
        self._log = log
        log.write_text("")
        self.process = multiprocessing.get_context("fork").Process(target=self._run, args=(work, theirs))
        self.process.start()

    def _run(self, work: Callable[[Connection], object], pipe: Connection) -> None:
        os.setsid()
        with self._log.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        work(pipe)

    def receive(self, deadline: float) -> Any:
        """The next message, or None if the process has ended or the deadline has passed."""
        wait([self.pipe, self.process.sentinel], max(0, deadline - time.monotonic()))
        with suppress(EOFError):
            return self.pipe.recv() if self.pipe.poll() else None
        return None

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid or 0, signal.SIGKILL)  # its ranks and servers too
        self.process.kill()
        self.process.join()


class Reporter:
    """A pytest plugin. It sends the names of the tests left, and then each one's outcome and output."""

    def __init__(self, pipe: Connection, done: set[str]) -> None:
        self.pipe, self.done = pipe, done
        self.reports: list[Any] = []

    def pytest_collection_finish(self, session: Any) -> None:
        session.items[:] = [item for item in session.items if item.nodeid not in self.done]
        if session.items and not session.testsfailed:
            self.pipe.send([item.nodeid for item in session.items])

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.reports.append(report)
        if report.when == "teardown":
            worst = min(self.reports, key=lambda report: ["failed", "skipped", "passed"].index(report.outcome))
            self.pipe.send((worst.outcome, worst.longreprtext + worst.capstderr * worst.failed))
            self.reports = []


def run_tests(config: Config, results: Results, scratch: Path) -> None:
    """One pytest process runs them all, and a new one goes on after a test that hangs or crashes."""
    import pytest

    found = [path for path in ROOT.glob("tests/**/test_*.py") if "pytest.mark.gpu" in path.read_text()]
    files = config.tests or sorted(found)  # The commands, and so the tests with two ranks, come first.
    arguments = [*map(str, files), "-q", "-p", "no:cacheprovider", f"--basetemp={scratch / 'tests'}"]
    arguments += ["-m", "gpu"]
    end, left = config.deadline(TESTS_END), ["collecting the tests"]

    def work(pipe: Connection) -> None:
        pytest.main(arguments, [Reporter(pipe, set(results.outcomes))])

    while left and time.monotonic() < end:
        with Child(work, results.log) as child:
            if not (names := child.receive(end)):
                results.add("collecting the tests", "failed", output=results.log.read_text(errors="replace"))
                break
            left = names
            while left and time.monotonic() < end:
                name, began = left.pop(0), time.monotonic()
                deadline = min(end, began + config.test_seconds)
                message = child.receive(deadline)
                outcome, output = message or (_no_answer(deadline), results.log.read_text(errors="replace"))
                results.add(name, outcome, time.monotonic() - began, output)
                if not message:
                    break
    for name in left:
        if name not in results.outcomes:
            results.add(name, "not run")


def run_step(name: str, work: Callable[[], object], deadline: float, results: Results) -> None:
    from verifier.runtime.console import start_logging

    def logged(pipe: Connection) -> None:
        start_logging(first_rank=True, debug=False)
        outcome = work() or "passed"
        sys.stdout.flush()
        pipe.send(outcome)

    began = time.monotonic()
    if began >= deadline:
        return results.add(name, "not run")
    with Child(logged, results.log) as child:
        outcome = child.receive(deadline) or _no_answer(deadline)
    return results.add(name, outcome, time.monotonic() - began, results.log.read_text(errors="replace"))


def _no_answer(deadline: float) -> str:
    return "timed out" if time.monotonic() >= deadline else "failed"


def main(config: Config, scratch: Path) -> bool:
    # Each step is forked after these imports, which must therefore leave CUDA alone.
    os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch / "hub")}
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error"}
    sys.path.insert(1, str(ROOT))
    if config.cpu:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "VERIFIER_TEST_STAND_IN": "1"}
        importlib.import_module("tests.stand_in.device")
    import benchmark
    import torch
    from bench import workloads
    from bench.job import run_job
    from bench.kernels import time_kernel

    from verifier.models.attention.kernels import KERNELS
    from verifier.runtime import hardware
    from verifier.runtime.errors import UserError

    if not hardware.gpu_count():
        raise SystemExit("torch sees no GPU. --cpu tries this script without one.")
    results, device = Results(config.output_dir), hardware.gpu(0)
    shape = workloads.SMALL if config.cpu else workloads.QWEN2_1_5B

    def describe() -> None:
        card = f"{hardware.gpu_count()} x {hardware.gpu_api().get_device_name()}"
        print(f"{time.strftime('%F %T')}, {card}, torch {torch.__version__}")

    def kernel(name: str) -> str | None:
        try:
            if config.cpu and name == "flex":
                raise UserError("the stand-in cannot compile FlexAttention")
            time_kernel(name, device, 256 if config.cpu else 1)
        except UserError as refusal:
            print(refusal)
            return "skipped"
        return None

    def measure(workload: benchmark.Workload) -> None:
        settings = benchmark.Config(workloads=(workload,), rounds=1, shrink=512 if config.cpu else 2)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            benchmark.main(settings, Path(folder), shape)

    if config.cpu:  # The matmul that MFU is measured against would take longer than all the rest.
        vars(sys.modules["bench.races"])["product_rate"] = lambda *_: float("nan")
    run_step("machine", describe, config.deadline(TESTS_END), results)
    run_tests(config, results, scratch)
    for name in KERNELS:
        deadline = min(config.deadline(KERNELS_END), time.monotonic() + KERNEL_SECONDS)
        run_step(f"kernel {name}", partial(kernel, name), deadline, results)
    run_step("training benchmark", partial(measure, "paper-4"), config.deadline(TRAINING_ENDS), results)
    run_step("scoring benchmark", partial(measure, "rl"), config.deadline(SCORING_ENDS), results)
    run_step("training job", partial(run_job, scratch, config.cpu), config.deadline(JOB_ENDS), results)

    outcomes = list(results.outcomes.values())
    print(", ".join(f"{outcomes.count(kind)} {kind}" for kind in dict.fromkeys(outcomes)), f"in {results.path}")
    return set(outcomes) <= {"passed", "skipped"}


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the step in hand is stopped too
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(tyro.cli(Config, description=__doc__), Path(scratch)) else 1)
