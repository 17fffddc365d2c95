"""Where rows come from: the hub, a `save_to_disk` folder, or files. Each row comes with its place, for messages."""

import glob
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verifier.data.columns import Columns
from verifier.data.io.arrow import arrow_rows
from verifier.data.io.harnesses.harbor import files_behind, trial_files
from verifier.data.io.readers import READERS, Row, checked, format_of, read_file
from verifier.runtime.console import log, warn_once
from verifier.runtime.errors import UserError
from verifier.runtime.files import stamp

_SPLIT_NAMES = {"train": "train", "test": "test", **dict.fromkeys(["validation", "valid", "val", "dev"], "validation")}
_SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join(_SPLIT_NAMES)})(?![a-z])")
_SPLIT_PART = re.compile(rf"(?:^|/)({'|'.join(_SPLIT_NAMES)})(?:[-_ ]?\d[^/]*)?(?:$|[/.])")  # as test-00000-of-00002


@dataclass(frozen=True)
class Source:
    """One split: either files or a data set."""

    name: str
    files: tuple[Path, ...] = ()
    dataset: Any = None

    @property
    def stamp(self) -> str:
        """Changes when the rows do, and costs no pass over them."""
        files = [*self.files, *(other for file in self.files for other in files_behind(file))]
        files = files or [Path(file["filename"]) for file in self.dataset.cache_files]
        return json.dumps([stamp(file) for file in files] or self.dataset._fingerprint)

    @property
    def schemas(self) -> list[pa.Schema]:
        """The columns' types in each file, if the format has them."""
        if self.dataset is not None:
            return [self.dataset.data.schema]
        schemas = []
        for file in self.files if all(file.suffix.lower() == ".parquet" for file in self.files) else ():
            try:
                schemas.append(pq.read_schema(file))
            except pa.ArrowException as error:
                raise UserError(f"{file} is not a readable Parquet file: {error}") from error
        return schemas

    def rows(self, columns: Columns) -> Iterator[tuple[str, Row]]:
        """`columns` tells a format that has no types, as CSV has none, which cells hold lists or messages."""
        for file in self.files:
            for number, row in read_file(file, columns):
                yield f"{file}, row {number}", row
        if self.dataset is not None:
            batches = self.dataset.data.table.to_batches(max_chunksize=16)
            for number, row in checked(self.name, enumerate(arrow_rows(batches), 1)):
                yield f"{self.name}, row {number}", row

    def table(self) -> pa.Table:
        """All the rows of a source that has one schema, memory-mapped."""
        if self.dataset is not None:
            return self.dataset.data.table
        import datasets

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


def open_source(name: str) -> Source:
    """The split `train`, or the only one."""
    return choose_split(open_splits(name), "train")


def open_splits(name: str) -> dict[str, Source]:
    """The splits at `name`. What has no splits is `train`, and so is the one split that NAME#SPLIT picks."""
    path = Path(name).expanduser()
    if "#" in name and "," not in name and not path.exists():
        base, _, wanted = name.rpartition("#")
        splits = open_splits(base)
        if (wanted := _SPLIT_NAMES.get(wanted, wanted)) not in splits:
            raise UserError(f"{base} has the splits {', '.join(splits)} and none called {wanted}")
        return {"train": splits[wanted]}
    if path.is_file():
        return {"train": Source(name, (path,))}
    if "," in name and not path.exists():
        if len(set(paths := paths_in(name))) < len(paths):
            warn_once(f"{name} names a path twice, which gives it no more weight: `train --data-weights` does that")
        return _joined(name, [open_splits(part) for part in paths])
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        import datasets  # which takes a second

        try:
            return _dataset_splits(name, datasets.load_from_disk(str(path), keep_in_memory=False))
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"{name} is not a complete save_to_disk folder: {error}") from error
    if path.is_dir():
        return _folder_splits(path)
    if matches := sorted(map(Path, glob.glob(str(path))), key=_natural_order):  # noqa: PTH207
        return {"train": Source(name, tuple(matches))}
    if format_of(path) in READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise UserError(f"there is no file or folder {name}")
    import datasets

    try:
        return _dataset_splits(name, datasets.load_dataset(name))
    except Exception as error:  # The hub client raises a dozen kinds.
        raise UserError(f"{name} is not a file or folder, nor a data set that the hub gives: {error}") from error


