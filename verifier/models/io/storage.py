"""Loading a model from a Hugging Face folder. Only safetensors are read."""

import copy
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from verifier.models.backbone import TREE_FAMILIES, Backbone, keep_lowest_layers
from verifier.models.exactness import choose_path
from verifier.models.head_record import HeadRecord
from verifier.models.heads import Head
from verifier.models.io.folders import weight_files
from verifier.models.io.mapped import HALVES, fp32_by_layer, fp32_copy, stored_dtypes
from verifier.models.io.stored_heads import read_head, read_weights, unread_head
from verifier.models.io.stored_record import read_record
from verifier.models.value_model import ValueModel
from verifier.runtime.console import log, warn_once
from verifier.runtime.errors import UserError

FORMAT_VERSION = 2
"""Only a model that reads a reference is saved as 2, so that releases which would leave that out refuse it."""
NO_STOCK_CLASS = "transformers has no class for this reward model's head. Use `verifier export --to transformers`"
"""As a config's `transformers_weights`, it makes transformers refuse the folder, in these words."""
_EMBEDDINGS = [f"{model}.embed_tokens." for model in ("model", "model.language_model", "language_model.model")]
_DEQUANTIZED = ("fp8", "mxfp4")
_LOGIT_SETTINGS = ("logit_scale", "logits_scaling", "final_logit_softcapping")


def load_causal_lm(folder: Path, dtype: torch.dtype) -> Any:
    """For generating. Some families that read images have no class for text alone."""
    config = _load_full_config(folder)
    kind = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText
    return _from_pretrained(kind, folder, config, dtype=dtype)


def _from_pretrained(kind: Any, folder: Path, config: Any, **options: Any) -> Any:
    """The same function on every machine, whatever kernels the folder asks for.

    Left to itself, transformers downloads kernels for a GPU and swaps them in at each change between training and
    evaluation, and leaves quantised weights as codes where a GPU could use them.
    """
    for part in (config, _text_config(config)):
        if quantization := getattr(part, "quantization_config", None):
            if (method := quantization.get("quant_method")) not in _DEQUANTIZED:
                raise UserError(f"{folder} is quantised with {method}. Use the original model, or one in FP8 or MXFP4")
            quantization["dequantize"] = True
    capped = getattr(_text_config(config), "attn_logit_softcapping", None)  # Only the eager kernel applies that.
    return kind.from_pretrained(
        folder,
        config=config,
        use_safetensors=True,
        trust_remote_code=False,
        use_kernels=False,
        attn_implementation="eager" if capped else None,
        experts_implementation=None,
        **options,
    )


def check_has_weights(folder: Path) -> None:
    if not weight_files(folder):
        raise UserError(f"{folder} holds no checkpoint and no model*.safetensors (pickled weights are never read)")


def load_config(folder: Path, layers: int | None = None) -> Any:
    """The text model's, where the checkpoint reads images too."""
    return _text_config(_load_full_config(folder, layers))


def _load_full_config(folder: Path, layers: int | None = None) -> Any:
    """With `layers`, of only that many of the lowest."""
    if not (folder / "config.json").exists():
        check_has_weights(folder)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} has no config.json that transformers knows: {str(error).splitlines()[0]}") from error
    if getattr(config, "verifier_format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{folder} has format {config.verifier_format_version}: upgrade verifier to read it")
    if getattr(config, "is_encoder_decoder", False) or not hasattr(_text_config(config), "vocab_size"):
        raise UserError(f"{folder} holds a {config.model_type} model, which is not a causal language model")
    if getattr(config, "transformers_weights", None) == NO_STOCK_CLASS:
        del config.transformers_weights
    if layers:
        keep_lowest_layers(_text_config(config), layers)
    return config


def _text_config(config: Any) -> Any:
    text = getattr(config, "text_config", None) or config
    if text is not config and hasattr(config, "tie_word_embeddings"):
        text.tie_word_embeddings = config.tie_word_embeddings
    return text


