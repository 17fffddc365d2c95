"""From the options to the model that trains: its head, its adapters, and what is frozen."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from verifier.data.prompt_format import PromptFormat
from verifier.models.exactness import check_length
from verifier.models.folders import find_model
from verifier.models.storage import head_size, load_config, load_lm_head, load_model
from verifier.models.value_model import ValueModel
from verifier.objectives import Objective
from verifier.runtime.errors import UserError
from verifier.training.config import TrainerConfig
from verifier.training.lora import add_adapters

Config = TypeVar("Config", bound=TrainerConfig)


def fill_defaults(config: Config, base: Path, objective: Objective) -> Config:
    """`config`, checked against the model in `base`, with the defaults that depend on that."""
    check_length(load_config(base), config.max_length)
    labels: Any = head_size(base)
    if labels and config.num_labels not in (None, labels):
        raise UserError(f"{base} has a head with {labels} labels, and --num-labels is {config.num_labels}")
    if labels not in (None, 1, 3):
        raise UserError(f"{base} has a head with {labels} labels, and training needs 1 or 3")
    labels = labels or config.num_labels or objective.default_labels
    return replace(config, num_labels=labels, lora_rank=config.lora_rank or (16 if config.use_dora else None))


def load_prompt_format(config: TrainerConfig, base: Path) -> PromptFormat | None:
    tokenizer = find_model(config.tokenizer_path, weights=False) if config.tokenizer_path else None
    return PromptFormat.load(base, tokenizer, config.system_prompt, config.prompt_suffix, config.chat_template_kwargs)


def load_trainable(folder: Path, config: TrainerConfig) -> ValueModel:
    """New weights follow from the seed, and the caller's random numbers go on as they would have."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = load_model(folder, config.num_labels, config.attention_dropout, config.max_length)
        if config.lm_loss_weight:
            model.lm_head = load_lm_head(folder)
        choose_trained(model, config)
    return model


def choose_trained(model: ValueModel, config: TrainerConfig) -> None:
    if config.lora_rank:
        add_adapters(model, config.lora_rank, config.use_dora)
    if config.freeze_layers > len(model.layers):
        raise UserError(f"--freeze-layers is {config.freeze_layers}, and the backbone has {len(model.layers)}")
    if config.freeze_layers:
        embeddings = [module for module in model.model.modules() if isinstance(module, nn.Embedding)]
        for module in [*embeddings, *model.layers[: config.freeze_layers]]:
            module.requires_grad_(False)
