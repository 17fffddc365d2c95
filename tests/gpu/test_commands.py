"""The commands on a GPU. The kernels, the gradients and the values are tested beside their CPU tests."""

import math
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import launch, makers
from tests.data.test_loading import load
from tests.launch import column
from tests.training.conftest import settings, train  # noqa: F401
from tests.training.test_next_token import check_gradients, write_cases
from verifier import Client, Scorer, Trainer
from verifier.runtime import hardware

pytestmark = pytest.mark.gpu


def on_gpus(name, **flags):
    """Ranks talk over NCCL. It refuses two on one GPU of one host, so those that must share pose as two hosts."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if hardware.gpu_count() >= int(os.environ["WORLD_SIZE"]):
        os.environ["LOCAL_RANK"] = os.environ["RANK"]
    else:
        os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    launch.command(name, **flags)


@pytest.mark.parametrize(("sharding", "split"), [("fsdp", 2), ("ddp", 1), ("fsdp", 1), ("ddp", 2)])
def test_a_run_resumed_on_two_ranks_follows_one_ranks_curve(train, settings, tmp_path, sharding, split):  # noqa: F811
    changes = {"disable_lr_schedule": True, "lm_loss_weight": 0.1, "activation_gib": 0}
    unbroken = train(output_dir=tmp_path / "unbroken", **changes)
    run = train(num_steps=2, **changes)
    layout = {"sharding": sharding, "context_parallel": split}
    assert f"2 x {hardware.GPU_TYPE}" in launch.Forked(2, on_gpus, "train", **settings | changes | layout).succeed()
    for name in ("train/loss", "train/norm", "val/loss"):
        assert column(run, name) == pytest.approx(column(unbroken, name), rel=0.05)


@pytest.mark.gpu(only="real")
@pytest.mark.parametrize("lean", [False, True])
def test_the_memory_model_is_within_15_percent_of_what_a_long_trace_allocates(tmp_path, lean):
    shape = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 8, "head_dim": 128}
    folder, length = makers.save_lm(tmp_path / "lm", "qwen3", num_hidden_layers=8, **shape), 32768
    mask = (np.arange(length - 1) // 160 % 2).tolist()
    replies = [[token] * (length - 1) for token in (7, 8)]  # two passes, so that one has gradients beside it
    row = {"roll_in_ids": [[6]] * 2, "roll_outs_ids": replies, "roll_outs_mask": [mask] * 2, "labels": [1, 0]}
    data, before = load(makers.write_jsonl(tmp_path / "d.jsonl", [row]), length), torch.cuda.memory_allocated()
    trainer = Trainer.from_pretrained(folder, max_length=length, micro_batch_tokens=length, activation_gib=0)
    trainer.memory = replace(trainer.memory, tight=0 if lean else math.inf)
    batch = trainer.collator(data).batch(np.arange(2))
    torch.cuda.reset_peak_memory_stats()
    assert all(math.isfinite(trainer.update(batch, 0)["train/norm"]) for _ in range(2))
    estimate = trainer.memory.peak(batch.micro_batches[0].load(1))
    assert estimate == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.15)


def test_dora_follows_the_fp32_curve(train, tmp_path):  # noqa: F811
    exact, fast = train(use_dora=True, precision="fp32"), train(use_dora=True, output_dir=tmp_path / "fast")
    assert column(fast, "train/loss") == pytest.approx(column(exact, "train/loss"), rel=0.02)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
def test_the_next_token_loss_gives_plain_gradients(lm, tmp_path, precision, tolerance):
    check_gradients(lm, write_cases(tmp_path), tolerance, precision=precision)


def test_cached_and_served_values_equal_a_plain_pass(value_model):
    rng, plain = np.random.default_rng(0), makers.PaperModel.from_pretrained(value_model)
    job = launch.Forked(1, on_gpus, "serve", model_path=value_model, port=0)
    try:
        for scorer in (Scorer.from_pretrained(value_model), Client(launch.url_of(job))):
            for ids in makers.random_sequences(rng, 20, 200):
                expected = makers.plain_values(plain, [6], ids)
                assert scorer.token_values([[6]], [ids])[0] == pytest.approx(expected, abs=0.03)
    finally:
        job.kill()


def test_a_scored_file_has_the_values_of_a_plain_pass(value_model, tokens_file, tmp_path):
    launch.command("score", model_path=value_model, data_path=tokens_file, output_path=tmp_path / "scored.jsonl")
    plain, rows = makers.PaperModel.from_pretrained(value_model), makers.read_jsonl(tmp_path / "scored.jsonl")
    expected = [makers.plain_values(plain, roll_in, roll_out)[-1] for roll_in, roll_out, _ in makers.triples(rows)]
    assert [value for row in rows for value in row["value"]] == pytest.approx(expected, abs=0.03)


def test_search_ends_with_a_scored_roll_out_for_each_beam(lm, value_model, tmp_path):
    data, output = makers.write_jsonl(tmp_path / "p.jsonl", [{"prompt": "2+2?", "answer": "4"}]), tmp_path / "o.jsonl"
    beams = {"num_blocks": 4, "block_size": 3, "max_length": 20, "grader": "exact"}
    launch.command("search", policy=lm, model_path=value_model, data_path=data, output_path=output, **beams)
    (row,) = makers.read_jsonl(output)
    assert len(row["value"]) == len(row["completions"]) == 2
    assert all(0 < value < 1 for value in row["value"])
