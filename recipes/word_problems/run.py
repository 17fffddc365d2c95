"""The whole method on a real language model: collect, train a verifier, evaluate it, serve it, and run GRPO with it.

Run the same command again to resume, or with more --runs and --seeds to add to the comparison.
"""

import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil
import torch
import tyro
from filelock import FileLock, Timeout
from problems import GROUP_SIZE, HELD_OUT_SAMPLES, MAX_NEW_TOKENS, STEP_SIZE, TEMPERATURE, make_problems, read_rows
from results import TITLES, Result, RunName, draw, table

RECIPE = Path(__file__).parent
VERIFIERS = {"verifier": ("--reference-key", "answer"), "verifier-without-reference": ()}
VERIFIER_OF = dict.fromkeys(("audited", "alone", "dense"), "verifier") | {"no-reference": "verifier-without-reference"}
MATCHED = ("constant", "stopped")
"""These get as many verdicts as the audited run of their seed."""


@dataclass(frozen=True)
class Config:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The policy, and the verifier's backbone. It must answer at once, with no reasoning first."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    output_dir: Path = Path("runs/word-problems")
    runs: tuple[RunName, ...] = ("audited", "judge", "constant", "stopped")
    """The rewards to compare."""
    seeds: tuple[int, ...] = (0,)
    """Of GRPO. They share one verifier."""
    split: Literal["validation", "test"] = "test"
    """The held-out problems. Use validation while you tune."""
    num_problems: int = 250
    """To train on. Up to 112 more are held out."""
    num_steps: int = 40
    """Of GRPO."""

    def problems(self, split: str) -> Path:
        return self.output_dir / f"{split}-problems.jsonl"

    def roll_outs(self, split: str) -> Path:
        return self.output_dir / f"{split}-roll-outs.jsonl"


def main(config: Config) -> None:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("--device cuda: PyTorch finds no GPU")
    if set(MATCHED) & set(config.runs) and "audited" not in config.runs:
        raise SystemExit("--runs: constant and stopped take their number of verdicts from audited, so name it too")
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # TRL would spread a model over several.
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if config.device == "cpu" else first_gpu
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(RECIPE), os.environ.get("PYTHONPATH")]))
    claim_folder(config)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with FileLock(config.output_dir / ".lock", timeout=0):
            run_stages(config)
    except Timeout:
        raise SystemExit(f"the recipe is already running in {config.output_dir}") from None
    except (subprocess.CalledProcessError, KeyboardInterrupt):
        raise SystemExit("The recipe has stopped. Run the same command again to resume.") from None


def run_stages(config: Config) -> None:
    started = time.monotonic()
    collect(config, "train", config.num_problems, GROUP_SIZE)
    collect(config, config.split, min(112, config.num_problems), HELD_OUT_SAMPLES)
    verifiers = sorted({VERIFIER_OF[name] for name in config.runs if name in VERIFIER_OF})
    for name in verifiers:
        train_and_evaluate(config, name)
    with ExitStack() as servers:
        urls = {name: servers.enter_context(serve(config, name)) for name in verifiers}
        results = run_grpo(config, urls)

    labels = [label for row in read_rows(config.roll_outs(config.split)) for label in row["labels"]]
    start, picture = labels.count(1) / len(labels), config.output_dir / f"{config.split}.png"
    training_labels = dict.fromkeys(VERIFIER_OF, config.num_problems * GROUP_SIZE)
    draw(picture, results, start)
    print(f"\n{table(results, start, training_labels)}\n\nOpen {picture} ({(time.monotonic() - started) / 60:.0f} min)")


def claim_folder(config: Config) -> None:
    """A stage that has ended is not run again, so what it depends on must stay the same."""
    settings = {"model": config.model, "num_problems": config.num_problems, "num_steps": config.num_steps}
    file = config.output_dir / "settings.json"
    if not any(config.output_dir.glob("*")):
        config.output_dir.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    if not file.exists() or json.loads(file.read_text()) != settings:
        raise SystemExit(f"{config.output_dir} holds other work, or a run with other settings: pass --output-dir")


