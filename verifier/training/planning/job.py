"""A run on some hardware: its work, its peak memory and the longest roll-out that it could take."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, Self

import numpy as np
import torch

from verifier.data.batching.load_balance import assign
from verifier.models.value_model import ValueModel
from verifier.objectives import Objective
from verifier.runtime.console import progress
from verifier.training.config import TrainConfig
from verifier.training.run.setup import Inputs
from verifier.training.step.collate import collate
from verifier.training.step.losses import step_losses
from verifier.training.step.memory import Hardware, Load, Memory, estimate_memory

MAX_ROLL_OUTS, MAX_TOKENS = 500_000, 10**9
"""Steps are packed as the run would pack them until either is reached, and the rest is extrapolated."""
USABLE = 0.9
"""Of a GPU's memory. The rest is for CUDA, NCCL, fragmentation and the estimate's error."""
_LONGEST = 1 << 26


@dataclass
class Work:
    steps: int = 0
    roll_outs: int = 0
    tokens: int = 0
    unshared_tokens: int = 0
    flops: float = 0
    slowest_flops: float = 0
    """Those of the busiest rank, which the others wait for: in each step under DDP, and in each pass under FSDP."""
    peak: float = 0
    items_at_peak: int = 0
    peak_while_saving: float = 0
    """In the steps that follow a save, while its copy of the state is being written."""
    longest: int = 0
    bf16_inputs: bool = False
    """Some pass is so short of memory that it keeps its layers' inputs in bf16."""


@dataclass(frozen=True)
class PlannedRun:
    inputs: Inputs
    config: TrainConfig
    model: ValueModel
    """On the meta device."""
    hardware: Hardware

    def changed(self, **settings: Any) -> Self:
        return replace(self, config=self.config.changed(**settings))

    @cached_property
    def memory(self) -> Memory:
        return estimate_memory(self.model, self.config, self.hardware)

    @property
    def usable_bytes(self) -> float:
        return USABLE * (self.hardware.gpu_bytes or math.inf)

    @property
    def fits(self) -> bool:
        return self.work.peak <= self.usable_bytes

    @property
    def waiting(self) -> float:
        """The fraction of the ranks' time in which they wait for the busiest."""
        return max(0, 1 - self.work.flops / (self.hardware.ranks * self.work.slowest_flops))

    @cached_property
    def longest_that_fits(self) -> int:
        """In tokens, for a roll-out whose tokens all carry loss. Each roll-out of a pair may be as long."""
        lengths = range(1, _LONGEST)
        return bisect_right(lengths, self.usable_bytes, key=lambda length: self.memory.peak(self._load_of_one(length)))

    @cached_property
    def work(self) -> Work:
        data, work, steps = self.inputs.train, Work(), self.config.optimizer.num_steps
        with progress(steps, every=10) as report:
            while work.steps < steps and work.roll_outs < MAX_ROLL_OUTS and work.unshared_tokens < MAX_TOKENS:
                self._add_step(work)
                report(work.steps, f"packed {work.steps:,} of {steps:,} steps")
        if work.steps < steps:  # A later step may draw the longest roll-out.
            work.longest = int(data.lengths(data.selected).max())
            self._add_load(work, self._load_of_one(work.longest), items=1)
        return work

    def _add_step(self, work: Work) -> None:
        data, split = self.inputs.train, self.config.scale.context_parallel
        work.steps += 1
        chosen = data.selected[self.inputs.sampler.batch(work.steps)]
        by_rank = assign(data, chosen.reshape(len(chosen), -1), self.hardware.ranks // split, self.memory.budget)
        flops = [[self._add_pass(work, items) for items in passes] for passes in by_rank]
        work.flops += sum(map(sum, flops))
        if self.config.scale.sharding == "fsdp":
            work.slowest_flops += sum(map(max, zip_longest(*flops, fillvalue=0))) / split
        else:
            work.slowest_flops += max(map(sum, flops)) / split

    def _add_pass(self, work: Work, items: np.ndarray) -> float:
        """Returns its FLOPs."""
        examples = list(map(self.inputs.train.example, items.ravel()))
        micro = collate(examples, items.ravel(), self._objectives, torch.device("cpu"), self.model.backbone.shares)
        work.roll_outs += items.size
        work.tokens += len(micro.tree)
        work.unshared_tokens += sum(map(len, micro.paths))
        work.longest = max(work.longest, *map(len, micro.paths))
        self._add_load(work, micro.load(self.config.scale.context_parallel), len(items))
        return self.model.training_flops(micro.tree.positions)

    def _add_load(self, work: Work, load: Load, items: int) -> None:
        peak = self.memory.peak(load)
        work.peak, work.items_at_peak = max((work.peak, work.items_at_peak), (peak, items))
        if work.steps > 1 and self.config.is_due(self.config.saving.save_every, work.steps - 1):
            work.peak_while_saving = max(work.peak_while_saving, peak)
        work.bf16_inputs |= self.memory.plan(load).bf16_inputs

    @cached_property
    def _objectives(self) -> list[Objective]:
        """Only the tokens that they read matter here, and not the head's scale."""
        losses = step_losses(self.inputs.objective, self.model, "logit", self.inputs.prompt_format, self.config)
        return [loss.objective for loss in losses]

    def _load_of_one(self, length: int) -> Load:
        together = self.inputs.objective.item_size
        tokens = math.ceil(together * length / self.config.scale.context_parallel)
        reads = 2 * tokens if self.config.loss.lm_loss_weight else tokens
        return Load(tokens, reads, together * length, forked=together > 1)
