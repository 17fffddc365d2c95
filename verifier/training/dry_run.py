"""`--dry-run`: how the data is read and what the run would cost, with no GPU and no weights."""

import os
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from verifier.data.batching.dataset import RollOuts
from verifier.data.batching.load_balance import assign
from verifier.data.batching.packing import pack
from verifier.data.batching.rules import DataRules
from verifier.data.example import Example
from verifier.data.io.sources import choose_split, open_splits
from verifier.data.labels import CORRECT, INCORRECT, UNFINISHED, success
from verifier.data.rows.layouts import read_group
from verifier.evaluation.metrics import by_problem
from verifier.inference.engine import default_device
from verifier.models.io.folders import find_model
from verifier.models.io.storage import load_shapes
from verifier.models.tree import Tree
from verifier.models.value_model import ValueModel
from verifier.objectives.base import unshared_targets
from verifier.runtime.console import log, progress, show_table
from verifier.runtime.ranks import Ranks, check_mesh
from verifier.training.config import TrainConfig
from verifier.training.run.setup import Inputs, read_inputs
from verifier.training.step.memory import Hardware, Memory, estimate_memory
from verifier.training.step.model_setup import choose_trained, new_head

MAX_ROLL_OUTS, MAX_TOKENS = 500_000, 10**9
"""Steps are packed as the run would pack them until either is reached, and the rest is extrapolated."""
_SHOWN = 600  # characters of each stretch of the example


def dry_run(config: TrainConfig) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    inputs = read_inputs(config, find_model(config.model_path, weights=False), DataRules())
    _show_data(inputs)
    _show_example(inputs)
    _show_cost(inputs)
    log.info("This was a dry run: nothing was trained, and %s was not written.", config.run_folder)


def _show_data(inputs: Inputs) -> None:
    config = inputs.config
    row = next(choose_split(open_splits(config.data_path), "train").rows(config))[1]
    keys = config.content_keys(row) | {role: config.find(role, row) for role in ("label", "mask", "tools", "problem")}
    columns = ", ".join(f"{role} in {key!r}" for role, key in keys.items() if key)
    log.info(f"Layout: {read_group(row, config).layout}, with {columns}")
    sets = {name: data for name, data in (("training", inputs.train), ("validation", inputs.validation)) if data}
    facts = [_describe(data) for data in sets.values()]
    show_table("Data", ["", *sets], [[name, *(column[name] for column in facts)] for name in facts[0]])
    skipped = len(inputs.train.index["label"]) - sum(len(x) for x in sets.values() if x.table is inputs.train.table)
    log.info(f"{skipped:,} roll-outs of the training data are skipped, as they have no token to learn from.")


def _describe(data: RollOuts) -> dict[str, object]:
    problems, labels = data.sampler_index.problems, data.sampler_index.labels
    lengths, starts = (data.index[name][data.selected] for name in ("length", "start"))
    correct = success(labels) >= 0.5

    def spread(counts: np.ndarray) -> str:
        return f"{counts.min():,} / {round(np.median(counts)):,} / {counts.max():,}"

    def share(which: np.ndarray) -> str:
        return f"{which.sum():,} ({which.mean():.0%})"

    return {
        "problems": len(data.problems),
        "problems with both outcomes": sum(0 < correct[own].sum() < len(own) for own in by_problem(problems)),
        "roll-outs": len(data),
        "correct": share(labels == CORRECT),
        "incorrect": share(labels == INCORRECT),
        "unfinished": share(labels == UNFINISHED),
        "with a fraction as the label": share(labels % 1 != 0),
        "roll-in tokens: min / median / max": spread(starts),
        "roll-out tokens": spread(lengths - starts),
        f"truncated to {data.max_length:,} tokens": share(lengths > data.max_length),
    }


def _show_example(inputs: Inputs) -> None:
    data, objective = inputs.train, inputs.objective
    item = data.selected[np.ravel(inputs.sampler.batch(1))[: objective.item_size]]
    examples: list[Example] = [data.example(roll_out) for roll_out in item]
    targets = unshared_targets(objective, examples)
    ids, count = examples[0].ids, int(targets.counts[0])
    in_loss = np.isin(np.arange(len(ids)), targets.read[:count])
    text = ""
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(in_loss)) + 1), len(ids)]):
        stretch = ids[start:stop].tolist()
        shown = inputs.prompt_format.decode(stretch) if inputs.prompt_format else str(stretch)
        if len(shown) > _SHOWN:
            shown = f"{shown[: _SHOWN // 2]} [...] {shown[-_SHOWN // 2 :]}"
        text += f"⟦{shown}⟧" if in_loss[start] else shown
    place, label = data.table.place(int(data.index["row"][item[0]])), data.index["label"][item[0]]
    log.info(f"\n{place}, with label {label:g}. {count:,} of its {len(ids):,} tokens carry loss, ⟦marked so⟧:\n")
    log.info(text)


