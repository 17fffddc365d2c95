"""Token sequences to scores, in prefix trees of a bounded size."""

import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verifier.data.batching.packing import common_prefix, pack, prefix_order
from verifier.data.example import Example
from verifier.inference.base import Score
from verifier.inference.config import Precision, ScorerConfig
from verifier.inference.encoder import Encoder
from verifier.inference.prefix_cache import PrefixCache
from verifier.models.attention.kernel_names import KernelName
from verifier.models.backbone import default_length
from verifier.models.exactness import check_length
from verifier.models.io.folders import find_model, hold_checkpoint, validation_of, weights_fingerprint
from verifier.models.io.formats import load_format
from verifier.models.io.storage import load_model, record_of
from verifier.models.tree import Tree
from verifier.models.value_model import ValueModel
from verifier.models.values import log_odds, tempered
from verifier.runtime.console import log
from verifier.runtime.errors import RunError, UserError
from verifier.runtime.hardware import is_gpu
from verifier.runtime.ranks import Ranks

_KEYS_A_TOKEN = 32
"""A GPU's kernel is given each sequence's keys in full. A pass may have this many for each token of its budget."""


class Engine:
    def __init__(
        self,
        model: ValueModel,
        device: torch.device,
        micro_batch_tokens: int | None = None,
        cache_gib: float = 0,
        temperature: float = 1,
        weights: str | None = None,
        folder: Path | None = None,
    ) -> None:
        """`weights` is the fingerprint of the `folder` that the model was loaded from, if there is one."""
        self.model, self.device, self.temperature, self.weights = model, device, temperature, weights
        self.folder = folder
        self.micro_batch_tokens = micro_batch_tokens or (65536 if is_gpu(device) else 4096)
        self._max_keys = _KEYS_A_TOKEN * self.micro_batch_tokens if is_gpu(device) else math.inf
        self.cache = (
            PrefixCache(model, device, int(cache_gib * 2**30)) if cache_gib and model.backbone.cache_shape else None
        )
        self._loaded_in = self._cached_in = os.getpid()
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork may inherit one that is held

    def run(self, items: Sequence[Example | None], token_values: bool = False) -> list[Score | None]:
        present = [item for item in items if item]
        scores: dict[int, Score] = {}
        for members in micro_batches([item.ids for item in present], self.micro_batch_tokens, self._max_keys):
            # One pass at a time keeps memory within the budget.
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if os.getpid() != self._loaded_in:
                    self._adapt_to_fork()
                scores.update(zip(members, self._run_fitting([present[i] for i in members], token_values), strict=True))
        in_order = (scores[i] for i in range(len(present)))
        return [next(in_order) if item else None for item in items]

    def _adapt_to_fork(self) -> None:
        if self.device.type != "cpu":
            raise RunError("a model on a GPU cannot run in a forked process: start it with 'spawn', or use a Client")
        torch.set_num_threads(1)  # OpenMP would wait for ever for the parent's threads.
        if self.cache and self._cached_in != os.getpid():
            self.cache.clear()  # The parent may have been halfway through changing it.
            self._cached_in = os.getpid()

    def _run_fitting(self, items: list[Example], token_values: bool) -> list[Score]:
        try:
            return self._run_tree(items, token_values)
        except torch.OutOfMemoryError:
            if len(items) == 1 and not (self.cache and self.cache.size):
                raise RunError(f"one sequence of {len(items[0].ids)} tokens does not fit in memory") from None
        if self.cache and self.cache.size:
            self.cache.clear()
            return self._run_fitting(items, token_values)
        half = len(items) // 2  # Out here, the failed pass's tensors have been let go.
        return self._run_fitting(items[:half], token_values) + self._run_fitting(items[half:], token_values)

    @torch.inference_mode()
    def _run_tree(self, items: list[Example], token_values: bool) -> list[Score]:
        packed = pack([item.ids for item in items], self.model.backbone.shares)
        wanted = [_positions_read(item, token_values) for item in items]
        reads = [path[positions] for positions, path in zip(wanted, packed.paths, strict=True)]
        if self.cache:
            logits = self.cache.logits(packed, np.concatenate(reads))
        else:
            tree = Tree(packed.tokens, packed.positions, packed.ends, self.device)
            logits = self.model(tree, np.concatenate(reads))
        logits = self.model.as_logits(logits.cpu()).double()  # In fp32, confident values would all round to 1.
        if not logits.isfinite().all():
            raise RunError("the model gave a non-finite value; --precision fp32 may help")
        return _as_scores(items, wanted, tempered(logits, self.temperature), token_values)


def load_engine(
    name: str | Path, config: ScorerConfig, device: torch.device, cache_gib: float = 0
) -> tuple[Encoder, Engine]:
    with hold_checkpoint(name) as held:
        return _load(find_model(held), config, device, cache_gib)


