"""What --prompt-value gains and costs on the demo: groups with both outcomes, AUROC, and the time of a step."""

import json
import time
from importlib import import_module
from itertools import cycle
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
import tyro

from verifier import Scorer, Trainer
from verifier.data.io.writers import write_rows
from verifier.demo import SAMPLING, SEEN, TRAIN_FLAGS, UNSEEN
from verifier.evaluation.metrics import spearman
from verifier.generation.demo_task import make_problems
from verifier.runtime.console import show_table

PROBLEMS, GROUP, GROUPS = 2000, 8, 2


def verifier(name: str, *words: object) -> None:
    import_module(f"verifier.{name}").main(list(map(str, words)))


def main(demo: Path, /, seed: int = 0) -> None:
    """DEMO is a folder that `verifier demo` made, and SEED its seed."""
    out = demo / "prompts"
    data = "--model-path", demo / "policy", "--data-path", demo / "roll_outs.parquet", "--seed", seed
    verifier("train", *data, "--output-dir", out / "model", "--prompt-value", *TRAIN_FLAGS.split())
    unseen = demo / "unseen_roll_outs.parquet"
    verifier("evaluate", "--model-path", out / "model", "--data-path", unseen, "--output-dir", out)
    if not (fresh := out / "roll_outs.parquet").exists():
        sampling = [f"--{name}={value}" for name, value in SAMPLING.items()]
        write_rows(out / "problems.jsonl", lambda: make_problems(seed)[SEEN + UNSEEN :][:PROBLEMS])
        problems = "--data-path", out / "problems.jsonl", "--num-roll-ins", 0, "--num-roll-outs", GROUP * GROUPS
        verifier("collect", "--policy", demo / "policy", "--output-path", fresh, *problems, *sampling)

    rows = pq.read_table(fresh).to_pylist()
    values = np.array(Scorer.from_pretrained(out / "model").prompt_values([row["prompt"] for row in rows]))
    correct = np.array([row["labels"] for row in rows]).reshape(len(rows), GROUPS, GROUP) == 1
    in_band = (values > 0.3) & (values < 0.7)
    nearest = np.abs(values - 0.5) <= np.quantile(np.abs(values - 0.5), 0.25)
    mixed = (correct.any(2) & ~correct.all(2)).mean(1)
    results: list[list[object]] = [
        ["rank correlation with the pass rate", spearman(values, correct.mean((1, 2)))],
        [f"groups of {GROUP} with both outcomes, of all prompts", float(mixed.mean())],
    ]
    resamples = np.random.default_rng(0).integers(len(rows), size=(1000, len(rows)))
    for name, chosen in (("a value from 0.3 to 0.7", in_band), ("the values nearest 0.5", nearest)):
        low, high = np.quantile([mixed[i][chosen[i]].mean() - mixed[i].mean() for i in resamples], [0.025, 0.975])
        results.append(
            [f"  of the {chosen.mean():.0%} with {name}", f"{mixed[chosen].mean():.3f} ({low:+.3f}, {high:+.3f})"]
        )
    for name, folder in (("without", demo), ("with", out)):
        results.append(
            [f"within-problem AUROC {name} it", json.loads((folder / "summary.json").read_text())["auroc_within"]]
        )
    show_table("The value of a prompt", ["", ""], [*results, ["a step's time with it, over without", step_ratio(demo)]])


def step_ratio(demo: Path, steps: int = 600) -> str:
    """The median over pairs of steps on the same roll-outs, in CPU time, on one thread as each rank of the demo has."""
    torch.set_num_threads(1)
    batches = cycle(pq.read_table(demo / "roll_outs.parquet").to_batches(32))
    trainers = [
        Trainer.from_pretrained(demo / "policy", prompt_value=on, gradient_checkpointing=False) for on in (False, True)
    ]
    seconds = np.zeros((steps, 2))
    for step in range(steps):
        problems = next(batches).to_pylist()
        batch = [[cell for row in problems for cell in row[key]] for key in ("roll_in_ids", "roll_outs_ids", "labels")]
        for which in (step % 2, 1 - step % 2):
            began = time.process_time()
            trainers[which].step(*batch)
            seconds[step, which] = time.process_time() - began
    without, with_flag = seconds.reshape(-1, 2, 2).sum(1).T  # Over two steps, each has gone first once.
    ratios = with_flag / without
    low, high = np.quantile(np.median(np.random.default_rng(0).choice(ratios, (1000, len(ratios))), 1), [0.025, 0.975])
    return f"{np.median(ratios):.3f} ({low:.3f}, {high:.3f})"


if __name__ == "__main__":
    tyro.cli(main)
