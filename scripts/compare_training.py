"""Compare ways to train on the demo's data, each for the same time on one thread.

The ideas that did not earn a flag are objectives: one here, and one in lambda_returns.py.
"""

import time
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import torch.nn.functional as F
import transformers
import tyro
from bench.workloads import load
from lambda_returns import LambdaReturns
from torch import Tensor

from verifier import Trainer
from verifier.evaluation.metrics import aurocs_within
from verifier.objectives import Objective, Output, Targets
from verifier.runtime.allocator import keep_freed_memory
from verifier.runtime.console import show_table, start_logging
from verifier.training.step.schedule import learning_rate

OPTIONS = {"max_lr": 5e-4, "num_steps": 1000, "gradient_checkpointing": False, "device": "cpu"}


class LateTokens(Objective):
    """A token's weight grows in proportion to its position in the roll-out."""

    def loss(self, output: Output, targets: Targets) -> Tensor:
        counts, firsts = (
            targets.counts[targets.roll_outs],
            (targets.counts.cumsum(0) - targets.counts)[targets.roll_outs],
        )
        weights = 2 * (1 + torch.arange(len(counts)) - firsts) / (counts + 1)
        return targets.mean(weights * F.cross_entropy(output.logits, targets.labels.long(), reduction="none"))


IDEAS: dict[str, dict[str, Any]] = {
    **{f"groups-{size}": {"small_group_size": size} for size in (1, 2, 4, 8)},
    **{f"lm-{weight}": {"lm_loss_weight": weight} for weight in (0.1, 1)},
    "upper-layers": {"freeze_layers": 1},
    "lower-rate": {"max_lr": 2e-4},
    "lambda-returns": {"objective": LambdaReturns},
    "late-tokens": {"objective": LateTokens},
}


class Entrant:
    def __init__(self, demo: Path, variant: str, seed: int) -> None:
        changes = {name: value for idea in variant.split("+") for name, value in IDEAS[idea].items()}
        group_size, data = changes.pop("small_group_size", 4), load(str(demo / "roll_outs.parquet"))
        self.trainer, self.steps, self.seconds = (
            Trainer.from_pretrained(demo / "policy", seed=seed, **OPTIONS | changes),
            0,
            0.0,
        )
        self._config, self._collator = self.trainer.config, self.trainer.collator(data)
        self._sampler = self.trainer.objectives[0].sampler(data.sampler_index, 128, group_size, seed)

    def step(self, allowed: float) -> None:
        """The learning rate follows the usual schedule, over the time in place of the steps."""
        began = time.process_time()
        schedule = self._config.optimizer
        rate = learning_rate(1 + int(self.seconds / allowed * schedule.num_steps), schedule)
        self.trainer.config, self.steps = self._config.changed(max_lr=rate, disable_lr_schedule=True), self.steps + 1
        self.trainer.update(self._collator.batch(self._sampler.batch(self.steps)), time.perf_counter())
        self.seconds += time.process_time() - began


def aurocs(trainer: Trainer, demo: Path) -> list[float]:
    """Within unseen problems, by a roll-out's last, mean and lowest value."""
    data = load(str(demo / "unseen_roll_outs.parquet"))
    examples = [data.example(i) for i in data.selected]
    values = trainer.scorer().token_values([x.ids[: x.start] for x in examples], [x.ids[x.start :] for x in examples])
    pooled = np.array([[row[-1], np.mean(row), min(row)] for row in values if row])
    index = data.sampler_index
    return [float(np.mean(aurocs_within(scores, index.labels == 1, index.problems))) for scores in pooled.T]


def main(demos: tuple[Path, ...], /, variants: tuple[str, ...] = tuple(IDEAS), seconds: float = 30) -> None:
    """DEMOS are folders that `verifier demo` made, one for each seed. A variant is one idea, or several as a+b."""
    torch.set_num_threads(1)
    for seed, demo in enumerate(demos):
        entrants = {variant: Entrant(demo, variant, seed) for variant in variants}
        # They take turns, so that a slow spell of the machine falls on all alike.
        while (behind := min(entrants.values(), key=lambda entrant: entrant.seconds)).seconds < seconds:
            behind.step(seconds)
        rows = [[variant, x.steps, *aurocs(x.trainer, demo)] for variant, x in entrants.items()]
        show_table(f"{demo}: AUROC within problems", ["", "steps", "last value", "mean", "lowest"], rows)


if __name__ == "__main__":
    start_logging(first_rank=True, debug=False)
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    keep_freed_memory()
    tyro.cli(main)
