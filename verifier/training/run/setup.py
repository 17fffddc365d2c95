"""From the flags, and the newest checkpoint if there is one, to all that the loop needs."""

import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from verifier.data.batching.dataset import RollOuts
from verifier.data.batching.mixing import MixedSampler
from verifier.data.batching.sampler import Batches
from verifier.data.io.sources import paths_in
from verifier.data.labels import success
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.problems import DATA_RULES
from verifier.models.io.folders import find_model, weight_files, weights_fingerprint
from verifier.models.io.formats import load_format
from verifier.models.io.storage import check_has_weights, load_config
from verifier.models.io.trained_prompts import read_trained_prompts
from verifier.objectives.balance import BalancedSampler
from verifier.objectives.base import Objective
from verifier.runtime.console import log
from verifier.runtime.errors import UserError, located
from verifier.runtime.ranks import Ranks
from verifier.training.config import TrainConfig
from verifier.training.run import checkpoints
from verifier.training.run.checkpoints import RunState
from verifier.training.run.defaults import choose_loss_and_batch, choose_schedule
from verifier.training.run.resume_checks import check_changes, problem_rules_of, with_stored_settings
from verifier.training.run.splits import Splitter
from verifier.training.step.losses import choose_objective
from verifier.training.step.model_setup import choose_reference_key, fill_defaults, load_trainable
from verifier.training.trainer import Trainer


@dataclass(frozen=True)
class Inputs:
    config: TrainConfig
    """With the defaults that depend on the model and the data filled in."""
    base: Path
    objective: Objective
    prompt_format: PromptFormat | None
    train: RollOuts
    validation: RollOuts | None
    sampler: Batches
    fingerprints: dict[str, str | None]
    checkpoint: Path | None = None
    saved: RunState | None = None


def read_inputs(config: TrainConfig, base: Path, saved: RunState | None = None) -> Inputs:
    """Check the flags and the data against the model in `base`, whose weights need not be there."""
    problem_rules = problem_rules_of(saved) if saved else DATA_RULES
    trained_prompts = set() if saved else read_trained_prompts(base)
    held_out = json.loads(saved.fingerprints.get("held out") or "null") if saved else None
    objective = choose_objective(config, base)
    as_given, config = config, fill_defaults(config, base, objective)
    columns = replace(config.columns, reference_key=choose_reference_key(config.columns.reference_key, base))
    config = config.changed(reference_key=columns.reference_column)  # The checkpoint names the column that was read.
    soft_labels = config.model.num_labels == 1 and objective.gives_probabilities
    prompt_format, vocabulary = load_format(base, config.text, config.text.system_prompt), load_config(base).vocab_size
    splitter = Splitter(config, prompt_format, vocabulary, soft_labels, problem_rules, trained_prompts, held_out)
    train, validation, prompt_format, eval_size = splitter.load()
    config = config.changed(eval_size=eval_size)
    if objective.item_size != 2 and any(data and data.sampler_index.in_pair.any() for data in (train, validation)):
        if config.loss.objective or "train_bt_model" in config.given or not train.sampler_index.in_pair.all():
            raise UserError("chosen and rejected say which is better, and not which is correct: use --train-bt-model")
        log.info("The data is preferences, so the loss is that of --train-bt-model")
        return read_inputs(as_given.changed(train_bt_model=True), base, saved)
    config = choose_loss_and_batch(config, objective, train)
    sampler = _sampler(config, objective, train)
    config = choose_schedule(config, sampler, validation)
    if trained_prompts and validation:
        held_out = np.unique(validation.index["identity"][validation.selected]).tolist()
    fingerprints = {
        "data rules": str(DATA_RULES),
        "problem rules": str(problem_rules),
        "held out": json.dumps(held_out) if held_out else None,
        "prompt format": json.dumps(prompt_format.record) if prompt_format else None,
        "training data": train.fingerprint,
        "validation data": validation.fingerprint if validation else None,
    }
    return Inputs(config, base, objective, prompt_format, train, validation, sampler, fingerprints)


