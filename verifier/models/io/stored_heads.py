"""The head that a folder holds, known by its weights and never by running its code."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from verifier.models.heads import Head
from verifier.models.io.folders import weight_files
from verifier.runtime.errors import UserError

_NAMES = ("score.", "classifier.", "v_head.summary.", "v_head.", "value_head.", "reward_head.")
_LIKE_A_HEAD = re.compile(r"(?!lm_head)\w*(head|score|classifier|reward|value|regress)\w*\.")


def read_head(folder: Path, config: Any) -> tuple[Head | None, dict[str, Tensor]]:
    """The folder's head and its weights. Where the weights are not at hand, one of ours is known by the config."""
    architecture = "".join(config.architectures or ())
    critic = architecture.endswith("ForTokenClassification") and hasattr(config, "verifier_format_version")
    if not weight_files(folder):
        if critic:
            return Head(1, "linear"), {}
        return (Head(config.num_labels) if architecture.endswith("ForClassifier") else None), {}
    found = {name: x for name, x in read_weights(folder, *_NAMES).items() if x.numel()}  # Guards are empty.
    prefix = next((prefix for prefix in _NAMES if any(name.startswith(prefix) for name in found)), "")
    weights = {name.removeprefix(prefix): weight for name, weight in found.items()}
    if critic and "bias" in weights and not weights["bias"].any():
        del weights["bias"]
    if weights.keys() == {"0.weight", "2.weight"}:
        return Head(len(weights["2.weight"])), weights
    if weights.keys() == {"0.weight", "0.bias", "2.weight", "2.bias"}:
        return Head(len(weights["2.weight"]), "mlp", True, False), weights
    if weights.keys() - {"bias"} == {"weight"}:
        return Head(len(weights["weight"]), "linear", "bias" in weights, critic), weights
    return None, {}


def unread_head(folder: Path) -> str:
    """The names of the weights and files that look like a head, for a folder in which `read_head` finds none."""
    names = [path.name for path in folder.iterdir() if path.suffix in (".bin", ".pt", ".pth")]
    names += [name for file in _opened(folder) for name in file.keys()]  # noqa: SIM118
    return ", ".join(sorted(filter(_LIKE_A_HEAD.match, names))[:8])


def read_weights(folder: Path, *prefixes: str) -> dict[str, Tensor]:
    return {x: file.get_tensor(x) for file in _opened(folder) for x in file.keys() if x.startswith(prefixes)}  # noqa: SIM118


def _opened(folder: Path) -> Iterator[Any]:
    """The model's files, and any beside them that is named as a head's, as LlamaFactory's value_head.safetensors is."""
    beside = [path for path in sorted(folder.glob("*.safetensors")) if _LIKE_A_HEAD.match(path.name)]
    for path in weight_files(folder) + beside:
        try:
            with safe_open(path, "pt") as file:
                yield file
        except SafetensorError as error:
            raise UserError(f"{path} is damaged: {error}") from error
