"""The dry run's table of costs, and its verdict."""

import math
import os
import timeit

import psutil
import torch

from verifier.models.backbone import position_limit
from verifier.models.io.storage import load_shapes
from verifier.models.value_model import ValueModel
from verifier.runtime.console import log, show_table
from verifier.runtime.errors import UserError
from verifier.runtime.hardware import choose_device
from verifier.runtime.ranks import Ranks, check_mesh
from verifier.training.config import TrainConfig
from verifier.training.planning.advice import advise
from verifier.training.planning.job import USABLE, PlannedRun
from verifier.training.run.setup import Inputs
from verifier.training.step.memory import Hardware
from verifier.training.step.model_setup import choose_trained, new_head

_MUCH_WAITING = 0.25
_CPU_MFU, _HEAP_GAPS = 0.45, 0.1
"""Measured with SmolLM2-135M: a step's FLOP/s against a matrix product's, and its heap's gaps against its tensors."""


def plan_job(inputs: Inputs) -> PlannedRun:
    config = inputs.config
    next_token = bool(config.loss.lm_loss_weight)
    model = load_shapes(inputs.base, new_head(config), config.text.max_length, next_token, config.model.keep_layers)
    choose_trained(model, config)
    return PlannedRun(inputs, config, model, _hardware(model, config))


def show_cost(inputs: Inputs) -> None:
    """Raises if the job does not fit the GPUs, with the settings that would."""
    job, config = plan_job(inputs), inputs.config
    show_table(_title(job), ["", ""], _counts(job) + _estimates(job))
    if job.work.steps < config.optimizer.num_steps:
        log.info(f"Tokens, FLOPs and hours are extrapolated from the first {job.work.steps:,} steps.")
    _warn_past_positions(job)
    if job.fits and job.work.bf16_inputs:
        log.info(
            "To save memory, some passes will keep their layers' inputs in bf16, which rounds the gradient. "
            "A larger --context-parallel or --activation-gib avoids that."
        )
    if job.hardware.gpu_bytes is None:
        log.info("The minutes are a rough guess from this CPU's speed in a matrix product.")
        log.info("To learn whether it fits your GPUs, and the hours, add --dry-run-gpu-gib and --dry-run-ranks.")
        return

    log.info(
        f"The hours assume {config.planning.dry_run_gpu_tflops:g} TFLOP/s on each GPU (--dry-run-gpu-tflops; the "
        "default is an H200's), and leave out communication, validation and saving."
    )
    if job.waiting > _MUCH_WAITING:
        log.info("The GPUs wait less with a larger --total-batch-size or --context-parallel.")
    if not job.memory.token.modelled:
        log.warning("the estimate may be far too low without a flash kernel, as memory may be quadratic in length")
    need = f"about {_gib(job.work.peak)} GiB on each GPU, and may use {_gib(job.usable_bytes)} ({USABLE:.0%})"
    if not job.fits:
        raise UserError("\n".join([f"by this estimate the job does not fit: it needs {need}.", *advise(job)]))
    log.info(f"By this estimate the job fits: it needs {need}.")


def _hardware(model: ValueModel, config: TrainConfig) -> Hardware:
    ranks = max(config.planning.dry_run_ranks, int(os.environ.get("WORLD_SIZE", "1")))
    check_mesh(ranks, config.scale.context_parallel)
    if config.planning.dry_run_gpu_gib:
        model.compute_dtype = torch.float32 if config.scale.precision == "fp32" else torch.bfloat16
        return Hardware(ranks, config.planning.dry_run_gpu_gib * 2**30, flash=config.scale.precision != "fp32")
    model.set_precision(config.scale.precision, device := choose_device(), config.scale.attention_kernel)
    return Hardware.of(Ranks(0, 1, device), model.compute_dtype)._replace(ranks=ranks)


def _title(job: PlannedRun) -> str:
    config, hardware = job.config, job.hardware
    device = "CPU" if hardware.gpu_bytes is None else f"GPU with {hardware.gpu_bytes / 2**30:.0f} GiB"
    precision = "bf16" if job.model.compute_dtype == torch.bfloat16 else "fp32"
    split = f" and --context-parallel {config.scale.context_parallel}" if config.scale.context_parallel > 1 else ""
    return f"The run on {hardware.ranks} x {device}, in {precision} with {config.scale.sharding}{split}"


