"""A value model in the layouts that other tools load."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from verifier.models.io.saving import save_model, with_guards
from verifier.models.io.storage import NO_STOCK_CLASS
from verifier.models.value_model import ValueModel
from verifier.runtime.errors import UserError

_MODELLING = '''"""A token-level value model: a causal backbone with a two-layer head. It needs only transformers."""

from torch import nn
from transformers.modeling_outputs import TokenClassifierOutput
from {config_module} import {config}
from {module} import {backbone}, {base}


class ValueModel({base}):
    config_class = {config}
    base_model_prefix = "model"
    _keys_to_ignore_on_load_unexpected = [r"^(score|classifier)\\.weight$"]  # empty, so that stock heads refuse it

    def __init__(self, config):
        super().__init__(config)
        self.model = {backbone}(config)
        self.score = nn.Sequential(
            nn.Linear({width}, {width}, bias=False), nn.ReLU(), nn.Linear({width}, config.num_labels, bias=False)
        )
        self.post_init()

    def forward(self, input_ids=None, attention_mask=None, **kwargs):
        hidden = self.model(input_ids=input_ids, attention_mask=attention_mask, **kwargs)[0]
        return TokenClassifierOutput(logits=self.score(hidden))
'''
_REWARD_MODELS = {"qwen2": "Qwen2ForRewardModel", "qwen3": "Qwen3ForRewardModel"}


def to_transformers(folder: Path, model: ValueModel, dtype: torch.dtype) -> str:
    """Returns how to load it, and what its output means."""
    settings: dict[str, Any] = {"dtype": _name(dtype)}
    if getattr(model.config, "attn_logit_softcapping", None):
        settings["attn_implementation"] = "eager"
    if model.head_design.is_critic:
        save_model(folder, model, _weights(model, dtype), **settings)
        return f"Load it with `AutoModelForTokenClassification`. {how_to_read(model)}"
    kind, config = type(model.model), type(model.config)
    base = next(x for x in kind.__mro__[1:] if issubclass(x, PreTrainedModel))
    names = {"module": kind.__module__, "backbone": kind.__name__, "base": base.__name__, "config": config.__name__}
    text = _MODELLING.format(**names, config_module=config.__module__, width=model.backbone.width)
    (folder / "modeling_value.py").write_text(text)
    auto_map = {"AutoModelForTokenClassification": "modeling_value.ValueModel"}
    save_model(folder, model, with_guards(model, _weights(model, dtype)), auto_map=auto_map, **settings)
    return (
        f"Load it with `AutoModelForTokenClassification.from_pretrained(path, trust_remote_code=True)`. "
        f"Stock classifiers, which lack its head, refuse it. {how_to_read(model)}"
    )


def to_reward_model(folder: Path, model: ValueModel, dtype: torch.dtype) -> str:
    """One logit, at the last token, from the same head with biases of 0."""
    family, weights = model.config.model_type, _weights(model, torch.float32)
    if family not in _REWARD_MODELS or model.head_design.kind != "mlp":
        raise UserError(
            f"the reward-model layout holds the paper's head on Qwen2 or Qwen3, and this is a {model.head_design.kind} "
            f"head on {family}: use --to transformers, or verifier serve"
        )
    if model.record.scale != "logit":
        raise UserError("the reward-model layout holds a logit, and this head gives values: use --to transformers")
    last, meaning = weights["score.2.weight"], "the value"
    if len(last) > 1:
        weights["score.2.weight"] = last[1:2] - last[:1]
    if len(last) > 2:
        meaning = (
            "NOT the value, as three classes do not fold into one logit, but the chance of being correct given that "
            "the roll-out finishes (--num-labels 1 trains a model that exports exactly)"
        )
    weights |= {"score.0.bias": torch.zeros(last.shape[1]), "score.2.bias": torch.zeros(1)}
    # vLLM refuses a weight that it does not know, so the guard against stock classes is in the config.
    settings = {"id2label": {0: "correct"}, "label2id": {"correct": 0}, "transformers_weights": NO_STOCK_CLASS}
    weights = {name: weight.to(dtype) for name, weight in weights.items()}
    save_model(folder, model, weights, architectures=[_REWARD_MODELS[family]], dtype=_name(dtype), **settings)
    servers = "vLLM or SGLang" if family == "qwen2" else "SGLang"
    return (
        f"Serve it with {servers} as a reward model, on ids that end with {_value_token(model)}. The sigmoid of the "
        f"last token's logit is {meaning}. transformers' Auto classes, which lack its head, refuse it."
    )


def how_to_read(model: ValueModel) -> str:
    """For a reader without this package: what the head's record says, in words."""
    formula = "`logits.softmax(-1)[..., 1]`" if model.num_labels > 1 else "`logits[..., 0].sigmoid()`"
    if model.record.scale == "value":
        formula = "its output, clamped to [0, 1], with no sigmoid"
    warning = model.record.warning("any other value")
    reading = f"The value is {formula}. Read a roll-out's at {_value_token(model)}"
    return f"{reading}: {warning}." if warning else f"{reading}."


def _value_token(model: ValueModel) -> str:
    if model.record.tokens == "steps":
        return "the last token of the last step, before the end-of-turn token"
    return "the end-of-turn token of the policy's last reply"


def _weights(model: ValueModel, dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in model.state_dict().items()}


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
