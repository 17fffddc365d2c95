"""A policy in this process, through transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from verifier.data.render.prompt_format import PromptFormat
from verifier.generation.config import GenerationConfig
from verifier.generation.policies.base import Continuation, Request, stop_ids, until_stop
from verifier.models.io.folders import weights_fingerprint
from verifier.models.io.storage import check_has_weights, head_of, load_causal_lm
from verifier.runtime.errors import RunError, UserError
from verifier.runtime.hardware import has_bf16, is_gpu

_SHORTLISTS = (128, 4096)
"""How many of a row's likeliest tokens are searched for its nucleus, before the whole vocabulary is sorted."""
_BF16_FROM_BYTES = 1 << 26
"""On a CPU, weights smaller than this fit in its caches, and bf16 gains nothing."""
_SHRINK_AT = 0.85
"""The batch drops its finished rows once no more than this fraction is left. Each time, the cache is copied."""


class LocalPolicy:
    overlap = 1

    def __init__(
        self, folder: Path, prompt_format: PromptFormat, config: GenerationConfig, device: torch.device
    ) -> None:
        check_has_weights(folder)
        if head_of(folder):
            raise UserError(f"{folder} is a value model, and a policy must be a language model")
        dtype = _choose_dtype(folder, config.precision, device)
        self._model = load_causal_lm(folder, dtype).to(device)
        self._stops = stop_ids(self._model.generation_config.eos_token_id, prompt_format.end_of_turn_id)
        # The model's own penalties and cut-offs would change what is sampled, unseen.
        self._model.generation_config = transformers.GenerationConfig(eos_token_id=self._stops or None, pad_token_id=0)
        self._config, self.identity = config, f"{weights_fingerprint(folder)} {dtype}"
        # From a recurrent layer's state, `generate` goes on wrongly in a padded batch.
        _, cache = self._continue(torch.zeros(1, 1, dtype=torch.long, device=device), {}, max_new_tokens=1)
        kinds = {type(layer) for each in cache.values() for layer in getattr(each, "layers", [None])}
        text_only = self._model.config.get_text_config() is self._model.config  # Others keep rows' positions apart.
        self._can_resume = text_only and bool(kinds) and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}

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
        """A prompt that rows share is read once, and a row that has ended leaves the batch."""
        device, width = self._model.device, max(len(request.ids) for request, _ in rows)
        ids = torch.tensor([[-1] * (width - len(request.ids)) + request.ids for request, _ in rows], device=device)
        limits = torch.tensor([request.max_tokens for request, _ in rows], device=device)
        longest, stops = int(limits.max()), torch.tensor(self._stops, device=device, dtype=torch.long)
        draws = torch.from_numpy(np.stack([np.random.default_rng(seed).random(longest) for _, seed in rows])).to(device)
        active = torch.arange(len(rows), device=device)

        def choose(so_far: Tensor, logits: Tensor) -> Tensor:
            step = so_far.shape[1] - width
            tokens = sample(logits, draws[active, step], self._config.temperature, self._config.top_p)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        def have_ended(so_far: Tensor) -> Tensor:
            return torch.isin(so_far[:, width:], stops).any(1) | (so_far.shape[1] - width >= limits[active])

        def should_pause(so_far: Tensor, *_: Any, **__: Any) -> Tensor:
            ended = have_ended(so_far)
            return ended | ((~ended).float().mean() <= _SHRINK_AT) if self._can_resume else ended

        cache: dict[str, Any] = {}
        prompts, copies = ids[:, :-1].unique(dim=0, return_inverse=True) if width > 1 else (ids, active)
        if self._can_resume and len(prompts) < len(rows) and (prompts[:, -1] >= 0).all():
            cache = _select_rows(self._continue(prompts, {}, max_new_tokens=1)[1], copies)
        made: dict[int, list[int]] = {}
        while len(active):
            room = longest + width - ids.shape[1]
            ids, cache = self._continue(
                ids, cache, max_new_tokens=room, logits_processor=[choose], stopping_criteria=[should_pause]
            )
            ended = have_ended(ids)
            made.update(zip(active[ended].tolist(), ids[ended, width:].tolist(), strict=True))
            ids, active, cache = ids[~ended], active[~ended], _select_rows(cache, (~ended).nonzero()[:, 0])
        return [until_stop(made[i][: request.max_tokens], self._stops) for i, (request, _) in enumerate(rows)]

    def _continue(self, ids: Tensor, cache: dict[str, Any], **options: Any) -> tuple[Tensor, dict[str, Any]]:
        """`ids` are padded on the left with -1. The cache covers all but the last, under transformers' name for it."""
        options |= {"attention_mask": (ids >= 0).long(), "do_sample": False, "return_dict_in_generate": True}
        output = dict(self._model.generate(ids.clamp_min(0), **options, **cache))
        return torch.cat([ids, output.pop("sequences")[:, ids.shape[1] :]], 1), output


def _select_rows(cache: dict[str, Any], rows: Tensor) -> dict[str, Any]:
    for layers in cache.values() if len(rows) else ():
        layers.reorder_cache(rows)
    return cache


def _choose_dtype(folder: Path, precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        is_large = sum(file.stat().st_size for file in folder.glob("*.safetensors")) >= _BF16_FROM_BYTES
        precision = "bf16" if has_bf16(device) and (is_gpu(device) or is_large) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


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