def load_on_every_rank(name: str, config: ScorerConfig, ranks: Ranks, cache_gib: float = 0) -> tuple[Encoder, Engine]:
    """Rank 0 chooses the checkpoint, as a live run's best may change from one moment to the next."""
    with ExitStack() as stack:
        held = ranks.on_first(lambda: stack.enter_context(hold_checkpoint(name)))
        log.info("Loading %s", held)
        return ranks.first_then_rest(lambda: load_engine(held, config, ranks.device, cache_gib))


def _load(folder: Path, config: ScorerConfig, device: torch.device, cache_gib: float) -> tuple[Encoder, Engine]:
    temperature = validation_of(folder).get("val/temperature") if config.calibrated else 1
    if not temperature:
        raise UserError(
            f"{folder} has no temperature to calibrate with. One is fitted at each step that is both saved and "
            "evaluated, unless the model is trained on pairs, or the validation data has one outcome or is too easy."
        )
    record = record_of(folder)
    max_length = config.max_length or record.max_length
    model, weights = load_model(folder, max_length=max_length), weights_fingerprint(folder)
    if not max_length or (not config.max_length and config.overlong == "refuse"):
        # Stopping a job is worse than a warning, so only what is also past the usual limit is refused.
        max_length = max(max_length or 0, default_length(model.config))
    check_length(model.config, max_length)
    prompt_format = load_format(folder, config)
    pad = getattr(model.config, "pad_token_id", None) if model.head_design.kind == "linear" else None
    truncation = config.truncation or "middle"
    encoder = Encoder(prompt_format, record, model.config.vocab_size, max_length, config.overlong, truncation, pad)
    model = for_inference(model, config.precision, device, config.attention_kernel)
    return encoder, Engine(model, device, config.micro_batch_tokens, cache_gib, temperature, weights, folder)


def for_inference(
    model: ValueModel, precision: Precision, device: torch.device, attention_kernel: KernelName = "auto"
) -> ValueModel:
    model.set_precision("fp32" if precision == "auto" and device.type == "cpu" else precision, device, attention_kernel)
    return model.freeze().to(device)


def micro_batches(sequences: Sequence[np.ndarray], budget: int, max_keys: float = math.inf) -> Iterator[list[int]]:
    """Indices of sequences whose tree has at most `budget` tokens, or of one that is longer by itself."""
    order = prefix_order(sequences)
    while order:
        count, _ = first_micro_batch((sequences[i] for i in order), budget, max_keys)
        yield order[:count]
        del order[:count]


def first_micro_batch(sequences: Iterable[np.ndarray], budget: int, max_keys: float = math.inf) -> tuple[int, int]:
    """How many of the leading sequences make one micro-batch, and at most how many tokens their tree has."""
    count, size, keys, previous = 0, 0, 0, np.empty(0, np.int64)
    for sequence in sequences:
        shared = common_prefix(previous, sequence)
        keys += len(sequence) - (shared if shared == len(previous) else 0)
        full = size + len(sequence) - shared > budget or keys > max_keys
        # From half full on, a batch ends where little is shared, so that it need not end inside a group.
        if count and (full or (size > budget / 2 and shared < len(sequence) / 4)):
            break
        count, size, previous = count + 1, size + len(sequence) - shared, sequence
    return count, size


def _positions_read(item: Example, token_values: bool) -> np.ndarray:
    """In order, each once. The last layer runs only at these."""
    if token_values:
        return np.arange(item.start, len(item.ids))
    value, steps, turns = item.reads
    marked = {position for position in (*(steps or ()), *(turns or ())) if position is not None}
    return np.array(sorted({value % len(item.ids), *marked}))


def _as_scores(items: list[Example], wanted: list[np.ndarray], logits: Tensor, token_values: bool) -> list[Score]:
    """`logits` has a row for each of the `wanted` positions, item after item."""
    values = log_odds(logits).sigmoid().numpy()
    classes = (torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits).softmax(1).numpy()
    stops = np.cumsum([len(positions) for positions in wanted])[:-1]
    rows = zip(items, wanted, np.split(values, stops), np.split(classes, stops), strict=True)
    return [_as_score(*row, token_values) for row in rows]


def _as_score(
    item: Example, positions: np.ndarray, values: np.ndarray, classes: np.ndarray, token_values: bool
) -> Score:
    def at(marks: list[int | None] | None) -> list[Any] | None:
        return marks and [None if mark is None else values[positions.searchsorted(mark)].item() for mark in marks]

    row = positions.searchsorted(item.reads.value % len(item.ids))
    steps = item.reads.steps
    return Score(
        value=values[row].item(),
        probabilities=tuple(classes[row].tolist()),
        truncated=item.truncated,
        token_values=values.tolist() if token_values else None,
        offsets=None if item.offsets is None else [(start, stop) for start, stop in item.offsets.tolist()],
        step_values=at(steps and steps[: len(steps) - item.dropped_spans[1]]),
        turn_values=at(item.reads.turns),
    )
