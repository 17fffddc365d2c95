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
from transformers import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, AutoConfig

from verifier.models.io.storage import FORMAT_VERSION
from verifier.models.io.stored_record import RECORD_KEY
from verifier.models.value_model import ValueModel
from verifier.runtime.errors import UserError

_NO_VISION = {"depth": 0, "hidden_size": 16, "num_heads": 1, "out_hidden_size": 16, "num_position_embeddings": 1}


def save_model(folder: Path, model: ValueModel, weights: dict[str, Tensor], **settings: Any) -> None:
    """Write `weights`, the model's whole state dict, in the paper's names, or as a stock token classifier."""
    names = ["incorrect", "correct", "unfinished"][: model.num_labels] if model.num_labels > 1 else ["correct"]
    architecture = type(model.config).__name__.removesuffix("Config") + "ForClassifier"
    config = json.loads(model.config.to_json_string())
    if model.head_design.is_critic:
        stock = stock_token_classifier(model.config)
        architecture, weights = type(stock).__name__, _named_as_in(stock, type(model.config), weights)
        if type(stock.config) is not type(model.config):
            config.pop("quantization_config", None)
            config = json.loads(stock.config.to_json_string()) | {"text_config": config}
        # A guard, where only the sequence classifier has this name.
        weights.setdefault("score.weight", torch.empty(0, 0))
        settings = {"classifier_dropout": 0.0} | settings
    for stale in ("auto_map", "quantization_config"):
        config.pop(stale, None)
    config |= {
        "architectures": [architecture],
        "id2label": dict(enumerate(names)),
        "label2id": {name: label for label, name in enumerate(names)},
        "verifier_format_version": FORMAT_VERSION if model.record.reference_key else 1,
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


def with_guards(model: ValueModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A stock classifier draws a random head if it finds none, but refuses one of another shape. So it finds these."""
    if model.head_design.is_critic:
        return weights
    return weights | {"score.weight": torch.empty(0, 0), "classifier.weight": torch.empty(0, 0)}


def stock_token_classifier(config: Any) -> Any:
    """The family's stock class, on the meta device."""
    config = copy.deepcopy(config)
    if config.model_type == "qwen3_5_text":  # Its only token classifier is the class that reads images too.
        config = AutoConfig.for_model(
            "qwen3_5",
            text_config=config.to_dict(),
            vision_config=dict(_NO_VISION),
            tie_word_embeddings=config.tie_word_embeddings,
        )
    if type(config) not in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        raise UserError(
            f"--head linear makes a stock token classifier, and transformers has none for {config.model_type}"
        )
    with torch.device("meta"):
        return MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING[type(config)](config)


def _named_as_in(stock: Any, text_config: type, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """With zeros for what `stock` has and a value model lacks: the head's bias, and a stub of an image encoder."""
    head = next(name for name, part in stock.named_children() if isinstance(part, nn.Linear))
    text = next(
        name for name, part in stock.named_modules() if name and type(getattr(part, "config", 0)) is text_config
    )
    unused = {name: x.shape for name, x in stock.state_dict().items() if not name.startswith((text, head))}
    zeros = {name: weights["score.weight"].new_zeros(shape) for name, shape in (unused | {f"{head}.bias": 1}).items()}
    return zeros | {re.sub(r"^model\b", text, re.sub(r"^score\b", head, name)): x for name, x in weights.items()}
