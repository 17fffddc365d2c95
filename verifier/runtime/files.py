"""Writing files so that a kill or a power cut leaves the old content or the new, never a part."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import xxhash

from verifier.runtime.errors import UserError


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, final: Path) -> None:
    """Give a finished file or folder its real name, durably."""
    sync(draft)
    draft.replace(final)
    sync(final.parent)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write, as to a full disk, names no file by itself."""
    try:
        yield
    except OSError as error:
        if error.filename or not error.errno:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` if the block succeeds."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with naming(path):
            yield draft
            publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def as_json(content: Any) -> str:
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def write_json(path: Path, content: Any) -> None:
    with atomic(path) as draft:
        draft.write_text(as_json(content))


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        return json.loads(path.read_text())
    except (FileNotFoundError, ValueError):
        return {}


def stamp(path: Path) -> tuple[str, int, int, int]:
    """Changes whenever the file does, and costs no read."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


@contextmanager
def claim(folder: Path, name: str = ".lock") -> Iterator[None]:
    """Make `folder` and keep other processes out of it. The system drops the lock when its owner dies."""
    lock = filelock.FileLock(folder / name, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"{folder} is in use by another run. Stop that one, or write somewhere else.") from None
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()
