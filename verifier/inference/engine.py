"""Token sequences to scores, in prefix trees of a bounded size."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from verifier.data.batching.packing import common_prefix, pack, prefix_order
from verifier.data.example import Example
from verifier.data.render.encoder import Encoder
from verifier.data.render.prompt_format import RECORD_FILE, PromptFormat
from verifier.data.render.reward_models import Reading
from verifier.inference.base import Score
from verifier.inference.config import Precision, ScorerConfig
from verifier.inference.prefix_cache import PrefixCache
from verifier.models.attention.kernel_names import KernelName
from verifier.models.backbone import default_length
from verifier.models.exactness import check_length
from verifier.models.io.folders import find_model, hold_checkpoint, validation_of, weights_fingerprint
from verifier.models.io.storage import load_model
from verifier.models.tree import Tree
from verifier.models.value_model import ValueModel
from verifier.models.values import log_odds, tempered
from verifier.runtime.console import log, warn_once
from verifier.runtime.errors import RunError, UserError
from verifier.runtime.ranks import Ranks


class Engine:
    def __init__(
        self,
        model: ValueModel,
        device: torch.device,
        micro_batch_tokens: int | None = None,
        cache_gib: float = 0,
        temperature: float = 1,
        weights: str | None = None,
    ) -> None:
        """`weights` is the fingerprint of the folder that the model was loaded from, if there is one."""
        self.model, self.device, self.temperature, self.weights = model, device, temperature, weights
        self.micro_batch_tokens = micro_batch_tokens or (65536 if device.type == "cuda" else 4096)
        self.cache = (
            PrefixCache(model, device, int(cache_gib * 2**30)) if cache_gib and model.backbone.cache_shape else None
        )
        self._loaded_in = self._cached_in = os.getpid()
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork may inherit one that is held

    def run(self, items: Sequence[Example | None], token_values: bool = False) -> list[Score | None]:
        present = [item for item in items if item]
        scores: dict[int, Score] = {}
        for members in micro_batches([item.ids for item in present], self.micro_batch_tokens):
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
        reads = [path[item.start if token_values else -1 :] for item, path in zip(items, packed.paths, strict=True)]
        if self.cache:
            logits = self.cache.logits(packed, np.concatenate(reads))
        else:
            tree = Tree(packed.tokens, packed.positions, packed.ends, self.device)
            logits = self.model(tree, np.concatenate(reads))
        logits = self.model.as_logits(logits.cpu()).double()  # In fp32, confident values would all round to 1.
        return _as_scores(items, tempered(logits, self.temperature), [len(read) for read in reads], token_values)


def default_device() -> torch.device:
    """Under a launcher, this rank's own GPU, which the caller may not have selected yet."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    return torch.device("cuda", index % torch.cuda.device_count())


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
    model, weights = load_model(folder, max_length=config.max_length), weights_fingerprint(folder)
    max_length = config.max_length or default_length(model.config)
    check_length(model.config, max_length)
    tokenizer = find_model(config.tokenizer_path, weights=False) if config.tokenizer_path else None
    prompt_format = PromptFormat.load(folder, tokenizer, None, config.prompt_suffix, config.chat_template_kwargs)
    encoder = Encoder(prompt_format, model.config.vocab_size, max_length, config.overlong, _reading(model, folder))
    model = for_inference(model, config.precision, device, config.attention_kernel)
    return encoder, Engine(model, device, config.micro_batch_tokens, cache_gib, temperature, weights)


def _reading(model: ValueModel, folder: Path) -> Reading | None:
    """One that we exported was trained on our own ids, whatever its layout."""
    trained_at = "tokens" if (folder / RECORD_FILE).exists() else model.head_design.trained_at
    if trained_at == "tokens":
        return None
    if trained_at == "end":
        warn_once(f"{folder} was trained on whole chats, so only its last value means something")
    return Reading(
        trained_at, getattr(model.config, "pad_token_id", None) if model.head_design.kind == "linear" else None
    )


def for_inference(
    model: ValueModel, precision: Precision, device: torch.device, attention_kernel: KernelName = "auto"
) -> ValueModel:
    model.set_precision("fp32" if precision == "auto" and device.type == "cpu" else precision, device, attention_kernel)
    return model.freeze().to(device)


def micro_batches(sequences: Sequence[np.ndarray], budget: int) -> Iterator[list[int]]:
    """Indices of sequences whose tree has at most `budget` tokens, or of one that is longer by itself."""
    order = prefix_order(sequences)
    while order:
        count, _ = first_micro_batch((sequences[i] for i in order), budget)
        yield order[:count]
        del order[:count]


def first_micro_batch(sequences: Iterable[np.ndarray], budget: int) -> tuple[int, int]:
    """How many of the leading sequences make one micro-batch, and at most how many tokens their tree has."""
    count, size, previous = 0, 0, np.empty(0, np.int64)
    for sequence in sequences:
        shared = common_prefix(previous, sequence)
        # From half full on, a batch ends where little is shared, so that it need not end inside a group.
        if count and (size + len(sequence) - shared > budget or (size > budget / 2 and shared < len(sequence) / 4)):
            break
        count, size, previous = count + 1, size + len(sequence) - shared, sequence
    return count, size


def _as_scores(items: list[Example], logits: Tensor, counts: list[int], token_values: bool) -> list[Score]:
    if not logits.isfinite().all():
        raise RunError("the model gave a non-finite value; --precision fp32 may help")
    values, stops = log_odds(logits).sigmoid().tolist(), np.cumsum(counts)
    last = logits[stops - 1]
    if last.shape[1] == 1:
        last = torch.cat([torch.zeros_like(last), last], dim=1)
    return [
        Score(values[stop - 1], tuple(classes), item.truncated, values[stop - count : stop] if token_values else None)
        for item, stop, count, classes in zip(items, stops.tolist(), counts, last.softmax(1).tolist(), strict=True)
    ]
