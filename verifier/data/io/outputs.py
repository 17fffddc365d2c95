"""The guard on every file, column and folder that a command writes.

What the command is known to have written may be replaced. What only looks like its work is kept under another name.
Anything else is refused, before any work is done. An output is also never part of the input.
"""

import filecmp
import glob
import json
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verifier.data.limits import MAX_ROW
from verifier.runtime.console import log
from verifier.runtime.errors import UserError
from verifier.runtime.files import atomic, checksum, write_json


@dataclass(frozen=True)
class OutputFile:
    path: Path
    command: str
    marks: Collection[str] = ()
    """Words, such as columns' names, that the start of such a file always has."""
    costly: bool = False
    """An earlier one that differs is always kept, as it took sampling to make."""
    in_place: bool = False
    """The file is the input, and all of its rows are written back."""

    def check(self) -> None:
        if self.in_place or _is_free(self.path):
            return
        receipt = _receipt(self.path)
        if not (receipt["command"] == self.command if receipt else has_marks(self.path, self.marks)):
            raise UserError(
                f"{self.path} is not an earlier output of `verifier {self.command}`: move it, or write somewhere else"
            )

    @contextmanager
    def writing(self, columns: Collection[str] = ()) -> Iterator[Path]:
        """Yields a draft, which becomes the file if the block succeeds. `columns` are those that we added to rows."""
        with atomic(self.path) as draft:
            yield draft
            self.check()  # Hours may have passed.
            replaceable = self.in_place or _is_free(self.path) or _receipt(self.path)
            if not replaceable and not filecmp.cmp(draft, self.path, shallow=False):
                _keep_copy(self.path)
            # A file that was the input holds the user's data, so it is no command's to replace.
            receipt: dict[str, Any] = {"command": None if self.in_place else self.command, "columns": sorted(columns)}
            receipt["checksum"] = checksum(draft)
        if not self.costly:
            write_json(_receipt_path(self.path), receipt)

    def plan_columns(
        self, needed: Collection[str], input_columns: Collection[str], written: Collection[str], look_written: bool
    ) -> dict[str, str | None]:
        """A new name for each input column that is in the way, or None for one that was `written` by us, and may go."""
        plan: dict[str, str | None] = {}
        for name in (name for name in needed if name in input_columns):
            if name in written:
                plan[name] = None
            elif self.in_place and not look_written:
                raise UserError(f"{self.path} has its own column {name!r}: rename it, or write to another file")
            else:
                plan[name] = next(new for n in count(1) if (new := "input_" * n + name) not in input_columns)
                log.warning("the input's column %s is kept as %s", name, plan[name])
        return plan


def written_columns(files: Sequence[Path]) -> set[str]:
    """The columns that a command is known to have added to every one of these files."""
    each = [set(_receipt(file).get("columns", ())) for file in files]
    return set.intersection(*each) if each else set()


def check_folder(folder: Path, command: str, patterns: Iterable[str], is_earlier_output: bool = False) -> None:
    """Refuse a folder that has something under a name that the command writes, unless the command made the folder."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file: choose another --output-dir")
    taken = (path for pattern in patterns for path in sorted(folder.glob(pattern)) if not _is_free(path))
    if not is_earlier_output and (path := next(taken, None)):
        raise UserError(
            f"{folder} holds {path.name}, which this `verifier {command}` did not write: choose another --output-dir"
        )


def has_marks(path: Path, marks: Collection[str]) -> bool:
    """Whether they all occur in a Parquet file's column names, a JSONL file's first row, or another file's start."""
    try:
        if path.suffix.lower() == ".parquet":
            start: Collection[str] = pq.read_schema(path).names
        else:
            with path.open(encoding="utf-8") as file:
                is_rows = path.suffix.lower() == ".jsonl"
                start = dict(json.loads(file.readline(MAX_ROW))) if is_rows else file.read(1 << 16)
    except (OSError, ValueError, TypeError, RecursionError, pa.ArrowException):
        return False
    return bool(marks) and all(mark in start for mark in marks)


def check_not_input(data_path: str, *outputs: Path, in_place: bool = False) -> None:
    """Refuse an output that `data_path` reads, under any name, or would read once it is written.

    With `in_place`, for a command that writes every row back, the output may be the input's only file.
    """
    data = Path(data_path).expanduser()
    if "," in data_path and not data.exists():
        for part in filter(None, map(str.strip, data_path.split(","))):
            check_not_input(part, *outputs)
        return
    if "#" in data_path and not data.exists():  # The other splits are the user's data too.
        check_not_input(data_path.rpartition("#")[0], *outputs, in_place=in_place)
        return
    pattern = Path(glob.escape(str(data))) if data.exists() else data
    files = [file for file in (data.rglob("*") if data.is_dir() else _expand(pattern)) if file.is_file()]
    for output in outputs:
        path = output.parent.resolve() / output.name
        if path.exists() and any(map(path.samefile, files)):
            if not (in_place and len(files) == 1):
                raise UserError(f"writing {output} would replace the input, {data_path}: write somewhere else")
        elif any(_matches(place, pattern) for place in (path.parents if data.is_dir() else [path])):
            raise UserError(f"{output} would become part of the input, {data_path}: write somewhere else")


def _is_free(path: Path) -> bool:
    return not path.exists() or (path.is_file() and not path.stat().st_size)


def _receipt_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.written")


def _receipt(path: Path) -> dict[str, Any]:
    """What was noted when a command wrote the file. Empty if none did, or if the file has changed since."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        receipt = json.loads(_receipt_path(path).read_text())
        if receipt["checksum"] == checksum(path):
            return receipt
    return {}


def _keep_copy(path: Path) -> None:
    # Hidden, and with no data suffix, so that neither its folder nor a pattern reads it as data.
    old = next(name for n in count(1) if not (name := path.with_name(f".{path.name}.old-{n}")).exists())
    try:
        old.hardlink_to(path.resolve())
    except OSError:  # Not every file system has links.
        shutil.copyfile(path, old)
    log.warning("%s held something else, which is set aside as %s", path, old)


def _matches(path: Path, pattern: Path) -> bool:
    """Whether `pattern` finds `path`, or will once it is made."""
    if path.exists():
        return any(map(path.samefile, _expand(pattern)))
    return fnmatch(path.name, pattern.name) and _matches(path.parent, pattern.parent)


def _expand(pattern: Path) -> list[Path]:
    return [path for path in map(Path, glob.glob(str(pattern))) if path.exists()]  # noqa: PTH207
