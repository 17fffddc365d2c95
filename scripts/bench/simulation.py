"""The peak memory of a real training step at full size, with no GPU: fake tensors, on one rank of a fake group.

Fake tensors have shapes and no data. They are CPU tensors here, sent down the attention path that a GPU takes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModel

from verifier.data.io.writers import write_rows
from verifier.models.attention import dispatch
from verifier.models.backbone import Backbone
from verifier.models.value_model import ValueModel
from verifier.runtime.ranks import Ranks
from verifier.training.config import TrainConfig
from verifier.training.run.setup import read_inputs
from verifier.training.step.memory import Hardware
from verifier.training.step.model_setup import choose_trained, new_head
from verifier.training.trainer import Trainer

CPU = torch.device("cpu")
MODELS: dict[str, dict[str, Any]] = {
    "Qwen2.5-1.5B": {
        "model_type": "qwen2",
        "num_hidden_layers": 28,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    "Qwen3-8B": {
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 151936,
    },
}


def write_job(
    folder: Path, model: str, length: int, gpus: int = 1, turns: int = 1, group: int = 1, **flags: Any
) -> dict[str, Any]:
    """The flags of a dry run of one step on GPUs of 80 GiB, in which each context group gets one problem.

    A problem is a short prompt and a long roll-out, or a long prompt and a `group` of short ones.
    Of several `turns`, the policy wrote the second half of each.
    """
    AutoConfig.for_model(**MODELS[model]).save_pretrained(folder / "model")
    prompt, problems = 100 if group == 1 else length - 8, gpus // flags.get("context_parallel", 1)
    written = np.arange(length - prompt) * 2 * turns // (length - prompt) % 2 | (turns == 1)
    rows = [
        {
            "roll_in_ids": [[problem] * prompt] * group,
            "roll_outs_ids": [[member] * (length - prompt) for member in range(group)],
            "roll_outs_mask": [written.tolist()] * group,
            "labels": [problem % 2] * group,
        }
        for problem in range(problems)
    ]
    write_rows(data := folder / f"{length}-{problems}-{turns}-{group}.parquet", lambda: rows)
    paths = {"model_path": str(folder / "model"), "data_path": str(data), "output_dir": str(folder / "run")}
    step = {"num_steps": 1, "total_batch_size": problems * group, "small_group_size": group, "max_length": length}
    step |= {"last_token_weight": 0}  # as with much data
    return paths | step | {"eval_every": 0, "dry_run": True, "dry_run_ranks": gpus, "dry_run_gpu_gib": 80} | flags


def tracked_peak(flags: dict[str, Any]) -> int:
    """The bytes that the step of `write_job` holds, with the moments and an earlier micro-batch's gradients there.

    DDP does not take fake tensors, so several GPUs need FSDP.
    """
    inputs = read_inputs(TrainConfig.of(**flags, precision="bf16"), Path(flags["model_path"]))
    config, fake = inputs.config, FakeTensorMode(allow_non_fake_inputs=True)
    hardware = Hardware(config.planning.dry_run_ranks, flags["dry_run_gpu_gib"] * 2**30, flash=True)
    with (
        _fake_ranks(hardware.ranks) as ranks,
        patch.object(Hardware, "of", lambda *_: hardware),
        patch.object(dispatch, "has_flash_kernel", lambda *_: True),
        patch.object(torch.nn.Module, "_apply", lambda module, *_, **__: module),  # Fake weights cannot be moved.
        # DTensor finds shapes with whole fake tensors of its own, which must not be taken for ours.
        patch("torch.distributed.tensor._sharding_prop.detect_fake_mode", lambda: None),
    ):
        with fake:
            model = _new_model(config)
        trainer = Trainer(model, None, inputs.objective, config, ranks)
        batch = trainer.collator(inputs.train).batch(inputs.sampler.batch(1))
        tracker = PeakTracker()
        with fake, tracker:
            tracker.track_external(*model.parameters())
            for parameter in trainer.optimizer.parameters.values():
                parameter.grad = torch.zeros_like(parameter)
            trainer.optimizer.resume_tensors()  # makes the moments
            trainer.accumulate(1, batch)
            trainer.optimizer.clip()
            trainer.optimizer.update(config.optimizer.max_lr)
    return tracker.peak


def _new_model(config: TrainConfig) -> ValueModel:
    shape = AutoConfig.from_pretrained(config.model_path, attn_implementation=dispatch.TREE_ATTENTION)
    model = ValueModel(AutoModel.from_config(shape), Backbone.of(shape, config.text.max_length), new_head(config))
    if config.loss.lm_loss_weight and not shape.tie_word_embeddings:
        model.lm_head = torch.nn.Linear(shape.hidden_size, shape.vocab_size, bias=False)
    choose_trained(model, config)
    return model


class PeakTracker(MemTracker):
    """torch's tracker, for the total alone, and with the buffers that FlashAttention-2 makes inside its backward."""

    def __init__(self) -> None:
        super().__init__()
        self._mod_tracker = MagicMock(is_bw=False)  # Its hooks on each module are slow, and allow one pass only.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is torch.ops.aten._flash_attention_backward.default:
            q, k = args[1:3]
            scratch = q.numel() * 4  # The queries' gradient adds up in fp32,
            if k.shape[1] < q.shape[1]:  # and those of keys and values are first made for each query head.
                scratch += 2 * len(k) * q.shape[1] * q.shape[2] * q.itemsize
            super().__torch_dispatch__(torch.ops.aten.empty.memory_format, (), ([scratch],), {"dtype": torch.uint8})
        return result

    @property
    def peak(self) -> int:
        return self.get_tracker_snapshot("peak")[CPU]["Total"]


@contextmanager
def _fake_ranks(size: int) -> Iterator[Ranks]:
    """The last rank, which holds no prompt, and so reads the most tokens."""
    dist.init_process_group("fake", store=FakeStore(), rank=size - 1, world_size=size)
    try:
        yield Ranks(size - 1, size, CPU)
    finally:
        dist.destroy_process_group()
