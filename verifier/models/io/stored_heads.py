"""The head that a folder holds, known by its weights and never by running its code."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from verifier.models.heads import Head
from verifier.models.io.folders import weight_files
from verifier.runtime.errors import UserError


def read_head(folder: Path, config: Any) -> tuple[Head | None, dict[str, Tensor]]:
    """The folder's head and its weights. Where the weights are not at hand, one of ours is known by the config."""
    architecture = "".join(config.architectures or ())
    critic = architecture.endswith("ForTokenClassification") and hasattr(config, "verifier_format_version")
    if not weight_files(folder):
        if critic:
            return Head(1, "linear"), {}
        return (Head(config.num_labels) if architecture.endswith("ForClassifier") else None), {}
    found = read_weights(folder, "score.", "classifier.")
    weights = {name.partition(".")[2]: weight for name, weight in found.items()}
    if not weights:
        return None, {}
    if critic and "bias" in weights and not weights["bias"].any():
        del weights["bias"]
    if weights.keys() == {"0.weight", "2.weight"}:
        return Head(len(weights["2.weight"])), weights
    if weights.keys() == {"0.weight", "0.bias", "2.weight", "2.bias"}:
        return Head(len(weights["2.weight"]), "mlp", True, False), weights
    if weights.keys() - {"bias"} == {"weight"}:
        return Head(len(weights["weight"]), "linear", "bias" in weights, critic), weights
    raise UserError(f"{folder} has a head of another design: {', '.join(sorted(found))}")


def read_weights(folder: Path, *prefixes: str) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                found |= {name: file.get_tensor(name) for name in file.keys() if name.startswith(prefixes)}  # noqa: SIM118
        except SafetensorError as error:
            raise UserError(f"{path} is damaged: {error}") from error
    return found
