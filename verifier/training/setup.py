"""From the flags, and the newest checkpoint if there is one, to all that the loop needs."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from verifier.data.dataset import RollOuts
from verifier.data.prompt_format import PromptFormat
from verifier.models.exactness import check_length
from verifier.models.folders import find_model, weights_fingerprint
from verifier.models.storage import load_config, load_head, load_lm_head, load_model
from verifier.runtime.console import log
from verifier.runtime.errors import UserError
from verifier.runtime.ranks import Ranks
from verifier.training import checkpoints
from verifier.training.checkpoints import RunState
from verifier.training.config import TrainConfig
from verifier.training.learner import Learner
from verifier.training.resume_checks import check_changes
from verifier.training.splits import load_splits


@dataclass(frozen=True)
class Inputs:
    config: TrainConfig
    """With the defaults that depend on the model filled in."""
    base: Path
    prompt_format: PromptFormat | None
    train: RollOuts
    validation: RollOuts | None
    fingerprints: dict[str, str | None]
    checkpoint: Path | None
    saved: RunState | None

    @property
    def settings(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self.config)))


def load_inputs(config: TrainConfig, ranks: Ranks) -> Inputs:
    """Read and check everything, and change nothing in the run folder."""
    checkpoint, saved = checkpoints.newest_whole(config.run_folder, ranks) or (None, None)

    def load() -> Inputs:
        base, model_fingerprint = _find_base(config, checkpoint, saved)
        backbone = load_config(base)
        check_length(backbone, config.max_length)
        filled = _fill_defaults(config, base)
        tokenizer = find_model(config.tokenizer_path, weights=False) if config.tokenizer_path else None
        prompt_format = PromptFormat.load(base, tokenizer, config.system_prompt)
        train, validation, prompt_format = load_splits(filled, prompt_format, backbone.vocab_size)
        fingerprints = {
            "model": model_fingerprint,
            "prompt format": json.dumps(prompt_format.record) if prompt_format else None,
            "training data": train.fingerprint,
            "validation data": validation.fingerprint if validation else None,
        }
        return Inputs(filled, base, prompt_format, train, validation, fingerprints, checkpoint, saved)

    inputs = ranks.first_then_rest(load)  # Rank 0 downloads and fills the caches.
    if any(other != inputs.fingerprints for other in ranks.share(inputs.fingerprints)):
        raise UserError("the ranks see different data or models: the paths must hold the same files on every node")
    if saved:
        check_changes(saved, inputs.settings, inputs.fingerprints)
    if inputs.prompt_format is None:
        log.warning("%s has no tokenizer, so checkpoints will read ids only; --tokenizer-path adds one", inputs.base)
    return inputs


def build_learner(inputs: Inputs, ranks: Ranks) -> Learner:
    config = inputs.config
    torch.manual_seed(config.seed)
    weights = inputs.checkpoint if inputs.checkpoint and not config.lora_rank else inputs.base
    model = load_model(weights, config.num_labels, config.attention_dropout)
    if config.lm_loss_weight:
        model.lm_head = load_lm_head(weights)
    learner = Learner(model, config, ranks)
    if inputs.checkpoint and inputs.saved:
        learner.updates, learner.skipped_in_a_row = inputs.saved.updates, inputs.saved.skipped_in_a_row
        checkpoints.load_tensors(inputs.checkpoint, learner.resume_tensors(), ranks)
        log.info("Resuming from %s", inputs.checkpoint)
    return learner


def _find_base(config: TrainConfig, checkpoint: Path | None, saved: RunState | None) -> tuple[Path, str | None]:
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
            return checkpoint, saved.fingerprints["model"]
        raise
    return base, weights_fingerprint(base)


def _fill_defaults(config: TrainConfig, base: Path) -> TrainConfig:
    head = load_head(base)
    own: Any = len(head["score.2.weight"]) if head else None
    if own and config.num_labels not in (None, own):
        raise UserError(f"{base} has a head with {own} labels, and --num-labels is {config.num_labels}")
    if own not in (None, 1, 3):
        raise UserError(f"{base} has a head with {own} labels, and training needs 1 or 3")
    return replace(
        config,
        num_labels=own or config.num_labels or (1 if config.train_bt_model else 3),
        lora_rank=config.lora_rank or (16 if config.use_dora else None),
    )
