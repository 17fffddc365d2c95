"""`verifier demo`: the whole method on a task that a laptop learns in minutes, with nothing to download."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verifier.cli import run_command
from verifier.collect import collect
from verifier.evaluate import EvaluateConfig, evaluate
from verifier.generation.config import CollectConfig, SearchConfig
from verifier.runtime.console import log
from verifier.runtime.errors import RunError
from verifier.search import search

SEEN, UNSEEN = 8000, 500  # problems
SAMPLING = {"grader": "exact", "temperature": 1.0, "top_p": 1.0, "max_length": 17, "concurrency": 1024}
TRAIN_FLAGS = (
    "--num-steps 1200 --total-batch-size 256 --small-group-size 8 --max-lr 5e-4 --no-gradient-checkpointing "
    "--eval-every 600 --save-every 600 --last-token-weight 0"
)


@dataclass(frozen=True, kw_only=True)
class DemoConfig:
    """Make a tiny policy that sorts digits, train a value model on its roll-outs, and test it on unseen problems."""

    seed: int = 0
    """Sets the problems, the policy and the training."""
    output_dir: Path | None = None
    """By default runs/demo-<seed>."""


def main(args: list[str] | None = None) -> None:
    run_command("demo", DemoConfig, _demo, args)


def _demo(config: DemoConfig) -> None:
    from verifier.data.io.outputs import OutputFile, check_folder, has_marks
    from verifier.data.io.writers import write_rows
    from verifier.generation.demo_task import TEMPLATE, make_policy, make_problems

    began, seed = time.monotonic(), config.seed
    folder = config.output_dir or Path("runs", f"demo-{seed}")
    policy, run, problems = folder / "policy", folder / "value_model", make_problems(seed)
    seen, unseen = folder / "problems.jsonl", folder / "unseen_problems.jsonl"
    train_data, test_data = folder / "roll_outs.parquet", folder / "unseen_roll_outs.parquet"
    sampling: dict[str, Any] = SAMPLING | {"policy": str(policy), "seed": seed}
    names = [path.name for path in (policy, run, seen, unseen, train_data, test_data)]
    names += ["scored.jsonl", "summary.json", "report.html", "search.jsonl", "search.summary.json"]
    check_folder(folder, "demo", names, has_marks(policy / "chat_template.jinja", [TEMPLATE]))
    if not test_data.exists():
        log.info("1. Teaching a tiny Qwen2 to sort six digits, until it is right half of the time")
        make_policy(policy, problems[20_000:], seed)
        write_rows(OutputFile(seen, "demo", problems[0]), lambda: problems[:SEEN])
        write_rows(OutputFile(unseen, "demo", problems[0]), lambda: problems[SEEN : SEEN + UNSEEN])
        log.info("2. Collecting its roll-outs")
        collect(CollectConfig(data_path=str(seen), output_path=train_data, num_roll_ins=2, num_roll_outs=4, **sampling))
        collect(
            CollectConfig(data_path=str(unseen), output_path=test_data, num_roll_ins=0, num_roll_outs=8, **sampling)
        )

    log.info("3. Training the value model on two ranks")
    _train("--model-path", policy, "--data-path", train_data, "--output-dir", run, "--seed", seed)
    log.info("4. Testing it on problems that neither model has seen")
    evaluate(EvaluateConfig(model_path=str(run), data_path=str(test_data), output_dir=folder))
    log.info("5. Searching with it on the same problems")
    beams: dict[str, Any] = {"num_blocks": 8, "beam_width": 2, "block_size": 2}
    search(
        SearchConfig(
            model_path=str(run), data_path=str(unseen), output_path=folder / "search.jsonl", **beams, **sampling
        )
    )
    log.info("The demo took %.0f s. Open %s", time.monotonic() - began, folder / "report.html")
    log.info("To see RL hack this verifier and an audit cure that, run: python scripts/hack_and_cure.py %s", folder)


def _train(*flags: object) -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "verifier.train", *map(str, flags), *TRAIN_FLAGS.split()]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}  # Two ranks fit on any CPU.
    if subprocess.run(command, env=environment, check=False).returncode:
        raise RunError("training failed; the messages above say why")


if __name__ == "__main__":
    main()
