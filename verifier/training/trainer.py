"""`Trainer`: a value model with its losses and its optimiser. `verifier train` adds a data set and a run folder."""

import copy
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verifier.data.batching.dataset import RollOuts, load_roll_outs
from verifier.data.batching.token_table import token_table_of
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.transcript import Finished, Items, References, Transcript, as_list, as_transcripts
from verifier.inference.encoder import Encoder
from verifier.inference.engine import Engine, for_inference
from verifier.inference.scorer import Scorer
from verifier.models.backbone import position_limit
from verifier.models.io.folders import find_model, hold_checkpoint
from verifier.models.io.formats import load_format
from verifier.models.value_model import ValueModel
from verifier.objectives import Objective
from verifier.runtime.console import warn_once
from verifier.runtime.errors import RunError, UserError
from verifier.runtime.hardware import choose_device
from verifier.runtime.ranks import Ranks
from verifier.training.config import TrainerConfig
from verifier.training.model_folder import model_card, save_new_folder, write_model_folder
from verifier.training.step.collate import Collator, StepBatch, idle_batch
from verifier.training.step.lora import merged
from verifier.training.step.losses import LossModel, choose_objective, step_losses
from verifier.training.step.memory import Hardware, check_weights_fit, estimate_memory
from verifier.training.step.model_setup import (
    check_context_parallel,
    choose_reference_key,
    fill_defaults,
    head_record,
    load_trainable,
)
from verifier.training.step.optimizer import Optimizer
from verifier.training.step.parallel import accumulating, distribute, full_tensor
from verifier.training.step.recompute import compile_layers, unwrapped_name, wrap_layers
from verifier.training.step.schedule import learning_rate, step_seed
from verifier.training.step.validation import validate


