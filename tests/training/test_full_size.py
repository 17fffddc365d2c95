"""Real 1.5B and 8B configs through the real step, on fake tensors: the dry run's estimate against the tracked peak."""

import pytest
from bench.simulation import tracked_peak, write_job

from tests import launch
from tests.training.test_planning import number

K, SMALL, LARGE = 1024, "Qwen2.5-1.5B", "Qwen3-8B"
NODE = {"gpus": 8, "sharding": "fsdp"}
GRID = [
    (SMALL, 16 * K, {"group": 128}),
    (SMALL, 256 * K, {}),  # in chunks, with inputs in bf16
    (SMALL, 512 * K, NODE | {"context_parallel": 8}),  # 12 heads on 8 ranks
    (LARGE, 32 * K, NODE | {"turns": 100}),
    (LARGE, 128 * K, NODE | {"context_parallel": 2}),
    (LARGE, 128 * K, NODE | {"context_parallel": 8, "lm_loss_weight": 0.1}),
    (LARGE, 128 * K, NODE | {"context_parallel": 8, "turns": 100}),
    (LARGE, 32 * K, {"lora_rank": 16}),
]


@pytest.mark.parametrize(
    ("model", "length", "layout"),
    [
        (SMALL, 2 * K, {}),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in GRID),
    ],
    ids=str,
)
def test_a_step_fits_80_gb_and_the_dry_run_is_within_15_percent(tmp_path, capsys, model, length, layout):
    flags = write_job(tmp_path, model, length, **layout)
    launch.command("train", **flags)
    estimate, tracked = number(capsys.readouterr().out, "memory for each rank, GiB"), tracked_peak(flags)
    print(f"estimated {estimate} GiB, tracked {tracked / 2**30:.2f}")
    assert tracked < 0.9 * 80e9
    assert estimate == pytest.approx(tracked / 2**30, rel=0.15)
