"""Which roll-outs a run trains on, and which it validates on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from verifier.data.batching.dataset import RollOuts, load_roll_outs
from verifier.data.batching.mixing import mix
from verifier.data.batching.token_table import TokenTable, open_token_table
from verifier.data.io.sources import Source, choose_split, open_splits, paths_in
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.preflight import advise
from verifier.models.io.trained_prompts import trained_problems
from verifier.runtime.console import log
from verifier.runtime.errors import UserError, flag, located
from verifier.training.config import TrainConfig
from verifier.training.run.defaults import held_out_problems


class Splits(NamedTuple):
    train: RollOuts
    validation: RollOuts | None
    prompt_format: PromptFormat | None
    eval_size: int


@dataclass(frozen=True)
class Splitter:
    config: TrainConfig
    prompt_format: PromptFormat | None
    vocabulary: int
    soft_labels: bool
    problem_rules: int
    trained_prompts: set[int]
    """Those of the model that the run starts from, which would flatter its validation."""
    held_out: list[int] | None
    """The identities of the problems that a resumed warm start had chosen."""

    def load(self) -> Splits:
        config, weights = self.config, self.config.batches.data_weights
        paths, validation_paths = _paths(config)
        trains, given, formats = zip(*map(self._read, paths, validation_paths), strict=True)
        collected = [found for found in formats if found]
        for path, found in zip(paths, formats, strict=True):
            if found and found.record != collected[0].record:
                raise UserError(f"{path} was collected in another prompt format than the paths before it")
        prompt_format = collected[0] if collected else self.prompt_format

        size = config.validation.eval_size
        if "eval_size" not in config.given and config.validation.eval_every > 0 and not all(given):
            size = held_out_problems(sum(len(train.problems) for train in trains), size)
        if not weights:
            return Splits(*self._split(trains[0], given[0], size), prompt_format, size)
        sizes = [max(2, round(size * weight / sum(weights))) for weight in weights]
        trains, found = zip(*map(self._split, trains, given, sizes), strict=True)
        validations = [validation for validation in found if validation]
        trains = tuple(_apart(x, validations[:i] + validations[i + 1 :], paths[i]) for i, x in enumerate(trains))
        return Splits(mix(trains), mix(validations) if validations else None, prompt_format, size)

    def _read(self, path: str, validation_path: str | None) -> tuple[RollOuts, RollOuts | None, PromptFormat | None]:
        """A path's roll-outs, the validation set that comes with it, and the format that it was collected in."""
        config, splits = self.config, open_splits(path)
        train, collected = self._load(source := choose_split(splits, "train"))
        advise(source, config.columns)
        if config.batches.data_num_response:
            _check_group_sizes(train, config.batches.data_num_response)
        validation = None
        if config.validation.eval_every > 0 and validation_path:
            validation, _ = self._load(choose_split(open_splits(validation_path), "validation", "test"))
        elif config.validation.eval_every > 0 and "validation" in splits and "train" in splits:
            validation, _ = self._load(splits["validation"])
        return train, validation, collected

    def _split(self, train: RollOuts, validation: RollOuts | None, size: int) -> tuple[RollOuts, RollOuts | None]:
        if self.config.validation.eval_every <= 0:
            return train, None
        if not validation:
            return self._hold_out(train, size)
        if len(validation.problems) > size:
            log.info("Evaluating on %d of %d problems; --eval-size sets that", size, len(validation.problems))
        validation = validation.split(size)[0]
        _warn_of_overlap(train, validation)
        return train, validation

    def _hold_out(self, data: RollOuts, size: int) -> tuple[RollOuts, RollOuts]:
        if (total := len(data.problems)) < 2:
            raise UserError("one problem is too few to hold any out: pass --validation-data-path, or --eval-every 0")
        if self.config.batches.data_weights:
            size = min(size, total // 2)
        if size >= total:
            log.warning(f"--eval-size {size} would leave none of the {total} problems to train on: holding out half")
            size = total // 2
        elif size > total // 2:
            log.warning(f"--eval-size {size} holds out most of the {total} problems: lower it to train on more")
        validation = self._candidates(data).split(size)[0]
        return data.only(np.setdiff1d(data.problems, validation.problems)), validation

    def _candidates(self, data: RollOuts) -> RollOuts:
        if self.held_out is None:
            allowed = ~_is_trained(data, self.trained_prompts)
        else:
            allowed = np.isin(data.index["identity"], np.array(self.held_out, np.uint64))
        if not (candidates := data.only(data.index["problem"][allowed])):
            log.warning("the model has trained on every problem, which flatters the metrics")
        return candidates or data

    def _load(self, source: Source) -> tuple[RollOuts, PromptFormat | None]:
        text = self.config.text
        table = open_token_table(source, self.config.columns, self.prompt_format, self.problem_rules)
        data = load_roll_outs(table, source.name, text.max_length, self.vocabulary, self.soft_labels, text.truncation)
        return data, self._format_of(table)

    def _format_of(self, table: TokenTable) -> PromptFormat | None:
        """Collected ids were rendered in the policy's format, so that is the one that the checkpoint must record."""
        found = [] if table.formats is None else table.formats.drop_null().unique().to_pylist()
        if not found or not (given := self.prompt_format):
            return None
        if len(found) > 1:
            raise UserError(f"the data was collected with {len(found)} tokenizers or prompt formats: a model has one")
        with located(table.place(0)):
            collected = given.as_collected(found[0])
        for name in ("system_prompt", "prompt_suffix", "chat_template_kwargs"):
            if getattr(self.config.text, name) is not None and given.record.get(name) != collected.record.get(name):
                raise UserError(f"{flag(name)} is not the one that the data was collected with")
        if self.config.text.chat_template and given.template != collected.template:
            raise UserError("--chat-template is not the one that the data was collected with")
        return collected


def _paths(config: TrainConfig) -> tuple[list[str], Sequence[str | None]]:
    """Of each source's training and validation data. Without --data-weights, all paths make one source."""
    weights, validation = config.batches.data_weights, config.validation.validation_data_path
    if not weights:
        return [config.data_path], [validation]
    paths = paths_in(config.data_path)
    if len(weights) != len(paths) or (validation and len(paths_in(validation)) != len(paths)):
        raise UserError(
            f"--data-path has {len(paths)} paths, so --data-weights needs as many numbers, and "
            "--validation-data-path, if it is given, as many paths"
        )
    return paths, paths_in(validation) if validation else [None] * len(paths)


def _is_trained(data: RollOuts, prompts: set[int]) -> np.ndarray:
    """For each entry of the index, whether a model that was trained on `prompts` knows its problem."""
    rows = zip(data.index["problem"].tolist(), data.index["prompt"].tolist(), strict=True) if prompts else ()
    return np.isin(data.index["problem"], list(trained_problems(rows, prompts)[0]))


def _apart(train: RollOuts, validations: list[RollOuts], path: str) -> RollOuts:
    """Without the problems that another source validates on."""
    held_out = [prompt for data in validations for prompt in data.index["prompt"][data.selected].tolist()]
    in_both = train.index["problem"][np.isin(train.index["prompt"], np.array(held_out, np.uint64))]
    kept = train.only(np.setdiff1d(train.problems, in_both))
    if not len(kept):
        raise UserError(f"every problem of {path} is one that another path validates on")
    if len(kept) < len(train):
        left_out = len(train) - len(kept)
        log.info("%s: %d roll-outs are left out, as another path validates on their problems", path, left_out)
    return kept


def _warn_of_overlap(train: RollOuts, validation: RollOuts) -> None:
    """Two files may each count their ids from 0, so an equal id counts only for a problem with several prompts."""
    seen = _is_trained(validation, set(np.unique(train.index["prompt"]).tolist()))
    seen |= np.isin(validation.index["digest"], train.index["digest"])
    for data in (train, validation):
        ids, prompts = data.index["identity"], data.index["prompt"]
        with_several = ids[1:][(ids[1:] == ids[:-1]) & (prompts[1:] != prompts[:-1])]
        seen |= np.isin(validation.index["identity"], np.intersect1d(with_several, train.index["identity"]))
    if count := len(validation.only(validation.index["problem"][seen]).problems):
        total = len(validation.problems)
        log.warning(f"{count} of {total} validation problems are in the training data too, which flatters the metrics")


def _check_group_sizes(data: RollOuts, expected: int) -> None:
    sizes = np.bincount(data.index["problem"])[data.index["problem"]]
    if len(wrong := np.flatnonzero(sizes != expected)):
        place = data.place(wrong[0])
        raise UserError(f"{place}: the problem has {sizes[wrong[0]]} roll-outs, and --data-num-response is {expected}")
