"""Which roll-outs a run trains on, and which it validates on."""

import numpy as np

from verifier.data.batching.dataset import RollOuts, load_roll_outs
from verifier.data.batching.rules import DataRules
from verifier.data.batching.token_table import open_token_table
from verifier.data.io.sources import Source, choose_split, open_splits
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.advice import advise
from verifier.runtime.console import log
from verifier.runtime.errors import UserError, flag, located
from verifier.training.config import TrainConfig


def load_splits(
    config: TrainConfig, prompt_format: PromptFormat | None, vocabulary: int, soft_labels: bool, rules: DataRules
) -> tuple[RollOuts, RollOuts | None, PromptFormat | None]:
    """The training set, the validation set, and the format that both are in."""

    def load(source: Source) -> RollOuts:
        table = open_token_table(source, config, prompt_format, rules)
        return load_roll_outs(table, source.name, config.max_length, vocabulary, soft_labels, config.truncation)

    splits = open_splits(config.data_path)
    train = load(source := choose_split(splits, "train"))
    advise(source, config)
    prompt_format = _format_of(train, prompt_format, config)
    if config.data_num_response:
        _check_group_sizes(train, config.data_num_response)
    if config.eval_every <= 0:
        return train, None, prompt_format

    if config.validation_data_path:
        validation = load(choose_split(open_splits(config.validation_data_path), "validation", "test"))
    elif "validation" in splits and "train" in splits:
        validation = load(splits["validation"])
    else:
        return *_hold_out(train, config.eval_size), prompt_format
    _format_of(validation, prompt_format, config)  # which checks its tokenizer
    if len(validation.problems) > config.eval_size:
        log.info("Evaluating on %d of %d problems; --eval-size sets that", config.eval_size, len(validation.problems))
    validation = validation.split(config.eval_size)[0]
    seen = [np.isin(validation.index[name], train.index[name]) for name in ("identity", "digest")]
    if count := len(np.intersect1d(validation.index["problem"][seen[0] | seen[1]], validation.problems)):
        total = len(validation.problems)
        log.warning(
            "%d of %d validation problems are in the training data too, which flatters the metrics", count, total
        )
    return train, validation, prompt_format


def _format_of(data: RollOuts, prompt_format: PromptFormat | None, config: TrainConfig) -> PromptFormat | None:
    """Collected ids were rendered in the policy's format, so that is the one that the checkpoint must record."""
    found = [] if data.table.formats is None else data.table.formats.drop_null().unique().to_pylist()
    if not found or not prompt_format:
        return prompt_format
    if len(found) > 1:
        raise UserError(f"the data was collected with {len(found)} tokenizers or prompt formats, and a model has one")
    with located(data.table.place(0)):
        collected = prompt_format.as_collected(found[0])
    for name in ("system_prompt", "prompt_suffix", "chat_template_kwargs"):
        if getattr(config, name) is not None and prompt_format.record.get(name) != collected.record.get(name):
            raise UserError(f"{flag(name)} is not the one that the data was collected with")
    if config.chat_template and prompt_format.template != collected.template:
        raise UserError("--chat-template is not the one that the data was collected with")
    return collected


def _hold_out(data: RollOuts, wanted: int) -> tuple[RollOuts, RollOuts]:
    total = len(data.problems)
    if total < 2:
        raise UserError("one problem is too few to hold any out: pass --validation-data-path, or --eval-every 0")
    count = wanted if wanted < total else total // 2
    if count < wanted:
        log.warning("--eval-size %d would leave none of the %d problems to train on: holding out half", wanted, total)
    elif count > total // 2:
        log.warning("--eval-size %d holds out most of the %d problems: lower it to train on more", wanted, total)
    validation, train = data.split(count)
    return train, validation


def _check_group_sizes(data: RollOuts, expected: int) -> None:
    sizes = np.bincount(data.index["problem"])[data.index["problem"]]
    if len(wrong := np.flatnonzero(sizes != expected)):
        place = data.table.place(int(data.index["row"][wrong[0]]))
        raise UserError(f"{place}: the problem has {sizes[wrong[0]]} roll-outs, and --data-num-response is {expected}")