class Trainer:
    """Lists in and metrics out, on any thread. It writes no file unless asked, sets no signal, and never exits.

    The public methods are `from_pretrained`, `step`, `evaluate`, `save` and `scorer`. The rest serves the command.
    """

    def __init__(
        self,
        model: ValueModel,
        prompt_format: PromptFormat | None,
        objective: Objective,
        config: TrainerConfig,
        ranks: Ranks,
        stepwise: bool = False,
        balanced_from: float | None = None,
        reference_key: str | None = None,
    ) -> None:
        """`balanced_from`: the data's pass rate, where batches hold as many correct as failed roll-outs."""
        # Again, as the start-up probe may have left the tree.
        check_context_parallel(model.backbone, config.scale.context_parallel)
        ranks = ranks.meshed(config.scale.context_parallel)
        self.model, self.prompt_format, self.config, self.ranks = model, prompt_format, config, ranks
        self.steps_taken = 0
        self._lock = threading.Lock()
        self._record = head_record(config, model.head_design, objective, stepwise, reference_key)
        if model.record.tokens == "none":  # A trained head keeps its own until the first update.
            model.record = self._record
        self._objective = objective
        self._losses = step_losses(objective, model, self._record.scale, prompt_format, config, balanced_from)
        self.objectives = [loss.objective for loss in self._losses]
        model.set_precision(config.scale.precision, ranks.device, config.scale.attention_kernel, backward=True)
        hardware = Hardware.of(ranks, model.compute_dtype)
        self.memory = estimate_memory(model, config, hardware)
        check_weights_fit(self.memory, hardware)

        wrap_layers(model, config.scale.gradient_checkpointing)
        self.loss_model = LossModel(model, ranks.context).train()
        idle = idle_batch(self.objectives, ranks.device, model.backbone.shares)
        self._module = distribute(self.loss_model, config.scale.sharding, ranks, idle)
        if config.scale.compile:  # Last, so that it is tuned on a real batch and not on DDP's first, idle one.
            compile_layers(model)
        trained = {unwrapped_name(name): p for name, p in model.named_parameters() if p.requires_grad}
        self.optimizer = Optimizer(trained, config)

    @classmethod
    def from_pretrained(cls, model_path: str | Path, **options: Any) -> "Trainer":
        """Takes `device`, `reference_key`, and `verifier train`'s flags for the model, the loss and the optimiser.

        The learning rate is constant unless `num_steps` is given.
        """
        device, reference_key = choose_device(options.pop("device", None)), options.pop("reference_key", None)
        if options.get("num_steps") is None:
            if options.get("warmup_steps"):
                raise UserError("warmup_steps needs num_steps, without which the learning rate is constant")
            options |= {"num_steps": TrainerConfig().optimizer.num_steps, "disable_lr_schedule": True}
        config = TrainerConfig.of(model_path=str(model_path), **options)
        with hold_checkpoint(model_path) as held, torch.inference_mode(False):
            objective = choose_objective(config, base := find_model(held))
            config = fill_defaults(config, base, objective)
            model = load_trainable(base, config)
            prompt_format = load_format(base, config.text, config.text.system_prompt)
            reference_key = choose_reference_key(reference_key, base)
            return cls(model, prompt_format, objective, config, Ranks(0, 1, device), reference_key=reference_key)

    def step(
        self,
        prompts: Items,
        completions: Items,
        labels: Sequence[Any],
        *,
        finished: Finished = True,
        tools: Any = None,
        chat_template_kwargs: Any = None,
        references: References = None,
    ) -> dict[str, float]:
        """Make one update on these roll-outs, and return its line of metrics.jsonl."""
        began = time.perf_counter()
        data = self._read(
            as_transcripts(prompts, completions, finished, tools, chat_template_kwargs, references), labels
        )
        items = self._objective.items(data.sampler_index)
        if not len(items):
            raise UserError("pairs need a prompt with both a correct and a failed roll-out, and there is none")
        return self.update(self.collator(data).batch(items), began)

    def evaluate(
        self,
        prompts: Items,
        completions: Items,
        labels: Sequence[Any],
        *,
        finished: Finished = True,
        tools: Any = None,
        chat_template_kwargs: Any = None,
        references: References = None,
    ) -> dict[str, float]:
        """The `val/` metrics on these roll-outs."""
        transcripts = as_transcripts(prompts, completions, finished, tools, chat_template_kwargs, references)
        return self.validate(self._read(transcripts, labels))

    def save(self, folder: str | Path) -> None:
        """Write a model folder, which appears whole or not at all. It replaces only one that `save` wrote."""
        with self._exclusive():
            card, weights = model_card(self.model, self.config, self._objective, self.steps_taken), self.weights()
            save_new_folder(
                Path(folder).expanduser(),
                lambda path: write_model_folder(path, self.model, weights, self.prompt_format, card),
            )

    def scorer(self) -> Scorer:
        """A `Scorer` on a copy of the weights as they are now."""
        config, device = self.config, self.ranks.device
        with self._exclusive():
            model = for_inference(
                copy.deepcopy(self.model), config.scale.precision, device, config.scale.attention_kernel
            )
        encoder = Encoder(self.prompt_format, model.record, model.config.vocab_size, config.text.max_length)
        return Scorer(encoder, Engine(model, device, cache_gib=1))

    def collator(self, data: RollOuts) -> Collator:
        if data.lengths(data.selected).max() > (limit := position_limit(self.model.config)):
            warn_once(f"some roll-outs are past the {limit:,} positions that the backbone was made for")
        in_step = self.config.scale.sharding == "fsdp"
        return Collator(data, self.objectives, self.memory.budget, self.ranks, in_step, self.model.backbone.shares)

    def update(self, batch: StepBatch, began: float) -> dict[str, float]:
        """The next step. `began` is when the caller started to wait for `batch`."""
        with self._exclusive():
            step, waited = self.steps_taken + 1, time.perf_counter() - began
            try:
                losses = self.accumulate(step, batch)
                norm = self.optimizer.clip()
                counted = [(len(x.tree), sum(map(len, x.paths))) for x in batch.micro_batches if len(x.roll_outs)]
                counts = batch.micro_batches[0].tree.to_device(np.sum([(0, 0), *counted], axis=0))
                counts = counts * (self.ranks.context.rank == 0)
                *sums, tokens, unshared = self.ranks.sum(torch.cat([losses, counts])).tolist()  # waits for the device
                metrics = {loss.metric: total for loss, total in zip(self._losses, sums, strict=True)}
                metrics["train/norm"] = float(norm)
                rate = learning_rate(step, self.config.optimizer)
                if math.isfinite(sum(metrics.values())):
                    self.optimizer.update(rate)
                    self.model.record = self._record
                else:
                    self.optimizer.skip(step)
                    metrics = {"train/skipped": 1}
            except torch.OutOfMemoryError:
                raise RunError(
                    f"step {step} ran out of memory. Run again with --micro-batch-tokens below "
                    f"{self.memory.budget.tokens}, with --activation-gib 0, or for long roll-outs with a larger "
                    "--context-parallel. --dry-run finds what fits."
                ) from None
            finally:
                self.optimizer.adamw.zero_grad()
            self.steps_taken, seconds = step, time.perf_counter() - began
        return {
            "step": step,
            **metrics,
            "train/lr": rate,
            "train/perf/dt": seconds,
            "train/perf/data_wait": waited,
            "train/perf/tokens": int(tokens),
            "train/perf/tokens_per_second": tokens / seconds,
            "train/perf/tokens_saved": 1 - tokens / unshared,
        }

    def accumulate(self, step: int, batch: StepBatch) -> Tensor:
        """Leave the step's gradient on every rank, and return this rank's part of each objective's loss."""
        config = self.config
        to_device = batch.micro_batches[0].tree.to_device
        per_item = to_device(np.array([objective.item_size / batch.size for objective in self.objectives]))
        weights = to_device(np.array([loss.weight for loss in self._losses], np.float64))
        total, seed = torch.zeros_like(per_item), step_seed(config.seed, step, 0)
        for micro in batch.micro_batches:
            plan = self.memory.plan(micro.load(config.scale.context_parallel))
            if plan.bf16_inputs:
                warn_once(
                    "to fit a long micro-batch, layer inputs are kept in bf16, which rounds the gradient a little"
                )
            with accumulating(self._module, last=micro is batch.micro_batches[-1]):
                sums = self._module(micro.tree, micro.terms, plan, config.model.p_dropout, seed)
                losses = sums * per_item * bool(len(micro.roll_outs))
                (losses @ weights * self.ranks.size).backward()  # The ranks average, and the sum is wanted.
            total += losses.detach()
        return total * (self.ranks.context.rank == 0)  # Each rank of a context group has the group's loss.

    def validate(self, data: RollOuts) -> dict[str, float]:
        with self._exclusive():
            # Single roll-outs come at the data's own odds here. Pairs are always half correct, as in a step.
            objective = self._objective if self._objective.item_size == 1 else self.objectives[0]
            return validate(self.loss_model, objective, self.collator(data), self.steps_taken, self.config.eval_buckets)

    def weights(self) -> dict[str, Tensor]:
        """On rank 0 the whole model, on the CPU, as a model folder holds it. Every rank must call it."""
        gathered = ((unwrapped_name(name), full_tensor(weight)) for name, weight in self.model.state_dict().items())
        return merged({name: weight.cpu() for name, weight in gathered if self.ranks.first})

    def _read(self, transcripts: list[Transcript], labels: Sequence[Any]) -> RollOuts:
        if len(labels := as_list(labels, "labels")) != len(transcripts):
            raise UserError(f"there are {len(transcripts)} roll-outs, and labels must be a list of as many")
        labelled = [item._replace(label=label) for item, label in zip(transcripts, labels, strict=True)]
        soft_labels = self.model.num_labels == 1 and self._objective.gives_probabilities
        table = token_table_of(labelled, self.prompt_format, self._record.reference_key)
        config, vocabulary = self.config, self.model.config.vocab_size
        return load_roll_outs(
            table, "the batch", config.text.max_length, vocabulary, soft_labels, config.text.truncation
        )

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """One thread at a time, and none of the caller's modes: an RL loop may call from inside no_grad or autocast."""
        with self._lock, torch.inference_mode(False), torch.autocast(self.ranks.device.type, enabled=False):
            yield
