"""The options of `Trainer`, and the flags that `verifier train` adds to them. Each is declared here, and only here."""

import json
import math
import operator
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from verifier.data.columns import Columns
from verifier.data.example import Truncation
from verifier.data.render.config import FORMAT, FormatConfig
from verifier.data.rows.messages import as_template_kwargs
from verifier.models.attention.kernel_names import KernelName
from verifier.models.io.folders import HIGHER_IS_BETTER, LOWER_IS_BETTER
from verifier.runtime.errors import UserError
from verifier.runtime.flags import (
    BELOW_ONE,
    COUNT,
    FINITE,
    FIXED,
    FORGOTTEN,
    NOT_NEGATIVE,
    NOT_STORED,
    POSITIVE,
    Bounds,
    Decides,
    Flags,
)

TRAINING_DATA, VALIDATION_DATA = Decides("training data"), Decides("validation data")
FROM_DATA = tyro.conf.arg(help_behavior_hint="(default: follows the data)")
"""Unless the flag is given, `run/defaults.py` chooses it. The value here is the one for data of the paper's size."""


@dataclass(frozen=True, kw_only=True)
class TextConfig(FormatConfig):
    """How a roll-out becomes token ids. The checkpoint records its format and its length."""

    system_prompt: Annotated[str | None, FORMAT] = None
    """Put before each prompt that has none."""
    max_length: Annotated[int, FIXED, COUNT] = 16384
    """Tokens in a sequence, the prompt included. A longer roll-out is truncated."""
    truncation: Annotated[Truncation, FIXED] = "end"
    """What a longer roll-out loses: its end, or its middle, in whole turns."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The head, and what is trained."""

    head: Annotated[Literal["mlp", "linear"] | None, FIXED] = None
    """mlp is the paper's. linear is a critic for PPO, regressed on the outcome and saved as a stock token classifier.
    By default the model's own head decides, else mlp."""
    num_labels: Annotated[Literal[1, 3] | None, FIXED] = None
    """3 for incorrect, correct and unfinished; 1 for one probability, which allows fractions as labels.
    By default the model's own head decides, else 3."""
    keep_layers: Annotated[int | None, FIXED, COUNT] = None
    """Use only this many of the lowest layers, and drop the rest: training and scoring get cheaper."""
    freeze_layers: Annotated[int, FIXED, NOT_NEGATIVE] = 0
    """Leave this many of the lowest layers, and the embedding below them, as they are."""
    lora_rank: Annotated[int | None, FIXED, COUNT] = None
    """Train LoRA adapters of this rank and the head, and freeze the rest."""
    use_dora: Annotated[bool, FIXED] = False
    """Use DoRA adapters; of rank 16 unless --lora-rank is given."""
    p_dropout: Annotated[float, BELOW_ONE] = 0.05
    """Dropout before the head."""
    attention_dropout: Annotated[float, BELOW_ONE] = 0.0
    """Dropout on attention weights."""


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    """By default, the cross-entropy against the outcome at every token."""

    train_bt_model: Annotated[bool, FIXED] = False
    """Train on pairs of a correct and a failed roll-out, read at their last tokens (Bradley-Terry).
    Data with chosen and rejected turns it on."""
    objective: Annotated[str | None, FIXED] = None
    """A loss of your own, as module:name or path/to/file.py:name."""
    last_token_weight: Annotated[float, FIXED, FROM_DATA, NOT_NEGATIVE] = 0.0
    """Add this much of the outcome's loss at a roll-out's last token, which is where it is scored."""
    prompt_value: Annotated[bool, FIXED] = False
    """Also train the value of a prompt, before any token of a reply: for choosing prompts, or for a PPO critic."""
    lm_loss_weight: Annotated[float, FIXED, NOT_NEGATIVE] = 0.0
    """Add this much of a next-token loss on the roll-outs' tokens."""
    lm_head_path: str | None = None
    """For that loss, the language model to take the output layer from, where a value model has lost it."""


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """AdamW and its schedule."""

    num_steps: Annotated[int, FROM_DATA, COUNT] = 4000
    """Optimiser steps."""
    max_lr: Annotated[float, NOT_NEGATIVE] = 1e-4
    """The peak learning rate. It decays to a tenth."""
    warmup_steps: Annotated[int | None, NOT_NEGATIVE] = None
    """By default a twentieth of the steps."""
    disable_lr_schedule: bool = False
    """Keep the learning rate at its peak throughout."""
    beta1: Annotated[float, BELOW_ONE] = 0.9
    """AdamW's first beta."""
    beta2: Annotated[float, BELOW_ONE] = 0.95
    """AdamW's second beta."""
    weight_decay: Annotated[float, NOT_NEGATIVE] = 0.1
    """On matrices only."""
    grad_norm_clip: Annotated[float, FINITE] = 5.0
    """The largest gradient norm; off at 0 or less."""


