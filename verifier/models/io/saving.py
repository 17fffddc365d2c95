"""Writing a value model's weights and config as a Hugging Face folder."""

import copy
import json
import re
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING

from verifier.models.io.storage import FORMAT_VERSION
from verifier.models.io.stored_record import RECORD_KEY
from verifier.models.value_model import ValueModel
from verifier.runtime.errors import UserError


def save_model(folder: Path, model: ValueModel, weights: dict[str, Tensor], **settings: Any) -> None:
    """Write `weights`, the model's whole state dict, in the paper's names, or as a stock token classifier."""
    names = ["incorrect", "correct", "unfinished"][: model.num_labels] if model.num_labels > 1 else ["correct"]
    architecture = type(model.config).__name__.removesuffix("Config") + "ForClassifier"
    if model.head_design.is_critic:
        architecture, prefix, head = token_classifier_names(model.config)
        weights = {"score.bias": weights["score.weight"].new_zeros(1)} | weights
        weights = {re.sub(r"^model\b", prefix, re.sub(r"^score\b", head, name)): x for name, x in weights.items()}
        settings = {"classifier_dropout": 0.0} | settings
    config = json.loads(model.config.to_json_string())
    for stale in ("auto_map", "quantization_config"):
        config.pop(stale, None)
    config |= {
        "architectures": [architecture],
        "id2label": dict(enumerate(names)),
        "label2id": {name: label for label, name in enumerate(names)},
        "verifier_format_version": FORMAT_VERSION,
        RECORD_KEY: asdict(model.record),
    }
    # transformers 4, which the paper's code uses, would silently take its own default for the rotary embedding.
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope.pop("rope_theta")
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = rope
    (folder / "config.json").write_text(json.dumps(config | settings, indent=2) + "\n")
    uses = Counter(weight.untyped_storage().data_ptr() for weight in weights.values())
    apart = {  # Tied weights are written twice.
        name: weight.clone() if uses[weight.untyped_storage().data_ptr()] > 1 else weight.contiguous()
        for name, weight in weights.items()
    }
    save_file(apart, folder / "model.safetensors", {"format": "pt"})


def token_classifier_names(config: Any) -> tuple[str, str, str]:
    """The family's stock class, and what it calls its backbone and its head."""
    if type(config) not in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        raise UserError(
            f"--head linear makes a stock token classifier, and transformers has none for {config.model_type}"
        )
    with torch.device("meta"):
        stock = MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING[type(config)](copy.deepcopy(config))
    head = next(name for name, part in stock.named_children() if isinstance(part, nn.Linear))
    return type(stock).__name__, stock.base_model_prefix, head
