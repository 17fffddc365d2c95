"""For a job that does not fit, the flags that would make it fit."""

import copy
from collections.abc import Iterator
from dataclasses import replace

from verifier.runtime.flags import as_flags
from verifier.training.planning.job import PlannedRun
from verifier.training.step.lora import add_adapters

LORA_RANK, MOST_GPUS = 16, 1024
_DEFAULTS = {"gradient_checkpointing": True, "activation_gib": None, "micro_batch_tokens": None}
_ADVISED = ("sharding", "context_parallel", "lora_rank", *_DEFAULTS)


def advise(job: PlannedRun) -> list[str]:
    """Settings that change no result, if there are any on these GPUs. Otherwise each way out that there is."""
    longest = job.work.longest
    if found := _first_that_fits(job, longest):
        return [f"It fits on these GPUs with: {_flags(job, found)}"]

    ways, ranks = [], job.hardware.ranks
    while (ranks := 2 * ranks) <= MOST_GPUS:
        if found := _first_that_fits(replace(job, hardware=job.hardware._replace(ranks=ranks)), longest):
            ways.append(f"It fits on {ranks} such GPUs with: {_flags(job, found) or 'these settings'}")
            break
    adapted = job if job.config.model.lora_rank else _with_adapters(job)
    if found := _first_that_fits(adapted, longest):
        ways.append(f"It fits on these GPUs, training adapters only, with: {_flags(job, found)}")
    if cut := _roomiest(job) or (None if found else _roomiest(adapted)):
        flags = f"{_flags(job, cut)} --max-length {cut.longest_that_fits}".strip()
        ways.append(f"It fits on these GPUs, cutting the longer roll-outs, with: {flags}")
    return ways or ["No setting makes it fit. It needs larger GPUs or a smaller backbone."]


def _with_adapters(job: PlannedRun) -> PlannedRun:
    model = copy.deepcopy(job.model)
    add_adapters(model, LORA_RANK, dora=False)
    return replace(job, model=model).changed(lora_rank=LORA_RANK)


def _roomiest(job: PlannedRun) -> PlannedRun | None:
    """The layout that takes the longest roll-out, if any takes one."""
    best = max(_layouts(job), key=lambda layout: layout.longest_that_fits)
    return best if best.longest_that_fits else None


def _layouts(job: PlannedRun) -> Iterator[PlannedRun]:
    """With the memory flags at their defaults, and the least communication first."""
    ranks = job.hardware.ranks
    shardings = dict.fromkeys([job.config.scale.sharding, "fsdp"] if ranks > 1 else [job.config.scale.sharding])
    for split in range(1, ranks + 1):
        if ranks % split == 0 and not job.model.backbone.context_parallel_fault(split):
            yield from (job.changed(**_DEFAULTS, context_parallel=split, sharding=kind) for kind in shardings)


def _first_that_fits(job: PlannedRun, longest: int) -> PlannedRun | None:
    """Packing the steps is slow, so it is done only for a layout that takes the longest roll-out."""
    for layout in _layouts(job):
        if layout.longest_that_fits >= longest:
            while not layout.fits and layout.work.items_at_peak > 1:
                layout = layout.changed(micro_batch_tokens=layout.memory.budget.tokens // 2)
            if layout.fits:
                return layout
    return None


def _flags(job: PlannedRun, advised: PlannedRun) -> str:
    changes = {name: x for name in _ADVISED if (x := advised.config.flat[name]) != job.config.flat[name]}
    return as_flags(changes)