@dataclass(frozen=True, kw_only=True)
class ScaleConfig:
    """Memory, speed and several GPUs. These change a result only by rounding."""

    sharding: Literal["ddp", "fsdp"] = "ddp"
    """ddp keeps a whole model on each rank; fsdp splits weights, gradients and moments among them."""
    context_parallel: Annotated[int, COUNT] = 1
    """Split each micro-batch's tokens over this many ranks, for long roll-outs. It must divide the number of ranks."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """What matrix products run in; auto is bf16 where that is faster. Weights and moments are always fp32."""
    compile: bool = False
    """Compile the backbone's layers, once for all lengths."""
    attention_kernel: KernelName = "auto"
    """On a GPU; auto is PyTorch's FlashAttention. The others have not been run on one: try `make gpu-check` first."""
    micro_batch_tokens: Annotated[int | None, COUNT] = None
    """Tree tokens in one pass. By default what fits on a GPU, and 8,192 on a CPU."""
    micro_batch_size: Annotated[int | None, COUNT] = None
    """A cap on the roll-outs in one pass. It can only reduce sharing."""
    gradient_checkpointing: bool = True
    """Recompute as many layers in the backward pass as memory needs."""
    activation_gib: Annotated[float | None, NOT_NEGATIVE] = None
    """Memory for activations; at 0 every layer is recomputed. By default most of what a GPU has left, or 4 on a CPU."""


@dataclass(frozen=True, kw_only=True)
class TrainerConfig(Flags):
    model_path: Annotated[str, Decides("model")] = "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
    """The causal LM to start from, as a folder or a hub name. One that has a value head keeps it."""
    seed: Annotated[int, FIXED, Bounds(at_least=0, below=2**32)] = 1337
    """Sets the data order, the new head and dropout."""
    eval_buckets: tuple[int, ...] = ()
    """Where validation's position buckets start, such as 0 1024 4096. By default they double in width."""

    text: TextConfig = TextConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    scale: Annotated[ScaleConfig, FORGOTTEN] = ScaleConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "seed", operator.index(self.seed))  # From Python it may be numpy's.
        if (variables := self.text.chat_template_kwargs) is not None:  # From Python it may be a dict.
            object.__setattr__(self.text, "chat_template_kwargs", json.dumps(as_template_kwargs(variables)))
        if min(self.eval_buckets, default=0) < 0:
            raise UserError("--eval-buckets must not be negative")
        if self.loss.lm_head_path and not self.loss.lm_loss_weight:
            raise UserError("--lm-head-path needs --lm-loss-weight")
        if self.loss.train_bt_model and self.loss.objective:
            raise UserError("--train-bt-model and --objective each name the loss: give one")
        if self.loss.train_bt_model and self.scale.micro_batch_size == 1:
            raise UserError("pairs need a --micro-batch-size above 1")


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    """Which roll-outs a step draws."""

    num_epochs: Annotated[float | None, POSITIVE] = None
    """Passes over the training set, in place of --num-steps."""
    total_batch_size: Annotated[int, FIXED, FROM_DATA, COUNT] = 128
    """Roll-outs a step, over all ranks."""
    small_group_size: Annotated[int, FIXED, COUNT] = 4
    """Neighbouring roll-outs of a problem that are drawn together, and so share their prefix."""
    balance_labels: Annotated[bool, FIXED, FROM_DATA] = False
    """Draw as many correct as failed roll-outs of each problem, and none of a problem that has one outcome."""
    data_weights: Annotated[tuple[float, ...], FIXED] = ()
    """For each path of --data-path, its fraction of every batch, on any scale. By default they count by their size."""
    data_num_response: Annotated[int | None, COUNT] = None
    """Refuse the data unless each problem has this many roll-outs."""


@dataclass(frozen=True, kw_only=True)
class ValidationConfig:
    """What is validated on, and when."""

    validation_data_path: Annotated[str | None, TRAINING_DATA, VALIDATION_DATA] = None
    """The validation set. By default the data's validation split, else whole problems held out."""
    eval_size: Annotated[int, FROM_DATA, TRAINING_DATA, VALIDATION_DATA] = 128
    """Problems to validate on."""
    eval_every: Annotated[int, FROM_DATA] = 200
    """Steps between validations; off at 0 or less."""
    best_by: Annotated[str, FROM_DATA] = "loss"
    """The validation metric that picks the best checkpoint, such as auroc_within, loss or brier."""


