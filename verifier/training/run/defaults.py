"""The defaults that follow the data. With as many roll-outs as the paper's run draws, each is the paper's."""

import math

import numpy as np

from verifier.data.batching.dataset import RollOuts
from verifier.data.batching.mixing import MixedSampler
from verifier.data.batching.sampler import Batches
from verifier.data.labels import success
from verifier.objectives import Objective, Outcome, Pairwise
from verifier.runtime.console import log
from verifier.runtime.errors import UserError
from verifier.runtime.flags import as_flags
from verifier.training.config import FROM_DATA, TrainConfig

_PAPER = TrainConfig()
_PAPERS_ROLL_OUTS = _PAPER.optimizer.num_steps * _PAPER.batches.total_batch_size
_MOST_EPOCHS = 10
"""Of any one source, where --data-weights draws a small one often."""
_LOPSIDED = 0.25
"""Below this fraction of the rarer outcome, most of a batch teaches only the pass rate."""
_FEW_ROLL_OUTS = 4000
"""Below this, a model can lower its loss by learning which of its problems are hard."""


def held_out_problems(problems: int, at_most: int) -> int:
    """A tenth, or up to a fifth where that is under 32."""
    return min(at_most, max(1, problems // 10, min(32, problems // 5)))


def choose_loss_and_batch(config: TrainConfig, objective: Objective, train: RollOuts) -> TrainConfig:
    problems = train.sampler_index.problems
    correct = np.bincount(problems, success(train.sampler_index.labels) == 1)
    failed = np.bincount(problems) - correct
    pairs = int(np.minimum(correct, failed).sum())
    short_run = len(train) < _PAPERS_ROLL_OUTS and type(objective) is Outcome and not train.has_step_labels

    # Balancing keeps only what is in a pair, so enough must be.
    rarer = min(correct.sum(), failed.sum())
    lopsided = 0 < rarer < _LOPSIDED * len(train) and pairs >= rarer / 2
    small = len(train) < _FEW_ROLL_OUTS and 2 * pairs >= len(train) / 4
    pulled_to_a_half = isinstance(objective, Pairwise) and objective.gives_probabilities and pairs > 0
    fault = balancing_fault(config, objective, train)
    if config.batches.balance_labels and fault:
        raise UserError(f"--balance-labels {fault}")
    helps = (short_run and (lopsided or small)) or pulled_to_a_half
    balance = helps and not fault and not config.batches.data_weights
    config = config.with_defaults(balance_labels=bool(balance), last_token_weight=float(short_run))
    epoch = 2 * pairs if config.batches.balance_labels else len(train)
    return config.with_defaults(total_batch_size=batch_size(epoch, objective.item_size))


def batch_size(epoch: int, item_size: int) -> int:
    """The power of two from 16 to 128 that leaves an epoch 1,000 steps, in whole items."""
    size = min(max(16, 2 ** int(math.log2(max(1, epoch / 1000)))), _PAPER.batches.total_batch_size)
    return item_size * math.ceil(size / item_size)


def choose_schedule(config: TrainConfig, sampler: Batches, validation: RollOuts | None) -> TrainConfig:
    steps_per_epoch = sampler.steps_per_epoch
    if epochs := config.batches.num_epochs:
        config = config.changed(num_steps=max(1, math.ceil(round(epochs * steps_per_epoch, 6))))
    else:  # One epoch, or up to three where that is under 100 steps.
        steps = math.ceil(max(steps_per_epoch, min(100, 3 * steps_per_epoch)))
        steps = min(steps, math.ceil(steps * _MOST_EPOCHS / most_epochs(sampler, steps)))
        config = config.with_defaults(num_steps=min(steps, _PAPER.optimizer.num_steps))

    steps = config.optimizer.num_steps
    cost = len(validation or ()) / 3 / config.batches.total_batch_size  # in steps, as it has no backward pass
    every = min(math.ceil(np.clip(2 * cost, steps / 4, steps / 2)), _PAPER.validation.eval_every)
    if "save_every" in config.given:
        config = config.with_defaults(eval_every=_in_step_with(config.saving.save_every, every))
    else:
        config = config.with_defaults(eval_every=every)
        config = config.with_defaults(save_every=_in_step_with(config.validation.eval_every, every))
    return config.with_defaults(best_by="auroc_within" if validation and mixed_problems(validation) else "loss")


def most_epochs(sampler: Batches, steps: int) -> float:
    return max(sampler.epochs(steps)) if isinstance(sampler, MixedSampler) else steps / sampler.steps_per_epoch


def show_chosen(config: TrainConfig) -> None:
    chosen = {name: config.flat[name] for name in config.marked(FROM_DATA) if name not in config.given}
    if words := as_flags({name: value for name, value in chosen.items() if value}):
        log.info("Chosen from the data: %s", words)


def _in_step_with(other: int, wanted: int) -> int:
    """An interval near `wanted` that divides `other` or is a multiple of it, as only validated checkpoints compete."""
    if other <= 0:
        return wanted
    return next(
        (n for n in range(wanted, wanted // 2, -1) if n % other == 0 or other % n == 0),
        other if other < 2 * wanted else wanted,
    )


def balancing_fault(config: TrainConfig, objective: Objective, train: RollOuts) -> str | None:
    """Why --balance-labels cannot serve this run, if it cannot."""
    if config.batches.total_batch_size % 2:
        return "needs an even --total-batch-size"
    if config.loss.prompt_value:
        return "hides each problem's pass rate, which --prompt-value learns: give one"
    if objective.output_is == "value" or config.model.head == "linear":
        return "needs a head that gives logits: it would pull a critic's values to a half"
    if objective.item_size > 2 or type(objective).sampler not in (Objective.sampler, Pairwise.sampler):
        return f"draws the batches, and {type(objective).__name__} draws its own"
    if (train.sampler_index.labels % 1).any() or train.sampler_index.in_pair.any() or train.has_step_labels:
        return "needs correct and failed roll-outs, and not fractions, given pairs or labels for steps"
    return None


def mixed_problems(data: RollOuts) -> int:
    """How many problems have roll-outs whose labels differ."""
    problems, targets = data.sampler_index.problems, success(data.sampler_index.labels)
    return len(np.unique(problems[1:][(np.diff(problems) == 0) & (np.diff(targets) != 0)]))
