"""`--dry-run`: how the data is read and what the run would cost, with no GPU and no weights."""

import os
from itertools import pairwise

import numpy as np

from verifier.data.batching.dataset import RollOuts
from verifier.data.batching.mixing import MixedSampler
from verifier.data.example import Example
from verifier.data.io.sources import paths_in
from verifier.data.labels import CORRECT, INCORRECT, UNFINISHED
from verifier.models.io.folders import find_model
from verifier.objectives.base import unshared_targets
from verifier.runtime.console import log, show_table
from verifier.runtime.hardware import CPU
from verifier.runtime.ranks import Ranks
from verifier.training.config import TrainConfig
from verifier.training.planning.cost import show_cost
from verifier.training.run.checkpoints import latest_intact
from verifier.training.run.data_warnings import warn_of_data
from verifier.training.run.defaults import mixed_problems, show_chosen
from verifier.training.run.resume_checks import check_changes, with_stored_settings
from verifier.training.run.setup import Inputs, read_inputs

_SHOWN = 600  # characters of each stretch of the example
_AT_EACH_END = 6  # stretches


def dry_run(config: TrainConfig) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    _, saved = latest_intact(config.run_folder, Ranks(0, 1, CPU)) or (None, None)
    config = with_stored_settings(config, saved) if saved else config
    inputs = read_inputs(config, find_model(config.model_path, weights=False), saved)
    if saved:
        check_changes(saved, inputs.config, inputs.fingerprints)
    _show_data(inputs)
    _show_example(inputs)
    show_chosen(inputs.config)
    warn_of_data(inputs)
    show_cost(inputs)
    log.info("This was a dry run: nothing was trained, and %s was not written.", config.run_folder)


def _show_data(inputs: Inputs) -> None:
    config = inputs.config
    sets = {name: data for name, data in (("training", inputs.train), ("validation", inputs.validation)) if data}
    facts = [_describe(data) for data in sets.values()]
    show_table("Data", ["", *sets], [[name, *(column[name] for column in facts)] for name in facts[0]])
    if isinstance(inputs.sampler, MixedSampler):
        weights, epochs = config.batches.data_weights, inputs.sampler.epochs(config.optimizer.num_steps)
        sources = zip(paths_in(config.data_path), inputs.train.by_source(), weights, epochs, strict=True)
        rows = [
            [number, path, len(data.problems), len(data), f"{weight / sum(weights):.0%}", seen]
            for number, (path, data, weight, seen) in enumerate(sources)
        ]
        show_table("Sources", ["source", "path", "problems", "roll-outs", "of a batch", "times seen"], rows)


def _describe(data: RollOuts) -> dict[str, object]:
    labels = data.sampler_index.labels
    lengths, starts = (data.index[name][data.selected] for name in ("length", "start"))

    def spread(counts: np.ndarray) -> str:
        return f"{counts.min():,} / {round(np.median(counts)):,} / {counts.max():,}"

    def count(which: np.ndarray) -> str:
        return f"{which.sum():,} ({which.mean():.0%})"

    return {
        "problems": len(data.problems),
        "problems with both outcomes": mixed_problems(data),
        "roll-outs": len(data),
        "correct": count(labels == CORRECT),
        "incorrect": count(labels == INCORRECT),
        "unfinished": count(labels == UNFINISHED),
        "with a fraction as the label": count(labels % 1 != 0),
        "roll-in tokens: min / median / max": spread(starts),
        "roll-out tokens": spread(lengths - starts),
        f"truncated to {data.max_length:,} tokens": count(lengths > data.max_length),
    }


def _show_example(inputs: Inputs) -> None:
    data, objective = inputs.train, inputs.objective
    item = data.selected[np.ravel(inputs.sampler.batch(1))[: objective.item_size]]
    examples: list[Example] = [data.example(roll_out) for roll_out in item]
    targets = unshared_targets(objective, examples)
    ids, count = examples[0].ids, int(targets.counts[0])
    in_loss = np.isin(np.arange(len(ids)), targets.read[:count])
    parts = []
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(in_loss)) + 1), len(ids)]):
        stretch = ids[start:stop].tolist()
        shown = inputs.prompt_format.decode(stretch) if inputs.prompt_format else str(stretch)
        if len(shown) > _SHOWN:
            shown = f"{shown[: _SHOWN // 2]} [...] {shown[-_SHOWN // 2 :]}"
        parts.append(f"⟦{shown}⟧" if in_loss[start] else shown)
    if len(parts) > 2 * _AT_EACH_END:
        parts[_AT_EACH_END:-_AT_EACH_END] = [f"\n[... {len(parts) - 2 * _AT_EACH_END} more stretches ...]\n"]
    place, label = data.place(item[0]), data.index["label"][item[0]]
    log.info(f"\n{place}, with label {label:g}. {count:,} of its {len(ids):,} tokens carry loss, ⟦marked so⟧:\n")
    log.info("".join(parts))
