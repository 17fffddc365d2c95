"""Keeping an output from costing work: it is never part of the input, and a file that it replaces is set aside."""

import filecmp
import glob
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from itertools import count
from pathlib import Path

from verifier.runtime.console import log
from verifier.runtime.errors import UserError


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


@contextmanager
def keeping_old(path: Path) -> Iterator[None]:
    """For a block that replaces `path` by a rename. If the content changes, the old file stays under another name."""
    if not path.is_file() or not path.stat().st_size:
        yield
        return
    # Hidden, and with no data suffix, so that neither its folder nor a pattern reads it as data.
    old = next(name for n in count(1) if not (name := path.with_name(f".{path.name}.old-{n}")).exists())
    try:
        old.hardlink_to(path.resolve())
    except OSError:  # Not every file system has links.
        shutil.copyfile(path, old)
    try:
        yield
    finally:
        if filecmp.cmp(old, path, shallow=False):
            old.unlink()
        else:
            log.warning("%s held something else, which is set aside as %s", path, old)


def _matches(path: Path, pattern: Path) -> bool:
    """Whether `pattern` finds `path`, or will once it is made."""
    if path.exists():
        return any(map(path.samefile, _expand(pattern)))
    return fnmatch(path.name, pattern.name) and _matches(path.parent, pattern.parent)


def _expand(pattern: Path) -> list[Path]:
    return [path for path in map(Path, glob.glob(str(pattern))) if path.exists()]  # noqa: PTH207
