"""Which roll-outs a run trains on, and which it validates on."""

from dataclasses import dataclass

import numpy as np

from verifier.data.batching.dataset import RollOuts, load_roll_outs
from verifier.data.batching.mixing import mix
from verifier.data.batching.token_table import TokenTable, open_token_table
from verifier.data.io.sources import Source, choose_split, open_splits, paths_in
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.preflight import advise
from verifier.runtime.console import log
from verifier.runtime.errors import UserError, flag, located
from verifier.training.config import TrainConfig
from verifier.training.run.defaults import held_out_problems


@dataclass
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
    collected: PromptFormat | None = None
    """The format in which `verifier collect` made the training data, if it did."""

    def load(self) -> tuple[RollOuts, RollOuts | None]:
        """The training set and the validation set."""
        config = self.config
        if not config.batches.data_weights:
            return self._split(config.data_path, config.validation.validation_data_path, config.validation.eval_size)
        paths = paths_in(config.data_path)
        validation_paths = (
            paths_in(config.validation.validation_data_path)
            if config.validation.validation_data_path
            else [""] * len(paths)
        )
        if len(config.batches.data_weights) != len(paths) or len(validation_paths) != len(paths):
            raise UserError(
                f"--data-path has {len(paths)} paths, so --data-weights needs as many numbers, and "
                "--validation-data-path, if it is given, as many paths"
            )
        if "eval_size" not in config.given and config.validation.eval_every > 0 and not validation_paths[0]:
            total = sum(len(self._load(choose_split(open_splits(path), "train")).problems) for path in paths)
            config = self.config = config.changed(eval_size=held_out_problems(total, config.validation.eval_size))
        sizes = [
            max(2, round(config.validation.eval_size * x / sum(config.batches.data_weights)))
            for x in config.batches.data_weights
        ]
        trains, found = zip(*map(self._split, paths, validation_paths, sizes), strict=True)
        validations = [validation for validation in found if validation]
        trains = tuple(_apart(x, validations[:i] + validations[i + 1 :], paths[i]) for i, x in enumerate(trains))
        return mix(trains), mix(validations) if validations else None

    def _split(self, path: str, validation_path: str | None, eval_size: int) -> tuple[RollOuts, RollOuts | None]:
        config, splits = self.config, open_splits(path)
        train = self._load(source := choose_split(splits, "train"), training=True)
        advise(source, config.columns)
        if config.batches.data_num_response:
            _check_group_sizes(train, config.batches.data_num_response)
        if config.validation.eval_every <= 0:
            return train, None
        if validation_path:
            validation = self._load(choose_split(open_splits(validation_path), "validation", "test"))
        elif "validation" in splits and "train" in splits:
            validation = self._load(splits["validation"])
        else:
            return self._hold_out(train, eval_size)
        if len(validation.problems) > eval_size:
            log.info("Evaluating on %d of %d problems; --eval-size sets that", eval_size, len(validation.problems))
        validation = validation.split(eval_size)[0]
        _warn_of_overlap(train, validation)
        return train, validation

    def _hold_out(self, data: RollOuts, wanted: int) -> tuple[RollOuts, RollOuts]:
        total, mixing = len(data.problems), bool(self.config.batches.data_weights)
        if total < 2:
            raise UserError("one problem is too few to hold any out: pass --validation-data-path, or --eval-every 0")
        if mixing:
            wanted = min(wanted, total // 2)
        elif "eval_size" not in self.config.given:
            wanted = held_out_problems(total, wanted)
            self.config = self.config.changed(eval_size=wanted)
        count = wanted if wanted < total else total // 2
        if count < wanted:
            log.warning(f"--eval-size {wanted} would leave none of the {total} problems to train on: holding out half")
        elif count > total // 2:
            log.warning(f"--eval-size {wanted} holds out most of the {total} problems: lower it to train on more")
        validation = data.only(self._candidates(data)).split(count)[0]
        return data.only(np.setdiff1d(data.problems, validation.problems)), validation

    def _candidates(self, data: RollOuts) -> np.ndarray:
        problems = data.index["problem"]
        if self.held_out is not None:
            found = np.unique(problems[np.isin(data.index["identity"], np.array(self.held_out, np.uint64))])
        else:
            trained = np.isin(data.index["prompt"], np.array(list(self.trained_prompts), np.uint64))
            found = np.flatnonzero(2 * np.bincount(problems, trained) <= np.bincount(problems))
        if not len(found := np.intersect1d(found, data.problems)):
            log.warning("the model has trained on every problem, which flatters the metrics")
        return found if len(found) else data.problems

    def _load(self, source: Source, training: bool = False) -> RollOuts:
        config = self.config
        table = open_token_table(source, config.columns, self.prompt_format, self.problem_rules)
        data = load_roll_outs(
            table, source.name, config.text.max_length, self.vocabulary, self.soft_labels, config.text.truncation
        )
        if (collected := self._format_of(table)) and training:
            if self.collected and self.collected.record != collected.record:
                raise UserError(f"{source.name} was collected in another prompt format than the paths before it")
            self.collected = collected
        return data

    def _format_of(self, table: TokenTable) -> PromptFormat | None:
        """Collected ids were rendered in the policy's format, so that is the one that the checkpoint must record."""
        found = [] if table.formats is None else table.formats.drop_null().unique().to_pylist()
        if not found or not (given := self.prompt_format):
            return None
        if len(found) > 1:
            raise UserError(
                f"the data was collected with {len(found)} tokenizers or prompt formats, and a model has one"
            )
        with located(table.place(0)):
            collected = given.as_collected(found[0])
        for name in ("system_prompt", "prompt_suffix", "chat_template_kwargs"):
            if getattr(self.config.text, name) is not None and given.record.get(name) != collected.record.get(name):
                raise UserError(f"{flag(name)} is not the one that the data was collected with")
        if self.config.text.chat_template and given.template != collected.template:
            raise UserError("--chat-template is not the one that the data was collected with")
        return collected


def _apart(train: RollOuts, validations: list[RollOuts], path: str) -> RollOuts:
    """Without the problems that another source validates on."""
    held_out = [prompt for data in validations for prompt in data.index["prompt"][data.selected].tolist()]
    in_both = train.index["problem"][np.isin(train.index["prompt"], np.array(held_out, np.uint64))]
    kept = train.only(np.setdiff1d(train.problems, in_both))
    if not len(kept):
        raise UserError(f"every problem of {path} is one that another path validates on")
    if len(kept) < len(train):
        log.info(
            "%s: %d roll-outs are left out, as another path validates on their problems", path, len(train) - len(kept)
        )
    return kept


def _warn_of_overlap(train: RollOuts, validation: RollOuts) -> None:
    seen = [np.isin(validation.index[name], train.index[name]) for name in ("identity", "digest")]
    if count := len(np.intersect1d(validation.index["problem"][seen[0] | seen[1]], validation.problems)):
        total = len(validation.problems)
        log.warning(
            "%d of %d validation problems are in the training data too, which flatters the metrics", count, total
        )


def _check_group_sizes(data: RollOuts, expected: int) -> None:
    sizes = np.bincount(data.index["problem"])[data.index["problem"]]
    if len(wrong := np.flatnonzero(sizes != expected)):
        place = data.table.place(int(data.index["row"][wrong[0]]))
        raise UserError(f"{place}: the problem has {sizes[wrong[0]]} roll-outs, and --data-num-response is {expected}")