def _sampler(config: TrainConfig, objective: Objective, train: RollOuts) -> Batches:
    balanced = partial(BalancedSampler, item_size=objective.item_size)
    make = balanced if config.batches.balance_labels else objective.sampler
    sizes = config.batches.total_batch_size, config.batches.small_group_size
    if not config.batches.data_weights:
        return make(train.sampler_index, *sizes, config.seed)
    samplers = []
    for path, source in zip(paths_in(config.data_path), train.by_source(), strict=True):
        with located(path):
            samplers.append(make(source.sampler_index, *sizes, config.seed))
    return MixedSampler(samplers, train.source_sizes, config.batches.data_weights)


def _pass_rate(config: TrainConfig, train: RollOuts) -> float:
    """Of the batches as they would be without --balance-labels."""
    rates = [success(source.sampler_index.labels).mean() for source in train.by_source()]
    return float(np.average(rates, weights=config.batches.data_weights or None))


def load_inputs(config: TrainConfig, ranks: Ranks) -> Inputs:
    """Read and check everything, and change nothing in the run folder."""
    checkpoint, saved = checkpoints.latest_intact(config.run_folder, ranks) or (None, None)
    config = with_stored_settings(config, saved) if saved else config

    def load() -> Inputs:
        base, of_model = _find_base(config, checkpoint, saved)
        check_has_weights(base)
        inputs = read_inputs(config, base, saved)
        return replace(inputs, fingerprints=of_model | inputs.fingerprints, checkpoint=checkpoint, saved=saved)

    inputs = ranks.first_then_rest(load)  # Rank 0 downloads and fills the caches.
    if any(other != inputs.fingerprints for other in ranks.all_gather(inputs.fingerprints)):
        raise UserError("the ranks see different data or models: the paths must hold the same files on every node")
    if saved:
        check_changes(saved, inputs.config, inputs.fingerprints)
    if inputs.prompt_format is None:
        log.warning("%s has no tokenizer, so checkpoints will read ids only; --tokenizer-path adds one", inputs.base)
    return inputs


def build_trainer(inputs: Inputs, ranks: Ranks) -> Trainer:
    config, checkpoint, saved = inputs.config, inputs.checkpoint, inputs.saved
    folder = checkpoint if checkpoint and not config.model.lora_rank else inputs.base
    model = load_trainable(folder, config, mapped=config.scale.sharding == "fsdp" and ranks.size > 1)
    stepwise = inputs.train.has_step_labels
    balanced_from = _pass_rate(config, inputs.train) if config.batches.balance_labels else None
    trainer = Trainer(
        model,
        inputs.prompt_format,
        inputs.objective,
        config,
        ranks,
        stepwise,
        balanced_from,
        config.columns.reference_key,
    )
    if checkpoint and saved:
        trainer.steps_taken = saved.step
        trainer.optimizer.updates, trainer.optimizer.skipped_in_a_row = saved.updates, saved.skipped_in_a_row
        checkpoints.load_tensors(checkpoint, trainer.optimizer.resume_tensors(), ranks)
        log.info("Resuming from %s", checkpoint)
    return trainer


def _find_base(
    config: TrainConfig, checkpoint: Path | None, saved: RunState | None
) -> tuple[Path, dict[str, str | None]]:
    try:
        base = find_model(config.model_path)
    except UserError:
        if (
            checkpoint
            and saved
            and saved.settings["model_path"] == config.model_path
            and not saved.settings["lora_rank"]
        ):
            log.warning("%s is out of reach; the checkpoint holds all that is needed of it", config.model_path)
            return checkpoint, {name: saved.fingerprints.get(name) for name in ("model", "model's content")}
        raise
    return base, {"model": _sampled_fingerprint(base), "model's content": weights_fingerprint(base)}


def _sampled_fingerprint(folder: Path) -> str:
    """All that the first runs of format 1 know their model by: 256 samples of each weight file."""
    digest = xxhash.xxh3_64()
    for path in weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(256):
                file.seek(size * sample // 256)
                digest.update(file.read(16384))
    return digest.hexdigest()
