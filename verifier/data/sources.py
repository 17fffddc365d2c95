"""Where rows come from: the hub, a `save_to_disk` folder, or files. Each row comes with its place, for messages."""

import glob
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from verifier.data.readers import READERS, Row, read_file
from verifier.runtime.console import log
from verifier.runtime.errors import UserError
from verifier.runtime.files import stamp

_SPLIT_NAMES = {"train": "train", "test": "test", **dict.fromkeys(["validation", "valid", "val", "dev"], "validation")}


@dataclass(frozen=True)
class Source:
    """One split: either files or a data set."""

    name: str
    files: tuple[Path, ...] = ()
    dataset: Any = None

    @property
    def stamp(self) -> str:
        """Changes when the rows do, and costs no pass over them."""
        files = self.files or [Path(file["filename"]) for file in self.dataset.cache_files]
        return json.dumps([stamp(file) for file in files] or self.dataset._fingerprint)

    @property
    def schema(self) -> pa.Schema | None:
        """The columns' types, where the format has them."""
        if self.dataset is not None:
            return self.dataset.data.schema
        if any(file.suffix.lower() != ".parquet" for file in self.files):
            return None
        try:
            return pq.read_schema(self.files[0])
        except pa.ArrowException as error:
            raise UserError(f"{self.files[0]} is not a readable Parquet file: {error}") from error

    def rows(self) -> Iterator[tuple[str, Row]]:
        for file in self.files:
            for number, row in read_file(file):
                yield f"{file}, row {number}", row
        if self.dataset is not None:
            batches = self.dataset.data.table.to_batches(max_chunksize=16)
            for index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                yield self.place(index), row

    def table(self) -> pa.Table:
        """All the rows of a source that has a schema, memory-mapped."""
        if self.dataset is not None:
            return self.dataset.data.table
        try:
            return datasets.Dataset.from_parquet([glob.escape(str(file)) for file in self.files]).data.table
        except (datasets.exceptions.DatasetsError, pa.ArrowException, ValueError) as error:
            raise UserError(f"{self.name} does not load: {error.__cause__ or error}") from error

    def place(self, index: int) -> str:
        """Where a row of `table()` came from."""
        for file in self.files:
            if index < (count := pq.read_metadata(file).num_rows):
                return f"{file}, row {index + 1}"
            index -= count
        return f"{self.name}, row {index + 1}"


def open_splits(name: str) -> dict[str, Source]:
    """The splits at `name`. What has no splits is `train`, and so is the one split that NAME#SPLIT picks."""
    path = Path(name).expanduser()
    if "#" in name and not path.exists():
        whole, _, wanted = name.rpartition("#")
        splits = open_splits(whole)
        if (wanted := _SPLIT_NAMES.get(wanted, wanted)) not in splits:
            raise UserError(f"{whole} has the splits {', '.join(splits)} and none called {wanted}")
        return {"train": splits[wanted]}
    if path.is_file():
        return {"train": Source(name, (path,))}
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        try:
            return _dataset_splits(name, datasets.load_from_disk(str(path), keep_in_memory=False))
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"{name} is not a whole save_to_disk folder: {error}") from error
    if path.is_dir():
        return _folder_splits(path)
    if matches := sorted(map(Path, glob.glob(str(path))), key=_natural_order):  # noqa: PTH207
        return {"train": Source(name, tuple(matches))}
    if path.suffix.lower() in READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise UserError(f"there is no file or folder {name}")
    try:
        return _dataset_splits(name, datasets.load_dataset(name))
    except Exception as error:  # The hub client raises a dozen kinds.
        raise UserError(f"{name} is not a file or folder, nor a data set that the hub gives: {error}") from error


def choose_split(splits: dict[str, Source], *preferred: str) -> Source:
    """The first of `preferred` that exists, or the only split."""
    for name in [*preferred, *(splits if len(splits) == 1 else ())]:
        if name in splits:
            if len(splits) > 1:
                log.info("Reading the split %s, out of %s. PATH#SPLIT picks another.", name, ", ".join(splits))
            return splits[name]
    raise UserError(f"the data has the splits {', '.join(splits)} and none called {preferred[0]}: give PATH#SPLIT")


def _dataset_splits(name: str, loaded: Any) -> dict[str, Source]:
    if not isinstance(loaded, dict):
        return {"train": Source(name, dataset=loaded)}
    return {
        _SPLIT_NAMES.get(key) or str(key): Source(f"{name} ({key})", dataset=split) for key, split in loaded.items()
    }


def _folder_splits(folder: Path) -> dict[str, Source]:
    """A file belongs to the split that a word of its path names, as on the hub."""
    files: dict[str, list[Path]] = {}
    for file in sorted(folder.rglob("*"), key=_natural_order):
        relative = file.relative_to(folder)
        if file.suffix.lower() in READERS and not any(part.startswith(".") for part in relative.parts):
            words = re.findall("[a-z]+", str(relative).lower())
            files.setdefault(next((_SPLIT_NAMES[w] for w in words if w in _SPLIT_NAMES), "train"), []).append(file)
    if not files:
        raise UserError(f"{folder} holds no {', '.join(READERS)} file")
    return {split: Source(str(folder), tuple(found)) for split, found in files.items()}


def _natural_order(path: Path) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path)))]