def _counts(job: PlannedRun) -> list[list[object]]:
    steps, saving, work = job.config.optimizer.num_steps, job.config.saving, job.work
    scale, about = steps / work.steps, "" if work.steps == steps else "about "
    weights, optimizer = _checkpoint_bytes(job)
    kept = math.ceil(steps / saving.save_every) if saving.save_every > 0 else 0
    if saving.max_keep_ckpts > 0:
        kept = min(kept, saving.max_keep_ckpts + 1)  # One more may be the best.
    return [
        ["steps", steps],
        ["epochs", f"{steps / job.inputs.sampler.steps_per_epoch:,.2f}"],
        ["tokens before sharing", f"{about}{round(scale * work.unshared_tokens):,}"],
        ["tokens after sharing", f"{about}{round(scale * work.tokens):,}"],
        ["FLOPs after sharing, with no recomputation", f"{scale * work.flops:.2e}"],
        ["a micro-batch's budget, tokens", job.memory.budget.tokens],
        ["longest roll-out, with its prompt", work.longest],
        ["a checkpoint, GiB", _gib(weights + optimizer)],
        ["  without the optimiser's state", _gib(weights)],
        ["the checkpoints that are kept, at most, GiB", _gib(kept * weights + min(kept, 2) * optimizer)],
    ]


def _estimates(job: PlannedRun) -> list[list[object]]:
    config, work, state = job.config, job.work, job.memory.weights.state
    on_cpu = job.hardware.gpu_bytes is None
    beside = _host_bytes(job) if on_cpu else {}
    rows: list[list[object]] = [
        ["estimates:", ""],
        ["memory for each rank, GiB", _gib(work.peak + sum(beside.values()))],
        ["  weights, gradients and optimiser", _gib(state)],
        ["  activations and buffers", _gib(work.peak - state)],
    ]
    rows += [[f"  {name}", _gib(size)] for name, size in beside.items()]
    if on_cpu:
        rows.append(["minutes, with validation", f"{_cpu_seconds(job) / 60:,.1f}"])
    else:
        seconds = work.slowest_flops / work.steps / (config.planning.dry_run_gpu_tflops * 1e12)
        rows += [
            ["longest roll-out that fits", job.longest_that_fits],
            ["seconds a step", f"{seconds:,.2f}"],
            ["hours", f"{seconds * config.optimizer.num_steps / 3600:,.2f}"],
            ["  spent waiting for the busiest GPU", f"{job.waiting:.0%}"],
        ]
    return rows


def _host_bytes(job: PlannedRun) -> dict[str, float]:
    """What a rank on a CPU holds beside a step's tensors."""
    weights, optimizer = _checkpoint_bytes(job)
    copy = (job.config.saving.save_every > 0) * (weights + optimizer / job.hardware.ranks)
    while_saving = max(job.memory.weights.state, job.work.peak_while_saving) + copy
    return {
        "what a save's copy adds to the peak": max(0, while_saving - job.work.peak),
        "Python, torch and gaps in the heap": psutil.Process().memory_info().rss + _HEAP_GAPS * job.work.peak,
    }


def _cpu_seconds(job: PlannedRun) -> float:
    config, work, validation = job.config, job.work, job.inputs.validation
    flops = config.optimizer.num_steps / work.steps * work.flops
    if validation:  # A forward pass is a third of a step's work.
        times = 1 + math.ceil(config.optimizer.num_steps / config.validation.eval_every)
        flops += times * validation.lengths(validation.selected).sum() * work.flops / work.unshared_tokens / 3
    width = job.model.backbone.width
    inputs, weight = (torch.ones(rows, width, dtype=job.model.compute_dtype) for rows in (1024, 2 * width))
    fastest = min(timeit.repeat(lambda: inputs @ weight.T, number=1, repeat=10))
    return flops / (_CPU_MFU * 2 * inputs.numel() * len(weight) / fastest)


def _checkpoint_bytes(job: PlannedRun) -> tuple[int, int]:
    """The fp32 weights, with any adapters merged; and two moments for each that trains, with any adapters."""
    parameters = dict(job.model.named_parameters())
    weights = sum(weight.numel() for name, weight in parameters.items() if ".lora_" not in name)
    trained = sum(weight.numel() for weight in parameters.values() if weight.requires_grad)
    return 4 * weights, (12 if job.config.model.lora_rank else 8) * trained


def _warn_past_positions(job: PlannedRun) -> None:
    data, limit = job.inputs.train, position_limit(job.model.config)
    if longer := (data.lengths(data.selected) > limit).sum():
        log.warning(
            f"--max-length {job.config.text.max_length} is past the {limit:,} positions that the backbone was made for "
            f"(max_position_embeddings), and {longer:,} roll-outs are longer"
        )


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f}"
