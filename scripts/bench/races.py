"""The product's training step and scorer against the baselines."""

import gc
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bench.baselines import Baseline, RollOut
from bench.measure import Contender, product_rate, race, timed
from verifier.data.batching.dataset import RollOuts
from verifier.data.batching.packing import pack
from verifier.data.batching.sampler import Sampler
from verifier.data.example import Example
from verifier.inference.config import Precision
from verifier.inference.engine import Engine
from verifier.models.heads import Head
from verifier.models.io.storage import load_model
from verifier.models.value_model import ValueModel
from verifier.objectives import Outcome
from verifier.runtime.console import log
from verifier.runtime.hardware import gpu_api, is_gpu
from verifier.runtime.ranks import Ranks
from verifier.training.config import TrainerConfig
from verifier.training.step.model_setup import load_trainable
from verifier.training.trainer import Trainer


@dataclass(frozen=True)
class Track:
    """What every race of one run shares."""

    device: torch.device
    precision: Precision
    checkpointing: bool
    rounds: int
    with_defaults: bool

    @property
    def tolerance(self) -> float:
        return 1e-5 if self.precision == "fp32" else 0.03


def race_training(
    title: str, folder: Path, data: RollOuts, batch_size: int, group_size: int, track: Track, alone_only: bool = False
) -> None:
    """`alone_only` is for recurrent layers, which the padding-free baseline would run across roll-outs."""
    config = TrainerConfig.of(
        num_labels=3,
        p_dropout=0,
        max_lr=0,  # The optimiser does all its work, and every contender has the same weights.
        precision=track.precision,
        gradient_checkpointing=track.checkpointing,
        activation_gib=0 if track.checkpointing else None,  # every layer, as in the baselines
        micro_batch_tokens=32768 if track.checkpointing else None,
    )
    batches = _batches(data, batch_size, group_size, track.rounds)
    losses: dict[int, float] = {}

    def start(config: TrainerConfig) -> tuple[Trainer, Contender]:
        trainer = Trainer(load_trainable(folder, config), None, Outcome(), config, Ranks(0, 1, track.device))
        sampler = Sampler(data.sampler_index.problems, batch_size, group_size, config.seed)
        return trainer, _tree_step(trainer, data, sampler, losses, track.tolerance)

    _race_steps(f"Training: {title}", folder, *start(config), batches, track, alone_only)
    for compiled in (False, True) if track.with_defaults else ():
        gc.collect()
        gpu_api().empty_cache()  # The defaults go by what is free.
        own = config.changed(
            gradient_checkpointing=True, activation_gib=None, micro_batch_tokens=None, compile=compiled
        )
        _time_steps(*start(own), batches, track)


def _tree_step(
    trainer: Trainer, data: RollOuts, sampler: Sampler, losses: dict[int, float], tolerance: float
) -> Contender:
    """`losses` holds what other settings gave at each step, which these must give too."""
    collator = trainer.collator(data)

    def step(number: int) -> float:
        items = sampler.batch(number) if number else np.arange(1)
        loss = trainer.update(collator.batch(items), time.perf_counter())["train/loss"]
        np.testing.assert_allclose(loss, losses.setdefault(number, loss), atol=tolerance, rtol=0)
        return loss

    return step


def _race_steps(
    title: str,
    folder: Path,
    trainer: Trainer,
    tree: Contender,
    batches: list[list[RollOut]],
    track: Track,
    alone_only: bool,
) -> None:
    baseline = Baseline(folder, trainer.model, trainer.optimizer.adamw, track.checkpointing)
    contenders: dict[str, Contender] = {
        "prefix tree": tree,
        "padded, 8 a batch, with a mask": lambda step: baseline.train_padded(batches[step], 8, mask=True),
        "padded, 8 a batch, no mask": lambda step: baseline.train_padded(batches[step], 8, mask=False),
        "padding-free, packed": lambda step: baseline.train_packed(batches[step], trainer.memory.budget.tokens),
        "each roll-out alone": lambda step: baseline.train_padded(batches[step], 1, mask=False),
    }
    if alone_only:
        contenders = {name: contenders[name] for name in ("prefix tree", "each roll-out alone")}
    elif is_gpu(track.device):  # A mask rules out the flash kernel, so nobody trains long sequences with one.
        del contenders["padded, 8 a batch, with a mask"]
    seconds = race(title, contenders, track.rounds, track.device, track.tolerance)
    _report_rate(trainer.model, batches[1:], seconds, track.device)


def _time_steps(trainer: Trainer, step: Contender, batches: list[list[RollOut]], track: Track) -> None:
    warm_up = timed(partial(step, 0), track.device)[1]
    title = f"With the trainer's own memory settings ({trainer.memory.budget.tokens:,} tokens a pass)"
    title += f" and --compile ({warm_up:.0f} s)" if trainer.config.scale.compile else ""
    seconds = race(title, {"prefix tree": step}, track.rounds, track.device, track.tolerance)
    _report_rate(trainer.model, batches[1:], seconds, track.device)


def race_scoring(title: str, folder: Path, data: RollOuts, batch_size: int, group_size: int, track: Track) -> None:
    model = load_model(folder, Head(3))
    model.set_precision(track.precision, track.device)
    engine = Engine(model.freeze().to(track.device), track.device)
    baseline = Baseline(folder, model)
    batches = _batches(data, batch_size, group_size, track.rounds)

    def tree(number: int) -> list[float | None]:
        return [
            score.value if score else None
            for score in engine.run([Example.of(x.ids, x.start) for x in batches[number]])
        ]

    contenders: dict[str, Contender] = {
        "prefix tree": tree,
        "one sequence at a time": lambda number: baseline.score_padded(batches[number], 1),
        "padded, sorted by length": lambda number: baseline.score_padded(batches[number], engine.micro_batch_tokens),
    }
    seconds = race(f"Scoring: {title}", contenders, track.rounds, track.device, track.tolerance)
    log.info(f"{sum(len(x.ids) for batch in batches[1:] for x in batch) / sum(seconds):,.0f} input tokens a second")


def _batches(data: RollOuts, batch_size: int, group_size: int, rounds: int) -> list[list[RollOut]]:
    """One roll-out to warm up on, then the trainer's own batches."""
    sampler = Sampler(data.index["problem"][data.selected], batch_size, group_size, TrainerConfig().seed)
    chosen = [data.selected[:1], *(data.selected[sampler.batch(step)] for step in range(1, rounds + 1))]
    starts, labels = data.index["start"], data.index["label"]
    return [[RollOut(data.example(i).ids, int(starts[i]), int(labels[i])) for i in batch] for batch in chosen]


def _report_rate(model: ValueModel, batches: list[list[RollOut]], seconds: list[float], device: torch.device) -> None:
    """Useful FLOPs: the layers' matrices and attention, for each distinct prefix once. Recomputation is not useful."""
    depths = np.concatenate([pack([item.ids for item in batch]).positions for batch in batches])
    rate = model.training_flops(depths) / sum(seconds)
    peak = product_rate(device, model.compute_dtype)
    saved = 1 - len(depths) / sum(len(item.ids) for batch in batches for item in batch)
    log.info(
        f"The tree saves {saved:.0%} of the tokens. It runs {len(depths) / sum(seconds):,.0f} a second, "
        f"at {rate / 1e9:,.0f} GFLOP/s: an MFU of {rate / peak:.0%} against a large matmul's {peak / 1e9:,.0f}."
    )
