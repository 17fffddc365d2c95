"""A value model's weights and config as a Hugging Face folder, in the paper's names. Only safetensors are read."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from verifier.models.exactness import check_backbone
from verifier.models.folders import weight_files
from verifier.models.value_model import ValueModel
from verifier.runtime.errors import UserError

FORMAT_VERSION = 1
HEAD_WEIGHTS = {"score.0.weight", "score.2.weight"}
_LOGIT_SETTINGS = ("logit_scale", "logits_scaling", "final_logit_softcapping")


def check_has_weights(folder: Path) -> None:
    if not weight_files(folder):
        raise UserError(f"{folder} holds no checkpoint and no model*.safetensors (pickled weights are never read)")


def load_config(folder: Path) -> Any:
    if not (folder / "config.json").exists():
        check_has_weights(folder)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} has no config.json that transformers knows: {str(error).splitlines()[0]}") from error
    if getattr(config, "verifier_format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{folder} has format {config.verifier_format_version}: upgrade verifier to read it")
    if not hasattr(config, "vocab_size"):
        raise UserError(f"{folder} holds a {config.model_type} model, which is not a plain causal language model")
    return config


def load_head(folder: Path) -> dict[str, Tensor]:
    """The value head's weights; empty for a model that has none."""
    head = _read_weights(folder, "score.")
    if head.keys() & HEAD_WEIGHTS and head.keys() != HEAD_WEIGHTS:
        raise UserError(f"{folder} has a head of another design: {', '.join(sorted(head))}")
    return head if head.keys() == HEAD_WEIGHTS else {}


def head_size(folder: Path) -> int | None:
    """The labels of the folder's value head, if it has one. Where the weights are not at hand, by its config."""
    if not weight_files(folder):
        config = load_config(folder)
        return config.num_labels if any(x.endswith("ForClassifier") for x in config.architectures or ()) else None
    head = load_head(folder)
    return len(head["score.2.weight"]) if head else None


def load_model(folder: Path, new_head: int | None = None, attention_dropout: float = 0.0) -> ValueModel:
    """The model in fp32 on the CPU. A plain LM gets a random head with `new_head` labels, or is refused."""
    check_has_weights(folder)
    config, head = load_config(folder), load_head(folder)
    num_labels = len(head["score.2.weight"]) if head else new_head
    if num_labels is None:
        raise UserError(f"{folder} has no trained value head, so its values would be noise. Train it first.")
    if attention_dropout and not hasattr(config, "attention_dropout"):
        raise UserError(f"{config.model_type} has no setting that --attention-dropout could change")
    config.attention_dropout = attention_dropout
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would report the head's weights as unexpected.
    try:
        backbone, report = AutoModel.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            key_mapping={r"^model\.": ""} if head else None,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if report["missing_keys"]:
        raise UserError(f"{folder} lacks weights, such as {min(report['missing_keys'])}")
    # These may still be views of the file, at any alignment, and a CPU's matrix products round by alignment.
    for parameter in backbone.parameters():
        parameter.data = parameter.data.clone()
    check_backbone(backbone.eval())
    model = ValueModel(backbone, num_labels)
    if head:
        model.score.load_state_dict({name.removeprefix("score."): weight for name, weight in head.items()})
    return model


def load_shapes(folder: Path, num_labels: int, with_lm_head: bool = False) -> ValueModel:
    """The model on the meta device, from its config alone."""
    with torch.device("meta"):
        config = load_config(folder)
        model = ValueModel(AutoModel.from_config(config, dtype=torch.float32), num_labels)
        if with_lm_head and not getattr(config, "tie_word_embeddings", False):
            model.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
    return model


def load_lm_head(folder: Path) -> nn.Linear | None:
    """The layer that predicts the next token; None where that is the input embedding."""
    config, weights = load_config(folder), _read_weights(folder, "lm_head.")
    scaled = any(getattr(config, name, None) not in (None, 1) for name in _LOGIT_SETTINGS)
    if scaled or weights.keys() - {"lm_head.weight"}:
        raise UserError(f"--lm-loss-weight needs logits that are one matrix product, and {config.model_type}'s are not")
    if getattr(config, "tie_word_embeddings", False):
        # As in transformers, a stored layer that differs from the embedding overrules the config.
        embeddings = _read_weights(folder, "model.embed_tokens.").values() if weights else ()
        if all(torch.equal(embedding, weights["lm_head.weight"]) for embedding in embeddings):
            return None
    if not weights:
        raise UserError(f"--lm-loss-weight needs lm_head.weight, which {folder} lacks: start from a language model")
    head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, device="meta")
    head.weight = nn.Parameter(weights["lm_head.weight"].to(torch.float32, copy=True))
    return head


def save_model(folder: Path, model: ValueModel, weights: dict[str, Tensor]) -> None:
    """Write `weights`, the model's whole state dict, with its config."""
    config = json.loads(model.config.to_json_string())
    config.pop("auto_map", None)
    names = ["incorrect", "correct", "unfinished"][: model.num_labels] if model.num_labels > 1 else ["correct"]
    config |= {
        "architectures": [type(model.config).__name__.removesuffix("Config") + "ForClassifier"],
        "id2label": dict(enumerate(names)),
        "label2id": {name: label for label, name in enumerate(names)},
        "verifier_format_version": FORMAT_VERSION,
    }
    # transformers 4, which the paper's code uses, would silently take its own default for the rotary embedding.
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope.pop("rope_theta")
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = rope
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file({name: w.contiguous() for name, w in weights.items()}, folder / "model.safetensors", {"format": "pt"})


def _read_weights(folder: Path, prefix: str) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                found |= {name: file.get_tensor(name) for name in file.keys() if name.startswith(prefix)}  # noqa: SIM118
        except SafetensorError as error:
            raise UserError(f"{path} is damaged: {error}") from error
    return found
