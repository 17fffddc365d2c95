"""Checkpoints on disk: written whole or not at all, checked before use, and pruned."""

import json
import shutil
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor

from verifier.models.io.folders import MANIFEST_FILE, STATE_FILE, best_checkpoint, checkpoints, unless_held
from verifier.runtime.console import log
from verifier.runtime.errors import RunError, UserError
from verifier.runtime.files import checksum, publish, sync
from verifier.runtime.ranks import Ranks
from verifier.training.run.shards import Shard, write_shards

FORMAT_VERSION = 1
"""Of what resuming needs. The model's own is in its config."""
OPTIMIZER_FOLDER = "optimizer"
_DRAFT, _TRASH = ".saving", ".deleting"

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")  # One process is fine.


@dataclass(frozen=True)
class RunState:
    """What resuming needs beside tensors. Batches and dropout follow from the seed and the step."""

    step: int
    updates: int
    skipped_in_a_row: int
    record: dict[str, float]
    """The step's line of metrics.jsonl, which is written after the save."""
    metrics_bytes: int
    """The length of metrics.jsonl before that line."""
    settings: dict[str, Any]
    fingerprints: dict[str, str | None]
    tracker_id: str | None


def save(
    run: Path, state: RunState, shards: dict[str, Shard], write_model: Callable[[Path], None], ranks: Ranks
) -> None:
    """Write `model_<step>`, which appears by one rename once all of it is on the disk. Rank 0 calls `write_model`."""
    draft, final = run / _DRAFT, run / f"model_{state.step}"

    def begin() -> None:
        shutil.rmtree(draft, ignore_errors=True)
        (draft / OPTIMIZER_FOLDER).mkdir(parents=True)

    def write_files() -> dict[str, str]:
        files = []
        try:
            if ranks.first:
                write_model(draft)
                (draft / STATE_FILE).write_text(json.dumps(asdict(state), indent=2))
                files = [path for path in sorted(draft.iterdir()) if path.is_file()]
            files += write_shards(draft / OPTIMIZER_FOLDER, shards, ranks.rank)
        except Exception as error:
            if not isinstance(error, SafetensorError) and type(error) is not Exception:
                raise
            raise OSError(str(error)) from error  # safetensors and tokenizers report I/O faults their own way.
        for path in files:
            sync(path)
        return {str(path.relative_to(draft)): checksum(path) for path in files}

    def finish(files: dict[str, str]) -> None:
        (draft / MANIFEST_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, "files": files}, indent=2))
        sync(draft / MANIFEST_FILE)
        sync(draft / OPTIMIZER_FOLDER)
        publish(draft, final)

    try:
        ranks.on_first(begin)
        files = {name: digest for part in ranks.run_on_all(write_files) for name, digest in part.items()}
        ranks.on_first(lambda: finish(files))
    except OSError as error:
        ranks.on_first(lambda: shutil.rmtree(draft, ignore_errors=True))
        raise RunError(
            f"could not save {final}: {error}. Earlier checkpoints are whole; run again to resume."
        ) from None
    log.info("Saved %s", final)


def load_tensors(checkpoint: Path, tensors: dict[str, Tensor], ranks: Ranks) -> None:
    """Fill `tensors` in place, however they are split now and were then."""
    reader = dcp.HuggingFaceStorageReader(str(checkpoint / OPTIMIZER_FOLDER))
    dcp.load(tensors, storage_reader=reader, process_group=ranks.control)


def latest_intact(run: Path, ranks: Ranks) -> tuple[Path, RunState] | None:
    """The checkpoint to resume from. Damaged ones after it are reported."""
    found = ranks.on_first(lambda: checkpoints(run))
    for checkpoint in reversed(found):
        faults = ranks.run_on_all(lambda: _find_fault(checkpoint, ranks))  # noqa: B023
        if not any(faults):
            return checkpoint, RunState(**json.loads((checkpoint / STATE_FILE).read_text()))
        log.warning("%s is damaged and cannot be resumed: %s", checkpoint, next(filter(None, faults)))
    if found:
        raise UserError(
            f"no checkpoint in {run} can be resumed. To start from the weights of one, "
            "pass it as --model-path with another --output-dir."
        )
    return None


def set_aside_after(run: Path, kept: Path) -> None:
    """Rename the damaged checkpoints that follow `kept`, so that their steps can be saved again."""
    found = checkpoints(run)
    for damaged in found[found.index(kept) + 1 :]:
        aside = damaged.rename(run / f"damaged_{damaged.name}_{time.time_ns()}")
        log.info("Moved the damaged %s to %s", damaged.name, aside.name)


def prune(run: Path, keep: int, in_use: Path | None = None) -> None:
    """Keep the newest `keep` and the best; and optimiser state in the newest two."""
    found = checkpoints(run)
    kept = {*(found[-keep:] if keep > 0 else found), best_checkpoint(run), in_use}
    doomed = [path for path in found if path not in kept] + [path / OPTIMIZER_FOLDER for path in found[:-2]]
    try:
        for path in doomed:
            shutil.rmtree(run / _TRASH, ignore_errors=True)
            if path.exists():
                # One that is being loaded stays until the next save.
                with suppress(BlockingIOError), unless_held(path) if path in found else nullcontext():
                    path.rename(run / _TRASH)  # A kill must not leave half a checkpoint under its name.
        shutil.rmtree(run / _TRASH, ignore_errors=True)
    except OSError as error:
        log.warning("could not remove an old checkpoint: %s", error)


def _find_fault(checkpoint: Path, ranks: Ranks) -> str | None:
    """What is wrong with this rank's part of the files, if anything."""
    try:
        manifest = json.loads((checkpoint / MANIFEST_FILE).read_text())
        version, files = int(manifest["format_version"]), sorted(manifest["files"].items())
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return f"{MANIFEST_FILE} is missing or unreadable"
    if version > FORMAT_VERSION:
        raise UserError(f"{checkpoint} has format {version}: upgrade verifier to resume it")
    for name, digest in files[ranks.rank :: ranks.size]:
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if checksum(checkpoint / name) != digest:
            return f"{name} is not what was saved"
    return None
