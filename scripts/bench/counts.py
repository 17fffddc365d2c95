"""What needs no model: how evenly ranks are loaded, what the tree saves, and how start-up grows with the data."""

import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import torch

from bench.measure import timed
from bench.workloads import Row, load
from verifier.data.batching.dataset import RollOuts
from verifier.data.batching.load_balance import Budget, assign
from verifier.data.batching.packing import pack
from verifier.data.batching.sampler import Sampler
from verifier.runtime.console import show_table

WEIGHTS, PER_PAIR = 1.31e9, 28 * 2 * 1536
"""Multiply-adds in the 1.5B Qwen2: for a token, and for one query attending to one key."""


def count_work(data: RollOuts, shrink: int) -> None:
    """For the 1.5B Qwen2 at the paper's full lengths, from the trees that the trainer would really pack."""
    budget = Budget(65536 // shrink, pair_cost=shrink * PER_PAIR / WEIGHTS)

    def flops(depths: np.ndarray) -> float:
        return 6 * shrink * (WEIGHTS * len(depths) + PER_PAIR * shrink * float(depths.sum()))

    rows = []
    for ranks, batch_size, group_size in ((8, 128, 1), (8, 128, 2), (8, 128, 4), (8, 128, 8), (128, 1024, 4)):
        sampler, excess, work, tokens, unshared = (
            Sampler(data.index["problem"], batch_size, group_size, 0),
            [],
            [],
            0,
            0,
        )
        for step in range(1, 21):
            chosen = sampler.batch(step)
            by_rank = assign(data, chosen[:, None], ranks, budget)
            trees = [
                [pack([data.example(i).ids for i in batch.ravel()]).positions for batch in batches]
                for batches in by_rank
            ]
            loads = np.array([sum(map(flops, batches)) for batches in trees])
            excess.append(loads.max() / loads.mean() - 1)
            work.append(loads.sum() / batch_size)
            tokens, unshared = (
                tokens + sum(len(x) for batches in trees for x in batches),
                unshared + data.lengths(chosen).sum(),
            )
        busiest = f"{np.mean(excess):.1%} ({max(excess):.1%})"
        rows.append(
            [ranks, batch_size, group_size, busiest, f"{1 - tokens / unshared:.0%}", f"{np.mean(work) / 1e12:.0f}"]
        )
    header = ["ranks", "batch", "group", "busiest over mean (worst)", "tokens saved", "TFLOP a roll-out"]
    show_table("Counted work over 20 steps of the paper's shape", header, rows)


def time_start_up(rows: list[Row], scratch: Path) -> None:
    results = []
    one = datasets.Dataset.from_list(rows)
    for copies in (2, 20):
        path = str(scratch / f"copies_{copies}")
        datasets.concatenate_datasets([one] * copies).save_to_disk(path)
        first, again = (timed(lambda: load(path), torch.device("cpu"))[1] for _ in range(2))  # noqa: B023
        tracemalloc.start()
        data = load(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        results.append([len(data), int(data.index["length"].sum()), first, again, peak >> 10])
    show_table("Opening a data set", ["roll-outs", "tokens", "first time, s", "later, s", "heap KiB"], results)
