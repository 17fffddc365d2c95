"""From the options to the model that trains: its head, its adapters, and what is frozen."""

from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import nn

from verifier.data.example import Example
from verifier.models.backbone import Backbone
from verifier.models.exactness import check_length
from verifier.models.head_record import HeadRecord, Tokens
from verifier.models.heads import Head
from verifier.models.io.folders import find_model
from verifier.models.io.saving import stock_token_classifier
from verifier.models.io.storage import check_has_weights, head_of, load_config, load_lm_head, load_model, record_of
from verifier.models.value_model import ValueModel
from verifier.objectives import Objective
from verifier.objectives.base import unshared_targets
from verifier.runtime.console import log
from verifier.runtime.errors import UserError
from verifier.training.config import TrainerConfig
from verifier.training.step.lora import add_adapters

Config = TypeVar("Config", bound=TrainerConfig)


def fill_defaults(config: Config, base: Path, objective: Objective) -> Config:
    """`config`, checked against the model in `base`, with the defaults that depend on that."""
    layers = config.model.keep_layers
    check_length(text := load_config(base, layers), config.text.max_length)
    check_context_parallel(Backbone.of(text, config.text.max_length), config.scale.context_parallel)
    saved_head, kind = head_of(base), head_kind(config, base)
    kept = saved_head if saved_head and saved_head.ours and saved_head.kind == kind else None
    labels: Any = kept and kept.labels
    if labels and config.model.num_labels not in (None, labels):
        raise UserError(f"{base} has a head with {labels} labels, and --num-labels is {config.model.num_labels}")
    if labels not in (None, 1, 3):
        raise UserError(f"{base} has a head with {labels} labels, and training needs 1 or 3")
    if kind == "linear":
        if config.model.num_labels == 3 or config.loss.train_bt_model:
            raise UserError("a linear head is regressed on the outcome: it has one label, and takes no pairs")
        stock_token_classifier(text)  # which it will be saved as
    if saved_head and not kept:
        log.warning(f"the head of {base} is replaced by a new, random {kind} head")
    if kept and layers and layers < (depth := load_config(base).num_hidden_layers):
        log.warning(f"the head of {base} was trained on layer {depth}, and has to learn layer {layers} anew")
    labels = labels or config.model.num_labels or (1 if kind == "linear" else objective.default_labels)
    return config.changed(
        head=kind, num_labels=labels, lora_rank=config.model.lora_rank or (16 if config.model.use_dora else None)
    )


def check_context_parallel(backbone: Backbone, ranks: int) -> None:
    if fault := backbone.context_parallel_fault(ranks):
        raise UserError(f"--context-parallel {ranks} cannot serve this backbone: {fault}")


def head_kind(config: TrainerConfig, base: Path) -> Literal["mlp", "linear"]:
    saved_head = head_of(base)
    return config.model.head or (saved_head.kind if saved_head and saved_head.ours else "mlp")


def new_head(config: TrainerConfig) -> Head:
    return Head(config.model.num_labels or 3, config.model.head or "mlp")


def head_record(
    config: TrainerConfig, head: Head, objective: Objective, stepwise: bool, reference_key: str | None
) -> HeadRecord:
    """What training will teach the head. `stepwise`: the data has labels for steps."""
    scale = objective.output_is or ("value" if head.is_critic else "logit")
    if scale == "value" and head.labels > 1:
        raise UserError(f"{type(objective).__name__} takes the output for the value itself, so it needs --num-labels 1")
    if not objective.output_is and head.is_critic:
        log.warning(
            f"the linear head's output will be read as the value itself. If {type(objective).__name__} takes it "
            'for a logit, give the class `output_is = "logit"`'
        )
    if config.loss.prompt_value and not objective.gives_probabilities:
        raise UserError("--prompt-value needs values that estimate the labels, and a loss on pairs only ranks them")
    if reference_key and head.is_critic:
        raise UserError("a linear head is loaded by other tools, which would leave out the reference: use --head mlp")
    tokens: Tokens = "steps" if stepwise else tokens_read(objective)
    return HeadRecord(tokens, scale, config.text.max_length, config.loss.prompt_value, reference_key or None)


def choose_reference_key(given: str | None, base: Path) -> str | None:
    """A warm start reads what its model did, unless the key is given as empty."""
    return record_of(base).reference_key if given is None else given


def tokens_read(objective: Objective) -> Tokens:
    """Found by asking it, on a roll-out of eight tokens."""
    example = Example.of(np.zeros(13, np.int64), start=5, label=0)
    read = set(unshared_targets(objective, [example] * objective.item_size).read.tolist())
    if read >= set(example.labelled.tolist()):
        return "all"
    return "last" if read == {example.end - 1} else "some"


def load_trainable(folder: Path, config: TrainerConfig, mapped: bool = False) -> ValueModel:
    """New weights follow from the seed, and the caller's random numbers go on as they would have."""
    options = config.model
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = load_model(
            folder, new_head(config), options.attention_dropout, config.text.max_length, mapped, options.keep_layers
        )
        if config.loss.lm_loss_weight:
            model.lm_head = _output_layer(folder, config, model, mapped)
        choose_trained(model, config)
    return model


def _output_layer(folder: Path, config: TrainerConfig, model: ValueModel, mapped: bool) -> nn.Linear | None:
    """The folder's own comes first, since a run that is resumed has trained it."""
    try:
        return load_lm_head(folder, mapped)
    except UserError:
        if not config.loss.lm_head_path:
            raise
    check_has_weights(source := find_model(config.loss.lm_head_path))
    layer = load_lm_head(source, mapped)
    if not layer or layer.weight.shape != (model.config.vocab_size, model.backbone.width):
        raise UserError(
            f"{config.loss.lm_head_path} has no output layer that fits {folder}: give the model that it began as"
        )
    return layer


def choose_trained(model: ValueModel, config: TrainerConfig) -> None:
    if config.model.lora_rank:
        add_adapters(model, config.model.lora_rank, config.model.use_dora)
    if config.model.freeze_layers > len(model.layers):
        raise UserError(f"--freeze-layers is {config.model.freeze_layers}, and the backbone has {len(model.layers)}")
    if config.model.freeze_layers:
        embeddings = [module for module in model.model.modules() if isinstance(module, nn.Embedding)]
        for module in [*embeddings, *model.layers[: config.model.freeze_layers]]:
            module.requires_grad_(False)
