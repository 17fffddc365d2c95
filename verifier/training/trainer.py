"""The model with its optimiser: one step of learning, and the tensors that a checkpoint must hold."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from verifier.data.load_balance import Budget
from verifier.models.value_model import ValueModel
from verifier.models.values import bradley_terry_losses, outcome_losses
from verifier.runtime.console import log
from verifier.runtime.errors import RunError, UserError
from verifier.runtime.ranks import Ranks
from verifier.training.collate import MicroBatch
from verifier.training.config import TrainConfig
from verifier.training.lora import add_adapters, merged
from verifier.training.memory import default_micro_batch_tokens, estimate_memory
from verifier.training.parallel import accumulating, distribute, full_tensor
from verifier.training.schedule import learning_rate

MAX_SKIPPED_IN_A_ROW = 5


@dataclass(frozen=True)
class StepResult:
    """Over all ranks."""

    loss: float
    lm_loss: float
    norm: float
    rate: float
    tokens: int
    unshared_tokens: int

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss + self.lm_loss + self.norm)


class Learner:
    def __init__(self, model: ValueModel, config: TrainConfig, ranks: Ranks) -> None:
        self.model, self.config, self.ranks = model, config, ranks
        if config.lora_rank:
            add_adapters(model, config.lora_rank, config.use_dora)
        if config.freeze_layers:
            _freeze_lowest(model, config.freeze_layers)
        model.set_precision(config.precision, ranks.device)
        self.memory = estimate_memory(model, config, ranks)
        tokens = config.micro_batch_tokens or default_micro_batch_tokens(self.memory, config, ranks.device)
        self.budget = Budget(tokens, config.micro_batch_size, model.pair_cost)
        if config.compile:
            model.compile_layers()
        if config.gradient_checkpointing:
            model.checkpoint_layers()
        self.module = distribute(model.train(), config, ranks)
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        groups = [
            {"params": [p for p in self.trained.values() if p.ndim >= 2], "weight_decay": config.weight_decay},
            {"params": [p for p in self.trained.values() if p.ndim < 2], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(config.beta1, config.beta2), eps=1e-6, fused=True)
        self.updates = self.skipped_in_a_row = 0

    def step(self, step: int, batches: list[MicroBatch]) -> StepResult:
        try:
            losses = self.accumulate(step, batches)
        except torch.OutOfMemoryError:
            raise RunError(
                f"step {step} ran out of memory. Run again with --micro-batch-tokens below {self.budget.tokens}, "
                "or with --activation-gib 0."
            ) from None
        gradients = [p.grad for p in self.trained.values() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        if self.config.grad_norm_clip > 0:
            torch.nn.utils.clip_grads_with_norm_(self.trained.values(), self.config.grad_norm_clip, norm)

        counts = np.sum([(len(b.tree), b.unshared_tokens) for b in batches if len(b.roll_outs)] or [(0, 0)], axis=0)
        sums = self.ranks.sum(torch.cat([losses.double(), batches[0].tree.to_device(counts)]))
        loss, lm_loss, tokens, unshared = sums.tolist()  # The step's one wait for the device.
        result = StepResult(
            loss, lm_loss, float(full_tensor(norm)), learning_rate(step, self.config), int(tokens), int(unshared)
        )
        if result.finite:
            for group in self.optimizer.param_groups:
                group["lr"] = result.rate
            self.optimizer.step()
            self.updates, self.skipped_in_a_row = self.updates + 1, 0
        else:
            self._skip(step)
        self.optimizer.zero_grad()
        return result

    def accumulate(self, step: int, batches: list[MicroBatch]) -> Tensor:
        """Leave the step's gradient on every rank, and return this rank's part of its outcome and next-token loss."""
        head_seed, own_seed = (_mix(self.config.seed, step, stream) for stream in (0, 1 + self.ranks.rank))
        torch.manual_seed(own_seed)  # No generator's state needs saving.
        total = torch.zeros(2, device=self.ranks.device)
        for batch in batches:
            self.model.kept = self.memory.to_keep(batch.tree)
            with accumulating(self.module, last=batch is batches[-1]):
                output = self.module(batch.tree, batch.read, self.config.p_dropout, head_seed, batch.next_tokens)
                losses = torch.stack([self._outcome_loss(output.logits, batch), output.next_token_loss])
                losses = losses / self.config.total_batch_size
                loss = losses[0] + self.config.lm_loss_weight * losses[1]
                (loss * self.ranks.size).backward()  # The ranks average, and the sum is wanted.
            total += losses.detach()
        return total

    def weights(self) -> dict[str, Tensor]:
        """On rank 0 the whole model, on the CPU, as a model folder holds it. Every rank must call it."""
        gathered = ((name, full_tensor(weight)) for name, weight in self.model.state_dict().items())
        return merged({name: weight.cpu() for name, weight in gathered if self.ranks.first})

    def resume_tensors(self) -> dict[str, Tensor]:
        """The live tensors that resuming needs beside the model folder: save them, or load into them."""
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.trained.items():
            state = self.optimizer.state[parameter]
            if not state:
                state["step"] = torch.tensor(float(self.updates), device=self.ranks.device)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
            tensors |= {f"{name}.{moment}": state[moment] for moment in ("exp_avg", "exp_avg_sq")}
            if self.config.lora_rank:  # The model folder has them merged.
                tensors[name] = parameter.detach()
        return tensors

    def _outcome_loss(self, logits: Tensor, batch: MicroBatch) -> Tensor:
        weights = batch.tree.to_device(batch.weights)
        if self.config.train_bt_model:
            return (bradley_terry_losses(logits) * weights.view(-1, 2).sum(1)).sum()
        return (outcome_losses(logits, batch.tree.to_device(batch.labels)) * weights).sum()

    def _skip(self, step: int) -> None:
        self.skipped_in_a_row += 1
        log.warning("step %d has a non-finite loss or gradient, so it makes no update", step)
        if self.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, self.config.num_steps):
            raise RunError(
                f"the loss or the gradient was non-finite for {self.skipped_in_a_row} steps in a row. "
                "Run again with a lower --max-lr, or with --precision fp32."
            )


def _freeze_lowest(model: ValueModel, count: int) -> None:
    if count > len(model.layers):
        raise UserError(f"--freeze-layers is {count}, and the backbone has {len(model.layers)}")
    embeddings = [module for module in model.model.modules() if isinstance(module, nn.Embedding)]
    for module in [*embeddings, *model.layers[:count]]:
        module.requires_grad_(False)


def _mix(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
