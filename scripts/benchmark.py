"""Time the prefix tree against the usual ways to train and score, on this machine's GPU or else its CPU."""

import gc
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import datasets
import torch
import transformers
import tyro
from bench import workloads
from bench.counts import count_work, time_start_up
from bench.inference import race_reward_model, race_search, race_server
from bench.large_requests import measure_large_requests
from bench.loading import measure_loading
from bench.races import Track, race_scoring, race_training
from bench.sampling import race_collect, race_sampling
from bench.saving import time_saves
from bench.traces import race_turns, time_rendering

from verifier.data.batching.dataset import RollOuts
from verifier.data.io.writers import write_rows
from verifier.data.render.prompt_format import PromptFormat
from verifier.models.heads import Head
from verifier.models.io.folders import find_model
from verifier.models.io.saving import save_model
from verifier.models.io.storage import load_model
from verifier.runtime.allocator import keep_freed_memory
from verifier.runtime.console import log, start_logging
from verifier.runtime.hardware import choose_device, gpu_api, is_gpu

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
Workload = Literal[
    "paper-2",
    "paper-4",
    "paper-8",
    "turns-4",
    "turns-8",
    "traces",
    "qwen3.5",
    "reward-model",
    "save",
    "load",
    "sample",
    "collect",
    "longest",
    "split",
    "rl",
    "unshared",
    "search",
    "serve",
    "large-requests",
    "counts",
    "gsm8k",
    "long",
]


@dataclass(frozen=True)
class Config:
    workloads: tuple[Workload, ...] = ("paper-4", "turns-4", "rl", "unshared", "search", "serve", "counts")
    """paper-N has the paper's data shape and turns-N an agent's, with small groups of N. gsm8k and long need data."""
    data_path: str | None = None
    """Real roll-outs as text: short ones for gsm8k, which runs SmolLM2, and long ones for long."""
    rounds: int = 3
    """Timed batches for each contender."""
    with_defaults: bool = False
    """After a race of training steps, time the tree with the trainer's own memory settings, and with --compile."""
    precision: Literal["fp32", "bf16"] | None = None
    """By default bf16 on a GPU and fp32 on a CPU."""
    shrink: int | None = None
    """Divides the paper's lengths. By default 1 on a GPU and 8 on a CPU."""


def main(config: Config, scratch: Path, shape: dict[str, int] | None = None) -> None:
    gpu = is_gpu(device := choose_device())
    shrink = config.shrink or (1 if gpu else 8)
    track = Track(device, config.precision or ("bf16" if gpu else "fp32"), gpu, config.rounds, config.with_defaults)
    shape = shape or (workloads.QWEN2_1_5B if gpu else workloads.SMALL)
    backbone = workloads.save_backbone(scratch / "backbone", shape)
    where = gpu_api().get_device_name() if gpu else f"{torch.get_num_threads()} CPU threads"
    log.info(f"{where}, {track.precision}, torch {torch.__version__}, transformers {transformers.__version__}")

    def made(name: str, rows: list[workloads.Row], problem_key: str | None = None) -> RollOuts:
        write_rows(scratch / f"{name}.jsonl", lambda: rows)
        return workloads.load(str(scratch / f"{name}.jsonl"), None, 16384 if gpu else 1 << 20, problem_key)

    def value_model(lm: Path = backbone) -> Path:
        model, folder = load_model(lm, Head(3)), Path(tempfile.mkdtemp(dir=scratch))
        save_model(folder, model, model.state_dict())
        return folder

    for name in config.workloads:
        gc.collect()  # the last workload's model
        if name.startswith("paper"):
            size = int(name.removeprefix("paper-"))
            data = made(name, workloads.paper_rows(12, shrink))
            race_training(f"the paper's shape, small groups of {size}", backbone, data, 16, size, track)
        elif name.startswith("turns"):
            size, data = int(name.removeprefix("turns-")), made(name, workloads.turn_rows(12, 512 // shrink), "task")
            race_training(f"episodes of 8 turns, a row each, small groups of {size}", backbone, data, 16, size, track)
        elif name == "qwen3.5":
            heads = dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], shape["num_attention_heads"])
            hybrid = workloads.save_backbone(scratch / name, shape | workloads.QWEN3_5 | heads)
            groups = made("groups", workloads.rl_rows(16, 1024 // shrink, size=8, prompt=3))
            race_training("Qwen3.5, groups of 8", hybrid, groups, 16, 8, track, alone_only=True)
            paper = made("paper", workloads.paper_rows(12, shrink))
            race_training("Qwen3.5, the paper's shape", hybrid, paper, 16, 4, track, alone_only=True)
        elif name == "rl":
            race_scoring("RL groups of 16", backbone, made(name, workloads.rl_rows(16, 1024 // shrink)), 64, 16, track)
        elif name == "unshared":
            data = made(name, workloads.unshared_rows(256, 4096 // shrink))
            race_training("no sharing", backbone, data, 16, 1, track)
            race_scoring("no sharing", backbone, data, 64, 1, track)
        elif name == "search":
            race_search(value_model(), 1024 // shrink, track)
        elif name == "traces":
            chatml = PromptFormat.load(find_model(SMOLLM2), chat_template="chatml")
            assert chatml
            time_rendering(chatml, config.rounds)
            lm = workloads.save_backbone(scratch / name, shape, len(chatml.tokenizer))
            race_turns(value_model(lm), find_model(SMOLLM2), track)
        elif name == "reward-model":
            race_reward_model(backbone, 1024 // shrink, track)
        elif name == "save":
            time_saves(scratch, 2 * config.rounds)
        elif name == "load":
            measure_loading(scratch)
        elif name in ("longest", "split"):
            from bench import long_context  # It needs private parts of torch, which no other workload should wait on.

            (long_context.simulate_longest if name == "longest" else long_context.measure_split)(scratch)
        elif name == "sample":
            race_sampling(find_model(SMOLLM2))
        elif name == "collect":
            race_collect(find_model(SMOLLM2), scratch, config.rounds)
        elif name == "serve":
            race_server(value_model(), 1024 // shrink, track)
        elif name == "large-requests":
            smollm2 = PromptFormat.load(find_model(SMOLLM2, weights=False))
            assert smollm2
            folder = value_model(workloads.save_backbone(scratch / name, shape, len(smollm2.tokenizer)))
            smollm2.save(folder)
            measure_large_requests(folder, smollm2)
        elif name == "counts":
            rows = workloads.paper_rows(200, 16)
            write_rows(scratch / "many.parquet", partial(iter, rows))
            count_work(workloads.load(str(scratch / "many.parquet")), 16)
            time_start_up(rows[:100], scratch)
        elif not config.data_path:
            raise SystemExit(f"{name} needs --data-path")
        elif name == "gsm8k":
            data = workloads.load(config.data_path, PromptFormat.load(find_model(SMOLLM2)), 16384)
            race_training("short real groups on SmolLM2", find_model(SMOLLM2), data, 8, 4, track)
        else:
            prompt_format = PromptFormat.load(find_model(SMOLLM2))
            assert prompt_format
            wide = workloads.save_backbone(scratch / "wide", shape, len(prompt_format.tokenizer))
            data = workloads.load(config.data_path, prompt_format, min(16384, 32768 // shrink))
            race_training("long real answers", wide, data, 8, 4, track)


if __name__ == "__main__":
    keep_freed_memory()  # as the commands do; it helps every contender alike
    start_logging(first_rank=True, debug=False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        main(tyro.cli(Config, description=__doc__), Path(folder))
