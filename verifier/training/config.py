"""The options of `Trainer`, and the flags that `verifier train` adds to them."""

import json
import math
import operator
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

from verifier.data.columns import Columns
from verifier.data.example import Truncation
from verifier.data.rows.messages import as_template_kwargs
from verifier.models.attention.kernel_names import KernelName, check_kernel_name
from verifier.models.io.folders import HIGHER_IS_BETTER, LOWER_IS_BETTER
from verifier.runtime.errors import UserError, check_at_least, flag
from verifier.training.config_file import with_config_file


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    model_path: str = "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
    """The causal LM to start from, as a folder or a hub name. One that has a value head keeps it."""
    tokenizer_path: str | None = None
    """The tokenizer, where the model's folder has none."""
    system_prompt: str | None = None
    """Put before each prompt that has none. The checkpoint records it."""
    prompt_suffix: str | None = None
    """Added to each prompt's last user message, unless the prompt is rendered or ids. The checkpoint records it."""
    chat_template: str | None = None
    """A Jinja file in place of the model's chat template, or chatml for one that writes tool calls and reasoning.
    The checkpoint records it."""
    chat_template_kwargs: str | None = None
    """The chat template's variables as JSON, such as '{"enable_thinking": false}'. The checkpoint records it."""
    max_length: int = 16384
    """Tokens in a sequence, the prompt included. A longer roll-out is truncated."""
    truncation: Truncation = "end"
    """What a longer roll-out loses: its end, or its middle, in whole turns. The checkpoint records it."""
    seed: int = 1337
    """Sets the data order, the new head and dropout."""

    head: Literal["mlp", "linear"] | None = None
    """mlp is the paper's. linear is a critic for PPO, regressed on the outcome and saved as a stock token classifier.
    By default the model's own head decides, else mlp."""
    num_labels: Literal[1, 3] | None = None
    """3 for incorrect, correct and unfinished; 1 for one probability, which allows fractions as labels.
    By default the model's own head decides, else 3."""
    train_bt_model: bool = False
    """Train on pairs of a correct and a failed roll-out, read at their last tokens (Bradley-Terry)."""
    objective: str | None = None
    """A loss of your own, as module:name or path/to/file.py:name."""
    prompt_value: bool = False
    """Also train the value of a prompt, before any token of a reply: for choosing prompts, or for a PPO critic."""
    lm_loss_weight: float = 0.0
    """Add this much of a next-token loss on the roll-outs' tokens."""
    lm_head_path: str | None = None
    """For that loss, the language model to take the output layer from, where a value model has lost it."""
    p_dropout: float = 0.05
    """Dropout before the head."""
    attention_dropout: float = 0.0
    """Dropout on attention weights."""
    keep_layers: int | None = None
    """Use only this many of the lowest layers, and drop the rest: training and scoring get cheaper."""
    freeze_layers: int = 0
    """Leave this many of the lowest layers, and the embedding below them, as they are."""
    lora_rank: int | None = None
    """Train LoRA adapters of this rank and the head, and freeze the rest."""
    use_dora: bool = False
    """Use DoRA adapters; of rank 16 unless --lora-rank is given."""

    num_steps: int = 4000
    """Optimiser steps."""
    max_lr: float = 1e-4
    """The peak learning rate. It decays to a tenth."""
    warmup_steps: int | None = None
    """By default a twentieth of the steps."""
    disable_lr_schedule: bool = False
    """Keep the learning rate at its peak throughout."""
    beta1: float = 0.9
    """AdamW's first beta."""
    beta2: float = 0.95
    """AdamW's second beta."""
    weight_decay: float = 0.1
    """On matrices only."""
    grad_norm_clip: float = 5.0
    """The largest gradient norm; off at 0 or less."""

    micro_batch_tokens: int | None = None
    """Tree tokens in one pass. By default what fits on a GPU, and 8,192 on a CPU. It never changes the result."""
    micro_batch_size: int | None = None
    """A cap on the roll-outs in one pass. It can only reduce sharing."""
    gradient_checkpointing: bool = True
    """Recompute as many layers in the backward pass as memory needs."""
    activation_gib: float | None = None
    """Memory for activations; at 0 every layer is recomputed. By default most of what a GPU has left, or 4 on a CPU."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """What matrix products run in; auto is bf16 where that is faster. Weights and moments are always fp32."""
    attention_kernel: KernelName = "auto"
    """On a GPU; auto is PyTorch's FlashAttention. The others have not been run on one: try `make gpu-check` first."""
    compile: bool = False
    """Compile the backbone's layers, once for all lengths."""
    sharding: Literal["ddp", "fsdp"] = "ddp"
    """ddp keeps a whole model on each rank; fsdp splits weights, gradients and moments among them."""
    context_parallel: int = 1
    """Split each micro-batch's tokens over this many ranks, for long roll-outs. It must divide the number of ranks."""
    eval_buckets: tuple[int, ...] = ()
    """Where position buckets start, such as 0 1024 4096. By default they double in width."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", operator.index(self.seed))  # From Python it may be numpy's.
        if self.chat_template_kwargs is not None:  # From Python it may be a dict.
            object.__setattr__(self, "chat_template_kwargs", json.dumps(as_template_kwargs(self.chat_template_kwargs)))
        check_at_least(self, 1, "num_steps", "max_length", "micro_batch_tokens", "micro_batch_size", "lora_rank")
        check_at_least(self, 1, "context_parallel", "keep_layers")
        check_at_least(self, 0, "max_lr", "weight_decay", "warmup_steps", "activation_gib")
        check_at_least(self, 0, "lm_loss_weight", "freeze_layers")
        for name in ("p_dropout", "attention_dropout", "beta1", "beta2"):
            if not 0 <= getattr(self, name) < 1:
                raise UserError(f"{flag(name)} must be at least 0 and below 1")
        if not 0 <= self.seed < 2**32:
            raise UserError("--seed must be from 0 to 4294967295")
        if not math.isfinite(self.grad_norm_clip):
            raise UserError("--grad-norm-clip must be finite; 0 turns it off")
        if min(self.eval_buckets, default=0) < 0:
            raise UserError("--eval-buckets must not be negative")
        check_kernel_name(self.attention_kernel)
        if self.truncation not in ("end", "middle"):
            raise UserError("truncation is end or middle")
        if self.head not in (None, "mlp", "linear"):
            raise UserError("head is mlp or linear")
        if self.lm_head_path and not self.lm_loss_weight:
            raise UserError("--lm-head-path needs --lm-loss-weight")
        if self.train_bt_model and self.objective:
            raise UserError("--train-bt-model and --objective each name the loss: give one")
        if self.train_bt_model and self.micro_batch_size == 1:
            raise UserError("pairs need a --micro-batch-size above 1")
        if self.num_labels not in (None, 1, 3) or self.precision not in ("auto", "fp32", "bf16"):
            raise UserError("num_labels is 1 or 3, and precision is auto, fp32 or bf16")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(TrainerConfig, Columns):
    """Train a value model on labelled roll-outs. Run the same command again to resume."""

    data_path: str = "VGS-AI/OpenR1-VM"
    """A hub name, a save_to_disk folder, or a file, folder or pattern of files."""
    data_weights: tuple[float, ...] = ()
    """For each path of --data-path, its fraction of every batch, on any scale. By default they count by their size."""
    validation_data_path: str | None = None
    """The validation set. By default the data's validation split, else whole problems held out."""
    dataset_name: str | None = None
    """What trackers and the model card call the data."""
    data_num_response: int | None = None
    """Refuse the data unless each problem has this many roll-outs."""
    num_epochs: float | None = None
    """Passes over the training set, in place of --num-steps."""
    total_batch_size: int = 128
    """Roll-outs a step, over all ranks."""
    small_group_size: int = 4
    """Neighbouring roll-outs of a problem that are drawn together, and so share their prefix."""
    balance_labels: bool = False
    """Draw as many correct as failed roll-outs of each problem, and none of a problem that has one outcome."""

    run_name: str = "verifier"
    """Names the run folder, the tracker's run and the hub repository."""
    output_dir: str | None = None
    """The run folder. By default runs/<run name>, under $SCRATCH where that is set."""
    eval_size: int = 128
    """Problems to evaluate on."""
    eval_every: int = 200
    """Steps between evaluations; off at 0 or less."""
    save_every: int = 200
    """Steps between checkpoints; off at 0 or less."""
    max_keep_ckpts: int = 20
    """Keep this many of the newest checkpoints, and the best; all at 0 or less."""
    best_by: str = "loss"
    """The validation metric that picks the best checkpoint, such as loss, auroc_within or brier."""
    track: bool = False
    """Send the metrics to a tracker too. metrics.jsonl is always written."""
    tracker: Literal["tensorboard", "wandb", "neptune"] = "tensorboard"
    """Which one --track uses."""
    logger_tags: tuple[str, ...] = ()
    """Tags for the tracker's run."""
    push_to_hub: bool = False
    """Upload each checkpoint in the background, to a private repository named after the run."""
    debug: bool = False
    """Let every rank and the libraries log."""

    config: Path | None = None
    """A YAML file of flags, or a run's config.json. Flags on the command line win."""
    dry_run: bool = False
    """Check the data, and print how it is read and what the run would cost. It needs no GPU and loads no weights."""
    dry_run_ranks: int = 1
    """The number of ranks that --dry-run plans for."""
    dry_run_gpu_gib: float | None = None
    """Let --dry-run plan for bf16 on GPUs of this size, and not for this machine."""
    dry_run_gpu_tflops: float = 260.0
    """The TFLOP/s of one GPU, not counting recomputation, for --dry-run's hours. The default is an H200's, measured."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least(self, 1, "total_batch_size", "small_group_size", "data_num_response")
        check_at_least(self, 1, "dry_run_ranks", "dry_run_gpu_gib", "dry_run_gpu_tflops")
        if self.eval_every > 0:
            check_at_least(self, 1, "eval_size")
        if self.data_weights and not (min(self.data_weights) >= 0 and 0 < sum(self.data_weights) < math.inf):
            raise UserError("--data-weights must be finite, none negative, and one above 0")
        if self.balance_labels and self.total_batch_size % 2:
            raise UserError("--balance-labels needs an even --total-batch-size")
        if self.balance_labels and self.prompt_value:
            raise UserError("--prompt-value learns each problem's pass rate, which --balance-labels hides: give one")
        if self.num_epochs is not None and not 0 < self.num_epochs < math.inf:
            raise UserError("--num-epochs must be above 0")
        if self.best_by.removeprefix("val/") not in (choices := LOWER_IS_BETTER + HIGHER_IS_BETTER):
            raise UserError(f"--best-by is one of {', '.join(choices)}, and not {self.best_by}")
        if not self.dry_run and (self.dry_run_ranks > 1 or self.dry_run_gpu_gib):
            raise UserError("--dry-run-ranks and --dry-run-gpu-gib need --dry-run")

    @classmethod
    def expand(cls, args: list[str]) -> list[str]:
        return with_config_file(args, {field.name: field.default for field in fields(cls)})

    @property
    def settings(self) -> dict[str, Any]:
        """What a run records of its flags, as JSON holds it."""
        kept = {name: value for name, value in asdict(self).items() if not name.startswith(("config", "dry_run"))}
        return json.loads(json.dumps(kept))

    @property
    def run_folder(self) -> Path:
        if self.output_dir:
            return Path(self.output_dir).expanduser()
        return Path(os.environ.get("SCRATCH", ""), "runs", self.run_name)

    def is_due(self, every: int, step: int) -> bool:
        return every > 0 and (step % every == 0 or step == self.num_steps)
