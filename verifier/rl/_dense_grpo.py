"""GRPO with credit for each token, from the verifier as a frozen critic."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from trl import GRPOTrainer

from verifier.data.references import as_reference, reference_in
from verifier.rl._reward import Verifier, all_scored, connect
from verifier.rl._trl_trainer import weight_of
from verifier.rl.trl import VerifierReward
from verifier.runtime.errors import UserError

MIN_SCALE = 0.1
"""Advantages are never divided by less, so that noise in nearly equal values stays small."""


def generalized_advantages(values: list[float], start: float, gae_lambda: float) -> np.ndarray:
    """GAE with no discount. A token's TD error is how far it moves the value."""
    advantages = np.diff([start, *values])
    for t in reversed(range(len(values) - 1)):
        advantages[t] += gae_lambda * advantages[t + 1]
    return advantages


class DenseGRPOTrainer(GRPOTrainer):
    """A token's advantage is (1 - `dense_weight`) of its group's outcome advantage and `dense_weight` of its own."""

    verifier_reward: VerifierReward | None = None
    """It makes itself known when it is called, as a wrapper may hide it among the reward functions."""

    def __init__(
        self, *args: Any, verifier: Verifier, dense_weight: float = 0.5, gae_lambda: float = 0.95, **kwargs: Any
    ) -> None:
        if not (0 <= dense_weight <= 1 and 0 <= gae_lambda <= 1):
            raise UserError("dense_weight and gae_lambda must be from 0 to 1")
        super().__init__(*args, **kwargs)
        if getattr(self.args, "use_liger_kernel", False):
            raise UserError("the Liger loss takes one advantage a roll-out: turn off use_liger_kernel")
        self._critic, self._dense_weight, self._gae_lambda = connect(verifier), dense_weight, gae_lambda
        self._critic.check_tokenizer(self.processing_class)
        self._reference_key = self._critic.reference_key()

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        if self.model.training:
            outcome, weight = batch["advantages"][:, None], self._dense_weight
            dense = weight_of(self.verifier_reward, self) * self._token_advantages(batch, inputs).to(outcome)
            batch["advantages"] = (1 - weight) * outcome + weight * dense
        return batch

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        batch = super()._prepare_inputs(generation_batch)
        if batch["advantages"].ndim == 2:  # TRL trims each micro-batch's padding from all but the advantages.
            batch["advantages"] = batch["advantages"][:, : batch["completion_ids"].shape[1]]
        return batch

    def _token_advantages(self, batch: dict[str, Any], inputs: Sequence[Any] = ()) -> torch.Tensor:
        """`inputs` has the data set's row for each roll-out."""
        prompts, completions = (
            [ids[mask.bool()].tolist() for ids, mask in zip(batch[f"{part}_ids"], batch[f"{part}_mask"], strict=True)]
            for part in ("prompt", "completion")
        )
        rows = [row for row, ids in enumerate(completions) if ids]  # TRL can mask a whole completion.
        key = self._reference_key
        references = {row: as_reference(reference_in(inputs[row], key)) if key else None for row in rows}
        scored = self._critic.token_values(
            [prompts[row] for row in rows], [completions[row] for row in rows], references=list(references.values())
        )
        token_values = dict(zip(rows, all_scored(scored), strict=True))
        # The model is not trained on prompts, so a prompt's value is the mean after its replies' first tokens.
        firsts = defaultdict(list)
        for row, values in token_values.items():
            firsts[references[row], *prompts[row]].append(values[0])
        advantages = np.zeros(batch["completion_ids"].shape)
        corrections = getattr(self.verifier_reward, "corrections", None) or [0.0] * len(completions)
        for row, values in token_values.items():
            start = float(np.mean(firsts[references[row], *prompts[row]]))
            # Lambda would decay the audit's correction, so it is added whole to every token.
            advantages[row, : len(values)] = generalized_advantages(values, start, self._gae_lambda) + corrections[row]
        if self.scale_rewards != "none":
            advantages /= max(MIN_SCALE, self._root_mean_square(advantages, sum(map(len, completions))))
        return torch.from_numpy(advantages)

    def _root_mean_square(self, advantages: np.ndarray, tokens: int) -> float:
        """Over all ranks, since one rank's few audits would dominate its own."""
        sums = torch.tensor([np.square(advantages).sum(), tokens], dtype=torch.float32, device=self.accelerator.device)
        squares, count = self.accelerator.reduce(sums, "sum").tolist()
        return math.sqrt(squares / max(1, count))
