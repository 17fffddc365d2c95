"""The host memory that four CPU ranks add while they load a model under FSDP. It reads Linux's /proc."""

import json
import multiprocessing
import os
import re
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from verifier.runtime.console import show_table
from verifier.runtime.ranks import join_ranks
from verifier.training.config import TrainConfig
from verifier.training.run.setup import build_trainer, load_inputs

RANKS = 4
SMOLLM2_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


def measure_loading(scratch: Path, shape: dict[str, Any] = SMOLLM2_SHAPE) -> None:
    """From an fp32 and a bf16 file: the sum of the ranks' peaks of anonymous memory, over the model's size in fp32.

    The file's own pages are left out: all ranks share them, and the kernel can drop them.
    """
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **shape, tie_word_embeddings=True))
    size, rows = 4 * model.num_parameters(), []
    for dtype in (torch.float32, torch.bfloat16):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            model.to(dtype).save_pretrained(Path(folder, "model"))
            added = _peaks(Path(folder))
        rows.append([str(dtype), max(added) >> 20, sum(added) >> 20, sum(added) / size])
    columns = ["file", "peak anonymous MiB added: one rank", "all ranks", "times the model"]
    show_table(f"loading {size >> 20} MiB of fp32 weights on {RANKS} ranks under FSDP", columns, rows)


def _peaks(folder: Path) -> list[int]:
    row = {"roll_in_ids": [[1]] * 2, "roll_outs_ids": [[2], [3]], "labels": [0, 1]}
    (folder / "data.jsonl").write_text(json.dumps(row))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch.distributed.fsdp", "transformers.models.llama.modeling_llama"])
    before = context.Array("q", RANKS)
    ranks = [context.Process(target=_load, args=(folder, rank, port, before), daemon=True) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    peaks = [0] * RANKS
    while any(x.is_alive() for x in ranks) and not any(x.exitcode for x in ranks):
        peaks = [max(peak, _anonymous(x.pid)) for peak, x in zip(peaks, ranks, strict=True)]
        time.sleep(0.005)
    if any(x.exitcode for x in ranks):
        for process in ranks:
            process.kill()
        raise RuntimeError("a rank failed to load the model")
    return [peak - start for peak, start in zip(peaks, before[:], strict=True)]


def _load(folder: Path, rank: int, port: int, before: Any) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(RANKS), RANK=str(rank))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    model, data = str(folder / "model"), str(folder / "data.jsonl")
    config = TrainConfig.of(
        model_path=model, data_path=data, output_dir=str(folder / "run"), sharding="fsdp", eval_every=0
    )
    with join_ranks() as ranks:
        inputs = load_inputs(config, ranks)
        before[rank] = _anonymous(os.getpid())
        _trainer = build_trainer(inputs, ranks)
        time.sleep(0.1)  # so that it is seen
        ranks.wait_for_all()


def _anonymous(pid: int | None) -> int:
    try:
        found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:  # It has ended.
        return 0
    return int(found[1]) << 10 if found else 0
