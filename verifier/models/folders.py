"""Finding a model's folder from what the user typed: a folder, a run folder or a hub name."""

import json
import re
from pathlib import Path

import huggingface_hub
import xxhash

from verifier.runtime.errors import UserError

VALIDATION_FILE = "validation.json"


def find_model(name: str | Path, weights: bool = True) -> Path:
    """The local folder for `name`. A run folder gives its best checkpoint, else its newest."""
    path = Path(name).expanduser()
    if path.is_dir():
        found = checkpoints(path)
        return best_checkpoint(path) or found[-1] if found and not weight_files(path) else path
    if path.exists():
        raise UserError(f"{name} is a file: give the model's folder")
    patterns = ["*.json", "*.jinja", "*.txt", "*.model", *(["model*.safetensors"] if weights else [])]
    try:
        return Path(huggingface_hub.snapshot_download(str(name), allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # The hub client raises a dozen kinds.
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"{name} is not a folder, nor a model that the hub gives: {cause}") from error


def checkpoints(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    return sorted((p for p in run.glob("model_*") if re.fullmatch(r"model_\d+", p.name)), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("model_"))


def validation_of(checkpoint: Path) -> dict[str, float]:
    """The figures from evaluating this checkpoint, if that was done."""
    try:
        return json.loads((checkpoint / VALIDATION_FILE).read_text())
    except (FileNotFoundError, ValueError):
        return {}


def best_checkpoint(run: Path) -> Path | None:
    """Of those that were evaluated, the one with the lowest validation loss."""
    losses = {path: figures["val/loss"] for path in checkpoints(run) if "val/loss" in (figures := validation_of(path))}
    return min(losses, key=losses.__getitem__, default=None)


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors"))


def weights_fingerprint(folder: Path) -> str:
    """Tells one model from another, wherever it lies, by 256 samples of each weight file."""
    digest = xxhash.xxh3_64()
    for path in weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(256):
                file.seek(size * sample // 256)
                digest.update(file.read(16384))
    return digest.hexdigest()
