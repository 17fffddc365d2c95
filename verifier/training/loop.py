"""The training loop: batch, step, save, evaluate, log."""

import signal
import sys
import time
from datetime import timedelta

import torch

from verifier.data.labels import success
from verifier.models.io.folders import validation_of
from verifier.runtime.console import log, progress
from verifier.runtime.ranks import Ranks, check_mesh, join_ranks
from verifier.training.config import TrainConfig
from verifier.training.run.data_warnings import warn_of_data
from verifier.training.run.defaults import show_chosen
from verifier.training.run.run_folder import RunFolder, check_is_run_folder, finished_unsaved
from verifier.training.run.setup import Inputs, build_trainer, load_inputs
from verifier.training.run.signals import stop_requests
from verifier.training.run.trackers import check_installed
from verifier.training.step.collate import prefetch
from verifier.training.step.schedule import step_seed
from verifier.training.trainer import Trainer


def train(config: TrainConfig) -> None:
    if config.reporting.track:
        check_installed(config.reporting.tracker)
    check_is_run_folder(config.run_folder)
    with join_ranks() as ranks, ranks.locked(config.run_folder):
        check_mesh(ranks.size, config.scale.context_parallel)
        _train(load_inputs(config, ranks), ranks)


def _train(inputs: Inputs, ranks: Ranks) -> None:
    config = inputs.config
    start, last = inputs.saved.step if inputs.saved else 0, config.optimizer.num_steps
    if ranks.on_first(lambda: finished_unsaved(inputs)):
        log.info("The run in %s is already finished", config.run_folder)
        return
    trainer = build_trainer(inputs, ranks)
    collator = trainer.collator(inputs.train)

    def evaluate(step: int) -> dict[str, float]:
        due = config.is_due(config.validation.eval_every, step)
        return trainer.validate(inputs.validation) if inputs.validation and due else {}

    with RunFolder(inputs, ranks) as run:
        if (checkpoint := inputs.checkpoint) and inputs.saved:  # It may have died between saving and logging.
            run.log(inputs.saved.record, ranks.on_first(lambda: validation_of(checkpoint)) or evaluate(start))
            run.saver.wait()
        if start >= last:
            log.info("The run in %s is already finished, at step %d", config.run_folder, start)
            return
        _announce(inputs, trainer)
        if not start and inputs.validation:  # so that a warm start shows whether it helped
            run.log({"step": 0}, evaluate(0))

        steps = range(start + 1, last + 1)
        batches = prefetch(lambda step: collator.batch(inputs.sampler.batch(step)), steps)
        with stop_requests() as requests, progress(last, every=10, lasting=True) as report:
            began = clock = time.perf_counter()
            for step, batch in zip(steps, batches, strict=True):
                torch.manual_seed(step_seed(config.seed, step, 1 + ranks.rank))  # for dropout in the backbone
                record = trainer.update(batch, clock)
                stop = max(ranks.all_gather(max(requests, default=0))) if step < last else 0
                report(step, _line(record, last, (time.perf_counter() - began) / (step - start)))

                if stop or config.is_due(config.saving.save_every, step):
                    run.save(trainer, record)  # First, since all that follows could fail.
                run.log(record, {} if stop else evaluate(step))
                if stop or step == last:
                    run.saver.wait()
                if stop:
                    name = signal.Signals(stop).name
                    log.info("Stopped by %s after step %d. Run the same command to resume.", name, step)
                    sys.exit(128 + stop)  # A failure, to Slurm and torchrun, so that they restart it.
                clock = time.perf_counter()
        log.info("Finished %d steps in %s", last, config.run_folder)
        run.show_best()


def _announce(inputs: Inputs, trainer: Trainer) -> None:
    trained, ranks = sum(parameter.numel() for parameter in trainer.optimizer.parameters.values()), trainer.ranks
    steps = inputs.config.optimizer.num_steps
    dtype = str(trainer.model.compute_dtype).removeprefix("torch.")
    where = f"{ranks.size} x {ranks.device.type}, up to {trainer.memory.budget.tokens:,} tokens a pass"
    if ranks.context.size > 1:
        where += f", split over {ranks.context.size} ranks"
    log.info(f"Training {trained:,} weights, with {dtype} matmuls, on {where}")
    log.info(f"{steps:,} steps make {steps / inputs.sampler.steps_per_epoch:.3g} epochs")
    for name, data in (("Training", inputs.train), ("Validation", inputs.validation)):
        if data:
            correct = success(data.sampler_index.labels).mean()
            log.info(f"{name} data: {len(data):,} roll-outs of {len(data.problems):,} problems, {correct:.0%} correct")
    show_chosen(inputs.config)
    warn_of_data(inputs)


def _line(record: dict[str, float], num_steps: int, seconds_a_step: float) -> str:
    left = timedelta(seconds=round(seconds_a_step * (num_steps - record["step"])))
    outcome = "loss {train/loss:.4f}  norm {train/norm:.2f}".format(**record) if "train/loss" in record else "skipped"
    if "train/lm_loss" in record:
        outcome += f"  lm {record['train/lm_loss']:.3f}"
    return (
        f"step {record['step']}/{num_steps}  {outcome}  lr {record['train/lr']:.2e}  "
        f"{record['train/perf/tokens_per_second']:,.0f} tok/s  tree saved {record['train/perf/tokens_saved']:.0%}  "
        f"ETA {left}"
    )
