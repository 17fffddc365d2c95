"""The heads that a folder may hold, ours and other people's, known by their weights and never by running their code."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from verifier.models.folders import weight_files
from verifier.runtime.errors import UserError


class Head(NamedTuple):
    labels: int
    kind: Literal["mlp", "linear"] = "mlp"
    """The paper's Linear, ReLU, Linear; or one Linear."""
    bias: bool = False
    ours: bool = True
    """Of a design that `train` makes, and so keeps."""
    trained_at: Literal["tokens", "end", "steps"] = "tokens"
    """Where its values mean something: at each token, after the whole chat, or at step tokens."""

    @property
    def regresses(self) -> bool:
        """Its output is the value itself, and not a logit."""
        return self.kind == "linear" and self.ours

    def build(self, width: int) -> Any:
        module: nn.Module
        if self.kind == "mlp":
            module = nn.Sequential(
                nn.Linear(width, width, self.bias), nn.ReLU(), nn.Linear(width, self.labels, self.bias)
            )
        else:
            module = nn.Linear(width, self.labels, self.bias)
        for weight in module.parameters():
            nn.init.normal_(weight, std=0.02 if self.kind == "mlp" else 1 / width)  # A critic starts near 0.
        return module


def read_head(folder: Path, config: Any) -> tuple[Head | None, dict[str, Tensor]]:
    """The folder's head and its weights. Where the weights are not at hand, one of ours is known by the config."""
    architecture = "".join(config.architectures or ())
    critic = architecture.endswith("ForTokenClassification") and hasattr(config, "verifier_format_version")
    if not weight_files(folder):
        return Head(1, "linear") if critic else Head(config.num_labels) if architecture.endswith(
            "ForClassifier"
        ) else None, {}
    found = read_weights(folder, "score.", "classifier.")
    weights = {name.partition(".")[2]: weight for name, weight in found.items()}
    if not weights:
        return None, {}
    if critic and "bias" in weights and not weights["bias"].any():
        del weights["bias"]
    trained_at: Any = "steps" if "ForProcessReward" in architecture else "tokens"
    if architecture.endswith(("ForSequenceClassification", "ForRewardModel")):
        trained_at = "end"
    if weights.keys() == {"0.weight", "2.weight"}:
        return Head(len(weights["2.weight"])), weights
    if weights.keys() == {"0.weight", "0.bias", "2.weight", "2.bias"}:
        return Head(len(weights["2.weight"]), "mlp", True, False, trained_at), weights
    if weights.keys() - {"bias"} == {"weight"}:
        return Head(len(weights["weight"]), "linear", "bias" in weights, critic, trained_at), weights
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