@dataclass(frozen=True, kw_only=True)
class SavingConfig:
    """The run folder and its checkpoints."""

    run_name: Annotated[str, FORGOTTEN] = "verifier"
    """Names the run folder, the tracker's run and the hub repository."""
    output_dir: Annotated[str | None, FORGOTTEN] = None
    """The run folder. By default runs/<run name>, under $SCRATCH where that is set."""
    save_every: Annotated[int, FROM_DATA] = 200
    """Steps between checkpoints; off at 0 or less."""
    max_keep_ckpts: int = 20
    """Keep this many of the newest checkpoints, and the best; all at 0 or less."""
    dataset_name: str | None = None
    """What the model card and trackers call the data."""


@dataclass(frozen=True, kw_only=True)
class ReportingConfig:
    """Where else the run shows. metrics.jsonl is always written."""

    track: bool = False
    """Send the metrics to a tracker too."""
    tracker: Literal["tensorboard", "wandb", "neptune"] = "tensorboard"
    """Which one --track uses."""
    logger_tags: tuple[str, ...] = ()
    """Tags for the tracker's run."""
    push_to_hub: bool = False
    """Upload each checkpoint in the background, to a private repository named after the run."""


@dataclass(frozen=True, kw_only=True)
class PlanningConfig:
    """The hardware that --dry-run plans for."""

    dry_run_ranks: Annotated[int, COUNT] = 1
    """The number of ranks."""
    dry_run_gpu_gib: Annotated[float | None, Bounds(at_least=1)] = None
    """Plan for bf16 on GPUs of this size, and not for this machine."""
    dry_run_gpu_tflops: Annotated[float, Bounds(at_least=1)] = 260.0
    """The TFLOP/s of one GPU, not counting recomputation. The default is an H200's, measured."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig(TrainerConfig):
    """Train a value model on labelled roll-outs. A first run needs only --model-path and --data-path.

    Run the same command again to resume.
    """

    data_path: Annotated[str, TRAINING_DATA] = "VGS-AI/OpenR1-VM"
    """A hub name, a save_to_disk folder, or a file, folder or pattern of files."""
    config: Annotated[Path | None, NOT_STORED] = None
    """A YAML file of flags, or a run's config.json. Flags on the command line win."""
    dry_run: Annotated[bool, NOT_STORED] = False
    """Check the data, and print how it is read and what the run would cost. It needs no GPU and loads no weights."""
    debug: Annotated[bool, FORGOTTEN] = False
    """Let every rank and the libraries log."""
    given: Annotated[frozenset[str], NOT_STORED, tyro.conf.Suppress] = frozenset()
    """The flags that the user gave, or that the run has stored. No default changes those."""

    columns: Annotated[Columns, TRAINING_DATA] = Columns()
    batches: BatchConfig = BatchConfig()
    validation: ValidationConfig = ValidationConfig()
    saving: SavingConfig = SavingConfig()
    reporting: Annotated[ReportingConfig, FORGOTTEN] = ReportingConfig()
    planning: Annotated[PlanningConfig, NOT_STORED] = PlanningConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        validation, weights = self.validation, self.batches.data_weights
        if validation.eval_every > 0 and validation.eval_size < 1:
            raise UserError(f"--eval-size must be at least 1, and is {validation.eval_size}")
        if weights and not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
            raise UserError("--data-weights must be finite, none negative, and one above 0")
        if validation.best_by.removeprefix("val/") not in (choices := LOWER_IS_BETTER + HIGHER_IS_BETTER):
            raise UserError(f"--best-by is one of {', '.join(choices)}, and not {validation.best_by}")
        if not self.dry_run and (self.planning.dry_run_ranks > 1 or self.planning.dry_run_gpu_gib):
            raise UserError("--dry-run-ranks and --dry-run-gpu-gib need --dry-run")

    @classmethod
    def of(cls, **values: Any) -> "TrainConfig":
        return cls().changed(given=frozenset(values), **values)

    def with_defaults(self, **chosen: Any) -> "TrainConfig":
        return self.changed(**{name: value for name, value in chosen.items() if name not in self.given})

    @property
    def settings(self) -> dict[str, Any]:
        """What a run records of its flags, as JSON holds it."""
        left_out = self.marked(NOT_STORED)
        return json.loads(json.dumps({name: value for name, value in self.flat.items() if name not in left_out}))

    @property
    def run_folder(self) -> Path:
        if self.saving.output_dir:
            return Path(self.saving.output_dir).expanduser()
        return Path(os.environ.get("SCRATCH", ""), "runs", self.saving.run_name)

    def is_due(self, every: int, step: int) -> bool:
        return every > 0 and (step % every == 0 or step == self.optimizer.num_steps)
