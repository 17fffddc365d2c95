"""Compare ways to train on the demo's data, each for the same time on one thread.

The ideas that did not earn a flag live here, as subclasses of the trainer's `Learner`.
"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import torch.nn.functional as F
import transformers
import tyro
from bench.workloads import load
from torch import Tensor

from verifier.evaluation.metrics import aurocs_within
from verifier.models.storage import load_lm_head, load_model
from verifier.models.values import log_odds
from verifier.runtime.allocator import keep_freed_memory
from verifier.runtime.console import show_table, start_logging
from verifier.runtime.ranks import Ranks
from verifier.training.collate import Collator, MicroBatch, step_batches
from verifier.training.config import TrainConfig
from verifier.training.learner import Learner
from verifier.training.schedule import learning_rate

RANKS = Ranks(0, 1, torch.device("cpu"))
CONFIG = TrainConfig(max_lr=5e-4, num_steps=1000, num_labels=3, gradient_checkpointing=False)


def tokens_left(batch: MicroBatch) -> np.ndarray:
    return np.repeat(np.cumsum(batch.counts), batch.counts) - 1 - np.arange(len(batch.read))


class LambdaReturns(Learner):
    """A token's target mixes the next token's prediction with that token's target, at lambda = 0.7."""

    def _outcome_loss(self, logits: Tensor, batch: MicroBatch) -> Tensor:
        predicted, left = logits.detach().softmax(1), tokens_left(batch)
        targets = F.one_hot(torch.from_numpy(batch.labels).long(), 3).float()
        for distance in range(1, left.max() + 1):
            rows = np.flatnonzero(left == distance)
            targets[rows] = predicted[rows + 1].lerp(targets[rows + 1], 0.7)
        return F.cross_entropy(logits, targets, reduction="none") @ torch.from_numpy(batch.weights)


class LateTokens(Learner):
    """A token's weight grows in proportion to its position in the roll-out."""

    def _outcome_loss(self, logits: Tensor, batch: MicroBatch) -> Tensor:
        counts = np.repeat(batch.counts, batch.counts)
        weights = 2 * (counts - tokens_left(batch)) / (counts * (counts + 1))
        return super()._outcome_loss(logits, replace(batch, weights=weights.astype(np.float32)))


IDEAS: dict[str, dict[str, Any]] = {
    **{f"groups-{size}": {"small_group_size": size} for size in (1, 2, 4, 8)},
    **{f"lm-{weight}": {"lm_loss_weight": weight} for weight in (0.1, 1)},
    "upper-layers": {"freeze_layers": 1},
    "lower-rate": {"max_lr": 2e-4},
    "lambda-returns": {"kind": LambdaReturns},
    "late-tokens": {"kind": LateTokens},
}


class Entrant:
    def __init__(self, demo: Path, variant: str, seed: int) -> None:
        changes = {name: value for idea in variant.split("+") for name, value in IDEAS[idea].items()}
        kind = changes.pop("kind", Learner)
        config = self._config = replace(CONFIG, seed=seed, **changes)
        torch.manual_seed(seed)
        model = load_model(demo / "policy", new_head=3)
        model.lm_head = load_lm_head(demo / "policy") if config.lm_loss_weight else None
        self.learner, self.steps, self.seconds = kind(model, config, RANKS), 0, 0.0
        self._batches = step_batches(
            Collator(load(str(demo / "roll_outs.parquet")), config, self.learner.budget, RANKS)
        )

    def step(self, allowed: float) -> None:
        """The rate follows the usual schedule, over the time in place of the steps."""
        began = time.process_time()
        rate = learning_rate(1 + int(self.seconds / allowed * CONFIG.num_steps), self._config)
        self.learner.config, self.steps = replace(self._config, max_lr=rate, disable_lr_schedule=True), self.steps + 1
        self.learner.step(self.steps, self._batches(self.steps))
        self.seconds += time.process_time() - began


@torch.no_grad()
def aurocs(learner: Learner, demo: Path) -> list[float]:
    """Within unseen problems, by a roll-out's last, mean and lowest value."""
    data = load(str(demo / "unseen_roll_outs.parquet"))
    batch = Collator(data, CONFIG, learner.budget, RANKS).micro_batch(data.selected[:, None])
    values = log_odds(learner.model.eval()(batch.tree, batch.read).logits).double().sigmoid()
    pooled = np.array([[row[-1], row.mean(), row.min()] for row in values.split(batch.counts.tolist())])
    correct, problems = data.index["label"][batch.roll_outs] == 1, data.index["problem"][batch.roll_outs]
    return [float(np.mean(aurocs_within(scores, correct, problems))) for scores in pooled.T]


def main(demos: tuple[Path, ...], /, variants: tuple[str, ...] = tuple(IDEAS), seconds: float = 30) -> None:
    """DEMOS are folders that `verifier demo` made, one for each seed. A variant is one idea, or several as a+b."""
    torch.set_num_threads(1)
    for seed, demo in enumerate(demos):
        entrants = {variant: Entrant(demo, variant, seed) for variant in variants}
        # They take turns, so that a slow spell of the machine falls on all alike.
        while (behind := min(entrants.values(), key=lambda entrant: entrant.seconds)).seconds < seconds:
            behind.step(seconds)
        rows = [[variant, x.steps, *aurocs(x.learner, demo)] for variant, x in entrants.items()]
        show_table(f"{demo}: AUROC within problems", ["", "steps", "last value", "mean", "lowest"], rows)


if __name__ == "__main__":
    start_logging(first_rank=True, debug=False)
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    keep_freed_memory()
    tyro.cli(main)