def collect(config: Config, split: str, num_problems: int, num_roll_outs: int) -> None:
    if config.roll_outs(split).exists():
        return
    config.problems(split).write_text("".join(json.dumps(row) + "\n" for row in make_problems(split, num_problems)))
    verifier(
        *("collect", "--policy", config.model, "--grader", "problems:is_correct"),
        *("--data-path", config.problems(split), "--output-path", config.roll_outs(split)),
        *("--num-roll-ins", 0, "--num-roll-outs", num_roll_outs, "--concurrency", 256),
        *("--temperature", TEMPERATURE, "--top-p", 1, "--max-new-tokens", MAX_NEW_TOKENS),
    )


def train_and_evaluate(config: Config, name: str) -> None:
    model, report = config.output_dir / name, config.output_dir / f"{name}-on-{config.split}"
    if not (report / "report.html").exists():
        data = config.roll_outs("train")
        verifier("train", "--model-path", config.model, "--data-path", data, "--output-dir", model, *VERIFIERS[name])
        verifier(
            "evaluate", "--model-path", model, "--data-path", config.roll_outs(config.split), "--output-dir", report
        )


@contextmanager
def serve(config: Config, name: str) -> Iterator[str]:
    """Yields the URL of a server on a free port."""
    command = announce("serve", "--model-path", config.output_dir / name, "--port", 0)
    log = config.output_dir / f"{name}.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=one_core()) as server:
        try:
            while not (url := re.search(r"http://[\d.]+:\d+(?=\s)", log.read_text())):
                if server.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.2)
            yield url[0]
        finally:
            server.terminate()


def run_grpo(config: Config, urls: dict[str, str]) -> dict[RunName, list[Result]]:
    """On a CPU, the runs take a core each, and about 3 GB."""
    jobs: dict[tuple[RunName, int], Future[Result]] = {}

    def run(name: RunName, seed: int) -> Result:
        path = config.output_dir / "grpo" / f"{name}-{seed}" / f"{config.split}.json"
        if not path.exists():
            verdicts = jobs["audited", seed].result().total_verdicts if name in MATCHED else 0
            flags = {"policy": config.model, "seed": seed, "num-steps": config.num_steps, "result": path}
            flags |= {"problems": config.problems("train"), "held-out": config.problems(config.split)}
            flags |= reward_flags(name, urls, verdicts, config.num_steps)
            words = [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in flags.items()]
            subprocess.run([sys.executable, RECIPE / "train_policy.py", *words], env=one_core(), check=True)
        return Result(**json.loads(path.read_text()))

    print(f"\nGRPO with {', '.join(config.runs)}", flush=True)
    on_gpu = config.device != "cpu" and torch.cuda.is_available()
    pool = ThreadPoolExecutor(1 if on_gpu else min(4, torch.get_num_threads()))
    try:
        for seed in config.seeds:
            for name in sorted(set(config.runs), key=lambda name: (name != "audited", name in MATCHED, name)):
                jobs[name, seed] = pool.submit(run, name, seed)
        return {name: [jobs[name, seed].result() for seed in config.seeds] for name in TITLES if name in config.runs}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                child.terminate()


def reward_flags(name: RunName, urls: dict[str, str], verdicts: int, num_steps: int) -> dict[str, Any]:
    match name:
        case "judge":
            return {}
        case "stopped":
            return {"num-steps": max(1, math.ceil(verdicts / STEP_SIZE))}
        case "constant":
            return {"verifier": "constant", "audit-share": max(1, verdicts) / (num_steps * STEP_SIZE)}
    more: dict[str, dict[str, Any]] = {"alone": {"audit-share": 0}, "dense": {"dense": True}}
    return {"verifier": urls[VERIFIER_OF[name]], **more.get(name, {})}


def one_core() -> dict[str, str]:
    """And glibc keeps freed memory, where it would map each large tensor anew."""
    return os.environ | {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def announce(*words: object) -> list[str]:
    print(f"\n$ verifier {shlex.join(map(str, words))}", flush=True)
    return [sys.executable, "-m", "verifier", *map(str, words)]


def verifier(*words: object) -> None:
    subprocess.run(announce(*words), check=True)


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
