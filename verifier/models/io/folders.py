"""Finding a model's folder from what the user typed: a folder, a run folder or a hub name."""

import fcntl
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from verifier.runtime.errors import UserError
from verifier.runtime.files import checksum, read_json

VALIDATION_FILE, MANIFEST_FILE, STATE_FILE = "validation.json", "manifest.json", "run_state.json"
LOWER_IS_BETTER = ("loss", "brier", "calibration_error", "mse_ratio")
HIGHER_IS_BETTER = ("auroc_within", "auroc_last", "auroc", "accuracy", "f1", "explained_variance")


def find_model(name: str | Path, weights: bool = True) -> Path:
    """The local folder for `name`. A run folder gives its best checkpoint, else its newest."""
    path = Path(name).expanduser()
    if path.is_dir():
        found = checkpoints(path)
        return best_checkpoint(path) or found[-1] if found and not weight_files(path) else path
    if path.exists():
        raise UserError(f"{name} is a file: give the model's folder")
    import huggingface_hub  # which --help should not wait for

    patterns = ["*.json", "*.jinja", "*.txt", "*.model", *(["model*.safetensors"] if weights else [])]
    try:
        return Path(huggingface_hub.snapshot_download(str(name), allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # The hub client raises a dozen kinds.
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"{name} is not a folder, nor a model that the hub gives: {cause}") from error


@contextmanager
def hold_checkpoint(name: str | Path) -> Iterator[str | Path]:
    """Yields the checkpoint that `name` stands for, which a live run does not prune meanwhile; or else `name`."""
    while Path(name).expanduser().is_dir():
        folder = find_model(name)
        with ExitStack() as stack:
            with suppress(OSError):  # It has just been pruned, or is no run's, or its file system has no locks.
                fcntl.flock(stack.enter_context((folder / MANIFEST_FILE).open("rb")), fcntl.LOCK_SH)
            if folder.is_dir():
                yield folder
                return
    yield name


@contextmanager
def unless_held(checkpoint: Path) -> Iterator[None]:
    """Raises BlockingIOError while another process holds the checkpoint, and keeps them out during the block."""
    with (checkpoint / MANIFEST_FILE).open("ab") as manifest:
        fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def checkpoints(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    found = [path for path in run.glob("model_*") if re.fullmatch(r"model_\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("model_")))


def validation_of(checkpoint: Path) -> dict[str, float]:
    """The metrics from evaluating this checkpoint, if that was done."""
    return read_json(checkpoint / VALIDATION_FILE)


def run_settings(run: Path) -> dict[str, Any]:
    return read_json(run / "config.json")


def best_checkpoint(run: Path) -> Path | None:
    """Of those that were evaluated, the best by the run's --best-by, and of equals the one with the lowest loss."""
    name = run_settings(run).get("best_by", "loss").removeprefix("val/")
    sign, key = -1 if name in HIGHER_IS_BETTER else 1, f"val/{name}"
    ranking = {
        path: (sign * metrics[key], metrics.get("val/loss", 0))
        for path in checkpoints(run)
        if key in (metrics := validation_of(path))
    }
    return min(ranking, key=ranking.__getitem__, default=None)


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors"))


def weights_fingerprint(folder: Path) -> str:
    """Tells one set of weights from another, wherever it lies. It reads every byte."""
    return xxhash.xxh3_64_hexdigest("".join(map(checksum, weight_files(folder))).encode())