def paths_in(name: str) -> list[str]:
    """Commas stand between paths, unless the name is one that exists."""
    return [name] if Path(name).expanduser().exists() else [part.strip() for part in name.split(",") if part.strip()]


def choose_split(splits: dict[str, Source], *preferred: str) -> Source:
    """The first of `preferred` that exists, or the only split."""
    for name in [*preferred, *(splits if len(splits) == 1 else ())]:
        if name in splits:
            if len(splits) > 1:
                log.info("Reading the split %s, out of %s. PATH#SPLIT picks another.", name, ", ".join(splits))
            return splits[name]
    raise UserError(f"the data has the splits {', '.join(splits)} and none called {preferred[0]}: give PATH#SPLIT")


def _joined(name: str, parts: list[dict[str, Source]]) -> dict[str, Source]:
    """Several paths, with commas between them."""
    joined = {}
    for split in dict.fromkeys(split for part in parts for split in part):
        sources = [part[split] for part in parts if split in part]
        if all(source.files for source in sources):
            joined[split] = Source(name, tuple(dict.fromkeys(file for source in sources for file in source.files)))
        elif any(source.files for source in sources):
            raise UserError(f"{name} mixes files with a hub name or a save_to_disk folder: give them in one form")
        else:
            import datasets

            try:
                joined[split] = Source(name, dataset=datasets.concatenate_datasets([x.dataset for x in sources]))
            except ValueError as error:
                raise UserError(f"the data sets of {name} do not fit together: {error}") from error
    return joined


def _dataset_splits(name: str, loaded: Any) -> dict[str, Source]:
    if not isinstance(loaded, dict):
        return {"train": Source(name, dataset=loaded)}
    return {
        _SPLIT_NAMES.get(key) or str(key): Source(f"{name} ({key})", dataset=split) for key, split in loaded.items()
    }


def _folder_splits(folder: Path) -> dict[str, Source]:
    found = [file for file in sorted(folder.rglob("*"), key=_natural_order) if _is_data(file, folder)]
    found = trial_files(folder, found) or found
    readable = [file for file in found if format_of(file) in READERS]
    if not readable:
        raise UserError(f"{folder} holds no {', '.join(READERS)} file")
    if skipped := [x for x in found if format_of(x) not in READERS and x.suffix.lower() not in ("", ".md")]:
        example = skipped[0].relative_to(folder)
        warn_once(f"{folder}: {len(skipped)} files are in no known format and are not read, such as {example}")
    files: dict[str, list[Path]] = {}
    for file, split in zip(readable, _splits_of(readable, folder), strict=True):
        files.setdefault(split, []).append(file)
    return {split: Source(str(folder), tuple(paths)) for split, paths in files.items()}


def _is_data(file: Path, folder: Path) -> bool:
    parts = file.relative_to(folder).parts
    return file.is_file() and not any(part.startswith(".") or part.endswith(".partial") for part in parts)


def _splits_of(files: list[Path], folder: Path) -> list[str]:
    """A split's name counts where it is the whole name of a file or a folder.

    As one word of a name it may mean anything, as in web-dev or fix-test-runner. There it counts only beside a file
    for training, or one whose name differs in that word alone, and never in a file that is one trial.
    """
    names = [file.relative_to(folder).as_posix().lower() for file in files]
    parts = [_SPLIT_PART.search(name) for name in names]
    words = [part or _split_word(file, name) for file, name, part in zip(files, names, parts, strict=True)]
    stems = [re.sub(r"[\W_]", "", _SPLIT_WORD.sub("", name.partition(".")[0])) for name in names]
    twins, has_train = Counter(stems), any(word and word[1] == "train" for word in words)
    return [
        _SPLIT_NAMES[word[1]] if word and (part or has_train or twins[stem] > 1) else "train"
        for word, part, stem in zip(words, parts, stems, strict=True)
    ]


def _split_word(file: Path, name: str) -> re.Match[str] | None:
    word = _SPLIT_WORD.search(name)
    may_be_trial = word and (format_of(file) == ".json" or not _SPLIT_WORD.search(file.name.lower()))
    return None if may_be_trial and len(list(islice(read_file(file, Columns()), 2))) == 1 else word


def _natural_order(path: Path) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path)))]
