"""The dry run's table of costs, and its verdict."""

import math
import os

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
from verifier.training.planning.job import USABLE, Job
from verifier.training.run.setup import Inputs
from verifier.training.step.memory import Hardware
from verifier.training.step.model_setup import choose_trained, new_head

_MUCH_WAITING = 0.25


def plan_job(inputs: Inputs) -> Job:
    config = inputs.config
    model = load_shapes(
        inputs.base, new_head(config), config.max_length, bool(config.lm_loss_weight), config.keep_layers
    )
    choose_trained(model, config)
    return Job(inputs, config, model, _hardware(model, config))


def show_cost(inputs: Inputs) -> None:
    """Raises if the job does not fit the GPUs, with the settings that would."""
    job, config = plan_job(inputs), inputs.config
    show_table(_title(job), ["", ""], _counts(job) + _estimates(job))
    if job.work.steps < config.num_steps:
        log.info(f"Tokens, FLOPs and hours are extrapolated from the first {job.work.steps:,} steps.")
    _warn_past_positions(job)
    if job.fits and job.work.bf16_inputs:
        log.info(
            "To save memory, some passes will keep their layers' inputs in bf16, which rounds the gradient. "
            "A larger --context-parallel or --activation-gib avoids that."
        )
    if job.hardware.gpu_bytes is None:
        log.info("To learn whether it fits your GPUs, and the hours, add --dry-run-gpu-gib and --dry-run-ranks.")
        return

    log.info(
        f"The hours assume {config.dry_run_gpu_tflops:g} TFLOP/s on each GPU (--dry-run-gpu-tflops; the default is an "
        "H200's), and leave out communication, validation and saving."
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
    ranks = max(config.dry_run_ranks, int(os.environ.get("WORLD_SIZE", "1")))
    check_mesh(ranks, config.context_parallel)
    if config.dry_run_gpu_gib:
        model.compute_dtype = torch.float32 if config.precision == "fp32" else torch.bfloat16
        return Hardware(ranks, config.dry_run_gpu_gib * 2**30, flash=config.precision != "fp32")
    model.set_precision(config.precision, device := choose_device(), config.attention_kernel)
    return Hardware.of(Ranks(0, 1, device), model.compute_dtype)._replace(ranks=ranks)


def _title(job: Job) -> str:
    config, hardware = job.config, job.hardware
    device = "CPU" if hardware.gpu_bytes is None else f"GPU with {hardware.gpu_bytes / 2**30:.0f} GiB"
    precision = "bf16" if job.model.compute_dtype == torch.bfloat16 else "fp32"
    split = f" and --context-parallel {config.context_parallel}" if config.context_parallel > 1 else ""
    return f"The run on {hardware.ranks} x {device}, in {precision} with {config.sharding}{split}"


def _counts(job: Job) -> list[list[object]]:
    config, work = job.config, job.work
    scale, about = config.num_steps / work.steps, "" if work.steps == config.num_steps else "about "
    weights, optimizer = _checkpoint_bytes(job)
    saves = math.ceil(config.num_steps / config.save_every) if config.save_every > 0 else 0
    kept = min(saves, config.max_keep_ckpts + 1) if config.max_keep_ckpts > 0 else saves  # One more may be the best.
    return [
        ["steps", config.num_steps],
        ["epochs", f"{config.num_steps / job.inputs.sampler.steps_per_epoch:,.2f}"],
        ["tokens before sharing", f"{about}{round(scale * work.unshared_tokens):,}"],
        ["tokens after sharing", f"{about}{round(scale * work.tokens):,}"],
        ["FLOPs after sharing, with no recomputation", f"{scale * work.flops:.2e}"],
        ["a micro-batch's budget, tokens", job.memory.budget.tokens],
        ["longest roll-out, with its prompt", work.longest],
        ["a checkpoint, GiB", _gib(weights + optimizer)],
        ["  without the optimiser's state", _gib(weights)],
        ["the checkpoints that are kept, at most, GiB", _gib(kept * weights + min(kept, 2) * optimizer)],
    ]


def _estimates(job: Job) -> list[list[object]]:
    config, work, state = job.config, job.work, job.memory.weights.state
    rows: list[list[object]] = [
        ["estimates:", ""],
        ["memory for each rank, GiB", _gib(work.peak)],
        ["  weights, gradients and optimiser", _gib(state)],
        ["  activations and buffers", _gib(work.peak - state)],
    ]
    if job.hardware.gpu_bytes is not None:
        seconds = config.num_steps / work.steps * work.slowest_flops / (config.dry_run_gpu_tflops * 1e12)
        rows += [
            ["longest roll-out that fits", job.longest_that_fits],
            ["seconds a step", f"{seconds / config.num_steps:,.2f}"],
            ["hours", f"{seconds / 3600:,.2f}"],
            ["  spent waiting for the busiest GPU", f"{job.waiting:.0%}"],
        ]
    return rows


def _checkpoint_bytes(job: Job) -> tuple[int, int]:
    """The fp32 weights, with any adapters merged; and two moments for each that trains, with any adapters."""
    parameters = dict(job.model.named_parameters())
    weights = sum(weight.numel() for name, weight in parameters.items() if ".lora_" not in name)
    trained = sum(weight.numel() for weight in parameters.values() if weight.requires_grad)
    return 4 * weights, (12 if job.config.lora_rank else 8) * trained


def _warn_past_positions(job: Job) -> None:
    data, limit = job.inputs.train, position_limit(job.model.config)
    if longer := (data.lengths(data.selected) > limit).sum():
        log.warning(
            f"--max-length {job.config.max_length} is past the {limit:,} positions that the backbone was made for "
            f"(max_position_embeddings), and {longer:,} roll-outs are longer"
        )


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f}"
