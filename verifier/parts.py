"""A long job's finished parts, kept beside its output so that a kill costs only the part in hand."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from verifier.console import log
from verifier.files import atomic
from verifier.ranks import Ranks


class Parts:
    """Numbered JSON documents. Ranks share the numbers out, so their count may change between runs."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self._folder, self._ranks = folder, ranks

    def has(self, number: int) -> bool:
        return self._path(number).exists()

    def is_mine(self, number: int) -> bool:
        return number % self._ranks.size == self._ranks.rank

    def write(self, number: int, content: Any) -> None:
        with atomic(self._path(number)) as draft:
            draft.write_text(json.dumps(content))

    def read(self, number: int) -> Any:
        return json.loads(self._path(number).read_text())

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.json"


@contextmanager
def open_parts(output: Path, identity: object, ranks: Ranks) -> Iterator[Parts]:
    """The parts of the job that `identity` describes. They are removed once the block has succeeded."""
    root = output.with_name(f"{output.name}.partial")
    folder = root / ranks.share(xxhash.xxh3_64_hexdigest(repr(identity).encode()))[0]

    def begin() -> None:
        if done := sum(1 for _ in folder.glob("[0-9]*.json")):
            log.info("Continuing from %d finished parts in %s", done, root)
        elif any(root.glob("*/[0-9]*.json")):
            log.warning("%s holds work done with other input or flags, which this run cannot use", root)
        folder.mkdir(exist_ok=True)

    with ranks.locked(root):
        ranks.on_first(begin)
        try:
            yield Parts(folder, ranks)
        except BaseException:
            if ranks.size == 1 and not any(root.glob("*/[0-9]*.json")):
                shutil.rmtree(root, ignore_errors=True)
            raise
        ranks.on_first(lambda: shutil.rmtree(root, ignore_errors=True))