@dataclass
class _Work:
    steps: int = 0
    roll_outs: int = 0
    tokens: int = 0
    unshared_tokens: int = 0
    flops: float = 0
    activations: float = 0


def _show_cost(inputs: Inputs) -> None:
    config = inputs.config
    model = load_shapes(inputs.base, new_head(config), config.max_length, with_lm_head=bool(config.lm_loss_weight))
    choose_trained(model, config)
    hardware = _hardware(model, config)
    memory = estimate_memory(model, config, hardware)
    work = _count_work(inputs, model, memory, hardware.ranks // config.context_parallel)
    scale, about = config.num_steps / work.steps, "" if work.steps == config.num_steps else "about "
    rows: list[list[object]] = [
        ["steps", config.num_steps],
        ["epochs", f"{config.num_steps / inputs.sampler.steps_per_epoch:,.2f}"],
        ["tokens before sharing", f"{about}{round(scale * work.unshared_tokens):,}"],
        ["tokens after sharing", f"{about}{round(scale * work.tokens):,}"],
        ["FLOPs after sharing, with no recomputation", f"{scale * work.flops:.2e}"],
        ["tokens in a micro-batch, at most", memory.budget.tokens],
        ["memory for each rank, GiB", f"{(memory.state + work.activations) / 2**30:,.2f}"],
        ["  weights, gradients and optimiser", f"{memory.state / 2**30:,.2f}"],
        ["  activations", f"{work.activations / 2**30:,.2f}"],
    ]
    device = "CPU" if hardware.gpu_bytes is None else f"GPU with {hardware.gpu_bytes / 2**30:.0f} GiB"
    precision = "bf16" if model.compute_dtype == torch.bfloat16 else "fp32"
    show_table(f"The run on {hardware.ranks} x {device}, in {precision} with {config.sharding}", ["", ""], rows)
    if about:
        log.info(f"Tokens and FLOPs are extrapolated from the first {work.steps:,} steps.")
    if hardware.gpu_bytes and memory.state + work.activations > hardware.gpu_bytes:
        log.warning("this may not fit: lower --max-length or --micro-batch-tokens, or use --sharding fsdp")


def _hardware(model: ValueModel, config: TrainConfig) -> Hardware:
    ranks = max(config.dry_run_ranks, int(os.environ.get("WORLD_SIZE", "1")))
    check_mesh(ranks, config.context_parallel)
    if config.dry_run_gpu_gib:
        model.compute_dtype = torch.float32 if config.precision == "fp32" else torch.bfloat16
        return Hardware(ranks, config.dry_run_gpu_gib * 2**30, flash=config.precision != "fp32")
    model.set_precision(config.precision, device := default_device(), config.attention_kernel)
    return Hardware.of(Ranks(0, 1, device), model.compute_dtype)._replace(ranks=ranks)


def _count_work(inputs: Inputs, model: ValueModel, memory: Memory, ranks: int) -> _Work:
    data, work, steps = inputs.train, _Work(), inputs.config.num_steps
    with progress(steps, every=10) as report:
        while work.steps < steps and work.roll_outs < MAX_ROLL_OUTS and work.unshared_tokens < MAX_TOKENS:
            work.steps += 1
            chosen = data.selected[inputs.sampler.batch(work.steps)]
            for batches in assign(data, chosen.reshape(len(chosen), -1), ranks, memory.budget):
                for batch in batches:
                    packed = pack([data.example(roll_out).ids for roll_out in batch.ravel()], model.backbone.shares)
                    tree = Tree(packed.tokens, packed.positions, packed.ends, torch.device("cpu"))
                    work.roll_outs += batch.size
                    work.tokens += len(tree)
                    work.unshared_tokens += sum(map(len, packed.paths))
                    work.flops += model.training_flops(packed.positions)
                    work.activations = max(work.activations, memory.activations(tree))
            report(work.steps, f"packed {work.steps:,} of {steps:,} steps")
    return work