def _backbone_class(config: Any) -> Any:
    """The causal LM without its output layer. That is not AutoModel's class in families that also have an encoder."""
    if (
        config.model_type not in TREE_FAMILIES
        and _text_config(config) is config
        and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        with torch.device("meta"):
            lm = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        if lm.base_model is not lm and isinstance(lm.base_model, transformers.PreTrainedModel):
            return type(lm.base_model)
    if type(config) not in MODEL_MAPPING:
        raise UserError(f"transformers has no {config.model_type} model that gives hidden states")
    return MODEL_MAPPING[type(config)]


def _text_model(module: nn.Module, config: Any) -> tuple[str, Any]:
    """The name and the part of `module` that takes ids to hidden states, with no image encoder and no output layer."""
    for name, part in module.named_modules():
        of_text = isinstance(part, transformers.PreTrainedModel) and type(part.config) is type(config)
        if of_text and part.get_output_embeddings() is None:
            return name, part
    raise UserError(f"no part of this {config.model_type} model takes ids to hidden states")


def head_of(folder: Path) -> Head | None:
    return read_head(folder, _load_full_config(folder))[0]


def record_of(folder: Path) -> HeadRecord:
    head = head_of(folder)
    return read_record(folder, _load_full_config(folder), head) if head else HeadRecord("none")


def load_model(
    folder: Path,
    new_head: Head | None = None,
    attention_dropout: float = 0.0,
    max_length: int | None = None,
    mapped: bool = False,
    layers: int | None = None,
) -> ValueModel:
    """The model in fp32 on the CPU. With `new_head`, a random one takes the place of any head of another design.

    With `mapped`, the backbone's weights stay views of the file, in its dtype, for a caller that will shard them.
    """
    check_has_weights(folder)
    config = _text_config(full_config := _load_full_config(folder, layers))
    saved_head, weights = read_head(folder, full_config)
    if not saved_head and (unread := unread_head(folder)):
        said = f"{folder} has a head of a design or in a file that cannot be loaded ({unread})"
        if not new_head:
            raise UserError(said)
        warn_once(f"{said}, so a new head takes its place")
    keep = saved_head and (not new_head or (saved_head.ours and saved_head.kind == new_head.kind))
    if not (head := saved_head if keep else new_head):
        raise UserError(f"{folder} has no trained value head, so its values would be noise. Train it first.")
    if not head.ours and head.labels > 2:
        raise UserError(f"{folder} has a head with {head.labels} labels, and nothing says which of them is success")
    if attention_dropout and not hasattr(config, "attention_dropout"):
        raise UserError(f"{config.model_type} has no setting that --attention-dropout could change")
    if hasattr(config, "attention_dropout"):
        config.attention_dropout = attention_dropout
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would report the head's weights as unexpected.
    try:
        with stored_dtypes() if mapped and not getattr(full_config, "quantization_config", None) else nullcontext():
            module, report = _from_pretrained(
                _backbone_class(full_config),
                folder,
                full_config,
                dtype=torch.float32,
                output_loading_info=True,
                key_mapping={r"^model\.": ""} if saved_head and saved_head.kind == "mlp" else None,
            )
    finally:
        transformers.logging.set_verbosity(verbosity)
    prefix, text = _text_model(module, config)
    if getattr(text, "pooler", None) is not None:  # BERT's kind has one, which its causal LMs do not.
        text.pooler = None
    used = {f"{prefix}.{name}".lstrip(".") for name in text.state_dict()}
    if missing := used.intersection(report["missing_keys"]):
        raise UserError(f"{folder} lacks weights, such as {min(missing)}")
    if config is not full_config:
        log.info("%s also reads images or sound: using its text model alone", full_config.model_type)
    for tensor in [x for x in text.buffers() if x.dtype in HALVES] if mapped else text.parameters():
        tensor.data = fp32_copy(tensor.data)
    with fp32_by_layer(text) if mapped else nullcontext():
        backbone = choose_path(text.eval(), Backbone.of(text.config, max_length))
    say_if_unshared(backbone)
    model = ValueModel(text, backbone, head)
    if keep:
        model.score.load_state_dict(weights)
        model.record = read_record(folder, full_config, head)
    return model


def say_if_unshared(backbone: Backbone) -> None:
    if not backbone.shares:
        warn_once(
            f"{backbone.config.model_type} runs one roll-out at a time, since {backbone.unshared_because}. "
            "The results are exact, but a prefix costs its time again for each roll-out, and there is no KV cache."
        )


def load_shapes(
    folder: Path, head: Head, max_length: int, with_lm_head: bool = False, layers: int | None = None
) -> ValueModel:
    """The model on the meta device, from its config alone."""
    with torch.device("meta"):
        config = _text_config(full_config := _load_full_config(folder, layers))
        _, text = _text_model(_backbone_class(full_config)(full_config), config)
        model = ValueModel(text.float(), Backbone.of(config, max_length), head)
        say_if_unshared(model.backbone)
        if with_lm_head and not getattr(config, "tie_word_embeddings", False):
            model.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
    return model


def load_lm_head(folder: Path, mapped: bool = False) -> nn.Linear | None:
    """The layer that predicts the next token; None where that is the input embedding."""
    config = load_config(folder)
    stored = read_weights(folder, "lm_head.", "language_model.lm_head.")
    weights = {name.removeprefix("language_model."): weight for name, weight in stored.items()}
    scaled = any(getattr(config, name, None) not in (None, 1) for name in _LOGIT_SETTINGS)
    if scaled or weights.keys() - {"lm_head.weight"}:
        raise UserError(f"--lm-loss-weight needs logits that are one matrix product, and {config.model_type}'s are not")
    if getattr(config, "tie_word_embeddings", False):
        # As in transformers, a stored layer that differs from the embedding overrules the config.
        embeddings = read_weights(folder, *_EMBEDDINGS).values() if weights else ()
        if all(torch.equal(embedding, weights["lm_head.weight"]) for embedding in embeddings):
            return None
    if not weights:
        raise UserError(
            f"--lm-loss-weight needs lm_head.weight, which {folder} lacks: name its language model with --lm-head-path"
        )
    head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, device="meta")
    head.weight = nn.Parameter(weights["lm_head.weight"] if mapped else fp32_copy(weights["lm_head.weight"]))
    return head
