"""How long a save holds training up, against a plain synced write of as many bytes."""

import os
import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bench.measure import timed, watch_memory
from bench.workloads import save_backbone
from verifier import Trainer
from verifier.models.io.saving import save_model
from verifier.runtime.console import show_table
from verifier.training.run.checkpoints import RunState
from verifier.training.run.saver import Saver

SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}


def time_saves(scratch: Path, rounds: int) -> None:
    trainer, cpu = Trainer.from_pretrained(save_backbone(scratch / "100M", SHAPE)), torch.device("cpu")
    step = partial(trainer.step, [[6] * 32], [[7] * 32], [1])
    usual = min(timed(step, trainer.ranks.device)[1] for _ in range(4))
    (run := scratch / "saves").mkdir()
    saver, rows = Saver(run, trainer.ranks), []
    for number in range(1, rounds + 1):
        state, checkpoint = RunState(number, number, 0, {}, 0, {}, {}, None), run / f"model_{number}"
        with watch_memory(cpu) as used:
            began, steps = time.perf_counter(), 0
            saver.save(trainer, state, lambda weights, folder: save_model(folder, trainer.model, weights))
            stall = time.perf_counter() - began
            if number % 2:  # Steps take memory of their own, so these rounds measure memory and the others time.
                saver.wait()
            while not checkpoint.exists():
                saver.check()
                steps += bool(step())
            lost = time.perf_counter() - began - steps * usual
        size = sum(path.stat().st_size for path in checkpoint.rglob("*"))
        shutil.rmtree(checkpoint)
        plain = timed(partial(_write_synced, run / "plain", size), cpu)[1]
        rows.append(
            [
                number,
                stall,
                plain,
                stall / plain,
                lost if steps else None,
                None if steps else (max(used) - used[0]) / size,
            ]
        )
    weights = sum(parameter.numel() for parameter in trainer.model.parameters())
    header = ["save", "stall, s", "plain write, s", "stall / plain", "lost with slower steps, s", "memory / size"]
    show_table(f"Saving {weights / 1e6:.0f}M weights with their moments: {size / 2**20:,.0f} MiB", header, rows)


def _write_synced(path: Path, size: int) -> None:
    block = np.random.default_rng(0).bytes(1 << 22)
    with path.open("wb") as file:
        for _ in range(size // len(block)):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
