"""A policy in this process, through transformers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor

from verifier.data.render.prompt_format import PromptFormat
from verifier.generation.config import GenerationConfig
from verifier.generation.policies.base import Continuation, Request, stop_ids, until_stop
from verifier.models.io.folders import weights_fingerprint
from verifier.models.io.storage import check_has_weights, head_of, load_causal_lm
from verifier.runtime.errors import RunError, UserError
from verifier.runtime.hardware import has_flash_kernel

_SHORTLISTS = (128, 4096)
"""How many of a row's likeliest tokens are searched for its nucleus, before the whole vocabulary is sorted."""


class LocalPolicy:
    overlap = 1

    def __init__(
        self, folder: Path, prompt_format: PromptFormat, config: GenerationConfig, device: torch.device
    ) -> None:
        check_has_weights(folder)
        if head_of(folder):
            raise UserError(f"{folder} is a value model, and a policy must be a language model")
        dtype = torch.bfloat16 if has_flash_kernel(device, torch.bfloat16) else torch.float32
        self._model = load_causal_lm(folder, dtype).to(device)
        self._stops = stop_ids(self._model.generation_config.eos_token_id, prompt_format.end_of_turn_id)
        # The model's own penalties and cut-offs would change what is sampled, unseen.
        self._model.generation_config = transformers.GenerationConfig(eos_token_id=self._stops or None, pad_token_id=0)
        self._config, self.identity = config, weights_fingerprint(folder)

    def generate(self, requests: Sequence[Request]) -> list[list[Continuation]]:
        rows = [(request, seed) for request in requests for seed in request.seeds]
        order = sorted(range(len(rows)), key=lambda i: len(rows[i][0].ids))  # so that little is padding
        made: dict[int, Continuation] = {}
        for start in range(0, len(order), self._config.concurrency):
            batch = order[start : start + self._config.concurrency]
            try:
                made.update(zip(batch, self._generate([rows[i] for i in batch]), strict=True))
            except torch.OutOfMemoryError:
                raise RunError("the policy ran out of memory: run again with a lower --concurrency") from None
        in_order = (made[i] for i in range(len(rows)))
        return [[next(in_order) for _ in range(request.n)] for request in requests]

    def close(self) -> None:
        pass

    def _generate(self, rows: list[tuple[Request, int]]) -> list[Continuation]:
        device, width = self._model.device, max(len(request.ids) for request, _ in rows)
        ids = torch.tensor([[-1] * (width - len(request.ids)) + request.ids for request, _ in rows], device=device)
        limits = torch.tensor([request.max_tokens for request, _ in rows], device=device)
        longest = int(limits.max())
        draws = torch.from_numpy(np.stack([np.random.default_rng(seed).random(longest) for _, seed in rows])).to(device)

        def choose(so_far: Tensor, logits: Tensor) -> Tensor:
            tokens = sample(logits, draws[:, so_far.shape[1] - width], self._config.temperature, self._config.top_p)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        output = self._model.generate(
            ids.clamp_min(0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=longest,
            do_sample=False,
            logits_processor=[choose],
            stopping_criteria=[lambda so_far, *_, **__: so_far.shape[1] - width >= limits],
        )
        return [
            until_stop(tokens[: request.max_tokens], self._stops)
            for (request, _), tokens in zip(rows, output[:, width:].tolist(), strict=True)
        ]


def sample(logits: Tensor, draws: Tensor, temperature: float, top_p: float) -> Tensor:
    """For each row, the token at which the cumulative probability passes that row's own uniform draw."""
    if temperature == 0:
        return logits.argmax(1)
    if top_p == 1:
        return _draw((logits.double() / temperature).softmax(1), draws)
    logits = logits.float()
    peaks = logits.amax(1, keepdim=True)
    totals = (logits - peaks).div_(temperature).clamp_min_(-80).exp_().sum(1, keepdim=True)  # Denormals are slow.
    tokens, rows = torch.empty_like(draws, dtype=torch.long), torch.arange(len(logits), device=logits.device)
    for width in (width for width in _SHORTLISTS if width < logits.shape[1]):
        top, ids = (logits if len(rows) == len(logits) else logits[rows]).topk(width)
        descending = ((top.double() - peaks[rows]) / temperature).exp() / totals[rows]
        least = _least_in_nucleus(descending, top_p)
        fits = least[:, 0] > descending[:, -1]  # Otherwise the nucleus, or a tie at its edge, may go on.
        ids, order = ids[fits].sort()
        chosen = _draw((descending * (descending >= least))[fits].gather(1, order), draws[rows[fits]])
        tokens[rows[fits]] = ids.gather(1, chosen[:, None])[:, 0]
        if not len(rows := rows[~fits]):
            return tokens
    probabilities = (logits[rows].double() / temperature).softmax(1)
    least = _least_in_nucleus(probabilities.sort(descending=True).values, top_p)
    tokens[rows] = _draw(probabilities * (probabilities >= least), draws[rows])
    return tokens


def _least_in_nucleus(descending: Tensor, top_p: float) -> Tensor:
    return descending.gather(1, (descending.cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True))


def _draw(probabilities: Tensor, draws: Tensor) -> Tensor:
    cumulative = probabilities.cumsum(1)  # In the order of ids, which rounding cannot change.
    return torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)[:, 0]
