"""metrics.jsonl: one line a step, each step once."""

import json
import os
from contextlib import suppress
from pathlib import Path

from verifier.runtime.errors import RunError


class MetricsLog:
    def __init__(self, run: Path) -> None:
        self.path = run / "metrics.jsonl"

    def cut(self, size: int) -> None:
        """Drop what was logged after a checkpoint, since those steps will be taken again."""
        with self.path.open("a+b") as file:
            if file.tell() < size:  # Someone has shortened it: keep its whole lines.
                file.seek(0)
                size = file.read().rfind(b"\n") + 1
            file.truncate(size)

    def append(self, record: dict[str, float]) -> None:
        try:
            with self.path.open("a") as file:
                file.write(json.dumps(record, allow_nan=False) + "\n")
        except OSError as error:
            raise RunError(
                f"could not write {self.path}: {error}. Checkpoints are whole; run again to resume."
            ) from None

    def sync(self) -> int:
        """Force the lines so far to the disk, and return their size."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()

    def first(self) -> dict[str, float]:
        with self.path.open() as file, suppress(ValueError):  # Someone may have edited it.
            return json.loads(file.readline())
        return {}

    def reaches(self, step: int) -> bool:
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        return bool(lines) and lines[-1].startswith(b'{"step": %d,' % step)
