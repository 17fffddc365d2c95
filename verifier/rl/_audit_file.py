"""The file of judged roll-outs, which `verifier train` reads as it is."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from verifier.data.columns import PROMPT_PARTS, Columns
from verifier.data.labels import UNFINISHED
from verifier.rl._audit_metrics import Verdict
from verifier.rl._batch import RewardBatch
from verifier.runtime.errors import RunError, UserError

_COPIES = ("completions", "completion_ids")  # of the roll-out, in the form that the stack's judges expect
_READ_ROLES = ("prompt", "completion", "label", "mask", "finished", "tools", "template_kwargs", *PROMPT_PARTS)


class AuditFile:
    """Several processes may append to one. With no path, it does nothing."""

    def __init__(self, path: str | Path | None) -> None:
        self._path, self._unwritten = Path(path) if path else None, b""
        if self._path:  # A bad path shows now.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.open("ab").close()
        if self._path and self._path.is_file():
            with self._path.open("rb") as file:
                if (first_row := file.readline()) and b'"verdict": ' not in first_row:
                    raise UserError(f"{path} is not an audit's file: move it, or write somewhere else")

    def append(self, batch: RewardBatch, verdicts: dict[int, Verdict]) -> None:
        if self._path and verdicts:
            columns = {name: x for name, x in batch.cells_at(list(verdicts)).items() if name not in _COPIES}
            for i, (row, verdict) in enumerate(verdicts.items()):
                cells = {name: column[i] for name, column in columns.items()}
                if batch.reference_key and batch.scored:  # Wherever the stack kept it, the next verifier finds it.
                    cells[batch.reference_key] = batch.scored[row].reference
                fields = _with_cells(_fields(batch, row, verdict), cells)
                self._unwritten += json.dumps(fields, default=_plain).encode() + b"\n"
            self.flush()

    def flush(self) -> None:
        """Rows that cannot be written whole are kept for the next try."""
        if not (self._path and self._unwritten):
            return
        try:
            with self._path.open("ab", buffering=0) as file:
                written = file.write(self._unwritten)  # One write, so that processes' lines do not interleave.
                if written < len(self._unwritten):
                    file.truncate(file.tell() - written)
                    raise OSError("the disk is full")
        except OSError as error:
            raise RunError(f"cannot append to {self._path}: {error.strerror or error}") from error
        self._unwritten = b""


def _fields(batch: RewardBatch, row: int, verdict: Verdict) -> dict[str, Any]:
    item = batch.roll_outs[row]
    if batch.as_written and batch.scored and batch.scored[row].completion != item.completion:
        # The stack's text may lack tags that the verifier read.
        item = item._replace(completion=batch.as_written(row).completion)
    options = {"tools": item.tools, "chat_template_kwargs": item.template_kwargs}
    return {
        "prompt": item.prompt,
        "completion": item.completion,
        "label": int(verdict.label > 0.5) if item.finished else UNFINISHED,
        "finished": item.finished,
        "value": verdict.value,
        "verdict": verdict.given,
        "p": verdict.p,
        "step": verdict.step,
    } | {name: cell for name, cell in options.items() if cell}


def _with_cells(fields: dict[str, Any], cells: dict[str, Any]) -> dict[str, Any]:
    """The row's own columns, as far as they are JSON. One that would be taken for part of the roll-out is renamed."""
    kept = {}
    for name, cell in cells.items():
        clashes = name in fields or any(Columns().find(role, [name]) for role in _READ_ROLES)
        with suppress(TypeError, ValueError, AttributeError):
            json.dumps(cell, allow_nan=False, default=lambda array: array.tolist())
            kept[f"input_{name}" if clashes else name] = cell
    return fields | kept


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
