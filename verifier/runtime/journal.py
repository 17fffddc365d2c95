"""A long job's finished parts, kept beside its output so that a kill costs only the work in hand."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from verifier.runtime.console import log
from verifier.runtime.files import naming
from verifier.runtime.ranks import Ranks


class Journal:
    """Numbered JSON documents, in files that only grow. Each process writes a new one, so ranks may change."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self._folder, self._ranks = folder, ranks
        self._file = folder / f"{uuid.uuid4().hex}.journal"
        self._places: dict[int, tuple[Path, int]] = {}
        self._read: set[int] = set()

    @property
    def all_read(self) -> bool:
        return len(self._read) == len(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, number: int) -> bool:
        return number in self._places

    def is_mine(self, number: int) -> bool:
        return number % self._ranks.size == self._ranks.rank

    def write(self, parts: dict[int, Any]) -> None:
        with naming(self._file), self._file.open("ab") as file:
            for number, content in parts.items():
                line = f"{number} {json.dumps(content)}\n".encode()
                file.write(xxhash.xxh3_64_hexdigest(line).encode() + b" " + line)
            file.flush()
            os.fsync(file.fileno())

    def scan(self) -> None:
        """Find what all processes have written. A line that a kill cut short fails its checksum."""
        for journal in sorted(self._folder.glob("*.journal")):
            with journal.open("rb") as file:
                offset = 0
                for line in file:
                    checksum, _, rest = line.partition(b" ")
                    if checksum == xxhash.xxh3_64_hexdigest(rest).encode():
                        self._places[int(rest.partition(b" ")[0])] = journal, offset
                    offset += len(line)

    def read(self, number: int) -> Any:
        journal, offset = self._places[number]
        self._read.add(number)
        with journal.open("rb") as file:
            file.seek(offset)
            return json.loads(file.readline().split(b" ", 2)[2])


@contextmanager
def open_journal(output: Path, identity: object, ranks: Ranks) -> Iterator[Journal]:
    """The journal of the job that `identity` describes. It goes once the block has read all of it and succeeded."""
    root = output.with_name(f"{output.name}.partial")
    folder = root / ranks.all_gather(xxhash.xxh3_64_hexdigest(repr(identity).encode()))[0]
    with ranks.locked(root):
        ranks.on_first(lambda: folder.mkdir(exist_ok=True))
        journal = Journal(folder, ranks)
        ranks.run_on_all(journal.scan)
        if len(journal):
            log.info("Continuing from the work kept in %s", root)
        elif any(root.glob("*/*.journal")):
            log.warning("%s holds work done with other input or flags, which this run cannot use", root)
        try:
            yield journal
        except BaseException:
            if ranks.size == 1 and not any(root.glob("*/*.journal")):
                _tidy(root, folder)
            raise
        ranks.on_first(lambda: _tidy(root, folder if journal.all_read else None))


def _tidy(root: Path, used: Path | None) -> None:
    """Remove the work that is now in the output, and no other."""
    if used:
        shutil.rmtree(used, ignore_errors=True)
    if not any(root.glob("*/*.journal")):
        (root / ".lock").unlink(missing_ok=True)
        for folder in [*root.glob("[0-9a-f]" * 16), root]:
            with suppress(OSError):  # Whatever else it holds is not ours.
                folder.rmdir()
    else:
        log.info("%s holds work that is not in this output. Delete it once you have no use for it.", root)
