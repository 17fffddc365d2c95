"""Memory for long roll-outs: at full size by simulation, and on real CPU ranks."""

import os
import socket
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.multiprocessing as multiprocessing

from bench import workloads
from bench.simulation import PeakTracker, tracked_peak, write_job
from verifier.data.example import Example
from verifier.objectives import Outcome
from verifier.runtime.console import show_table
from verifier.runtime.ranks import join_ranks
from verifier.training.config import TrainConfig, TrainerConfig
from verifier.training.planning.cost import plan_job
from verifier.training.run.setup import read_inputs
from verifier.training.step.collate import StepBatch, collate
from verifier.training.step.model_setup import load_trainable
from verifier.training.trainer import Trainer

SPLIT = {"gpus": 8, "sharding": "fsdp", "context_parallel": 8}
LAYOUTS: list[tuple[str, dict[str, Any]]] = [
    ("Qwen2.5-1.5B", {}),
    ("Qwen2.5-1.5B", SPLIT),
    ("Qwen3-8B", {"lora_rank": 16}),
    ("Qwen3-8B", {"gpus": 8, "sharding": "fsdp"}),
    ("Qwen3-8B", SPLIT),
]


def simulate_longest(scratch: Path) -> None:
    """The longest roll-out that the dry run says fits, and the tracked peak of a step at that length."""
    rows = []
    for model, layout in LAYOUTS:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            config = TrainConfig.of(**write_job(Path(folder), model, 1024, **layout))
            length = plan_job(read_inputs(config, Path(config.model_path))).longest_that_fits
            peaks = [tracked_peak(write_job(Path(folder), model, length, turns=n, **layout)) / 2**30 for n in (1, 100)]
        name = f"{model}, LoRA" if config.model.lora_rank else model
        rows.append([name, config.planning.dry_run_ranks, config.scale.context_parallel, length, *peaks])
    show_table("simulated GPUs of 80 GiB", ["", "GPUs", "N", "longest", "tracked GiB", "with 100 turns"], rows)


def measure_split(scratch: Path, length: int = 16384) -> None:
    """What one roll-out's forward and backward pass adds on the fullest of N real ranks, all layers recomputed."""
    backbone, peaks = workloads.save_backbone(scratch / "split", workloads.SMALL), {}
    for ranks in (1, 2):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        found = torch.zeros(ranks, dtype=torch.int64).share_memory_()
        multiprocessing.spawn(_one_pass, (backbone, length, port, found), ranks)
        peaks[ranks] = int(found.max())
    rows = [[ranks, peak >> 20, peak / peaks[1]] for ranks, peak in peaks.items()]
    show_table(f"one roll-out of {length:,} tokens on CPU ranks", ["--context-parallel", "peak MiB", "ratio"], rows)


def _one_pass(rank: int, backbone: Path, length: int, port: int, found: torch.Tensor) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(len(found)), RANK=str(rank))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    config = TrainerConfig.of(max_length=length, activation_gib=0, precision="fp32", context_parallel=len(found))
    with join_ranks() as ranks:
        trainer = Trainer(load_trainable(backbone, config), None, Outcome(), config, ranks)
        example = Example.of(np.arange(length) % 1000, 100, label=1)
        micro = collate([example], np.arange(1), trainer.objectives, ranks.device, share=True)
        tracker = PeakTracker()
        with tracker:
            trainer.accumulate(1, StepBatch([micro], 1))
        found[rank] = tracker.peak
