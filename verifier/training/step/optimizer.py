"""AdamW with clipping, which makes no update from a gradient that is not finite."""

import torch
from torch import Tensor, nn

from verifier.runtime.console import log
from verifier.runtime.errors import RunError
from verifier.training.config import TrainerConfig
from verifier.training.step.parallel import full_tensor

MAX_SKIPPED_IN_A_ROW = 5


class Optimizer:
    def __init__(self, parameters: dict[str, nn.Parameter], config: TrainerConfig) -> None:
        self.parameters, self._config, self._adapters = parameters, config.optimizer, bool(config.model.lora_rank)
        groups = [
            {"params": [p for p in parameters.values() if p.ndim >= 2], "weight_decay": self._config.weight_decay},
            {"params": [p for p in parameters.values() if p.ndim < 2], "weight_decay": 0.0},
        ]
        self.adamw = torch.optim.AdamW(groups, betas=(self._config.beta1, self._config.beta2), eps=1e-6, fused=True)
        self.updates = self.skipped_in_a_row = 0

    def clip(self) -> Tensor:
        """Returns the gradient's norm before clipping."""
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])
        if self._config.grad_norm_clip > 0:
            torch.nn.utils.clip_grads_with_norm_(self.parameters.values(), self._config.grad_norm_clip, norm)
        return full_tensor(norm)

    def update(self, learning_rate: float) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = learning_rate
        self.adamw.step()
        self.updates, self.skipped_in_a_row = self.updates + 1, 0

    def skip(self, step: int) -> None:
        self.skipped_in_a_row += 1
        log.warning("step %d has a non-finite loss or gradient, so it makes no update", step)
        if self.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, self._config.num_steps):
            raise RunError(
                f"the loss or the gradient was non-finite for {self.skipped_in_a_row} steps in a row. "
                "Run again with a lower --max-lr, or with --precision fp32."
            )

    def resume_tensors(self) -> dict[str, Tensor]:
        """The live tensors that resuming needs beside the model folder: save them, or load into them."""
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            state = self.adamw.state[parameter]
            if not state:
                state["step"] = torch.tensor(float(self.updates), device=parameter.device)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
            tensors |= {f"{name}.{moment}": state[moment] for moment in ("exp_avg", "exp_avg_sq")}
            if self._adapters:  # The model folder has them merged.
                tensors[name] = parameter.detach()
        return tensors
