"""Timing contenders in turn on the same work, and checking that they agree."""

import ctypes
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from verifier.console import show_table

Contender = Callable[[int], Any]


def race(
    title: str, contenders: dict[str, Contender], rounds: int, device: torch.device, tolerance: float
) -> list[float]:
    """Each contender does rounds 1 to `rounds`, after a warm-up on round 0. The first is ours; returns its times."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    peaks = dict.fromkeys(contenders, 0)
    for number in range(rounds + 1):
        results = {}
        for name in np.roll(list(contenders), number).tolist():
            before = _reset_peak(device)
            results[name], took = timed(lambda: contenders[name](number), device)  # noqa: B023
            if number:
                seconds[name].append(took)
                peaks[name] = max(peaks[name], _peak(device) - before)
        for name, result in results.items():
            np.testing.assert_allclose(result, results[next(iter(contenders))], atol=tolerance, rtol=0, err_msg=name)

    ours = next(iter(seconds.values()))
    rows = [
        [name, float(np.median(times)), _spread(np.divide(times, ours)), peaks[name] >> 20]
        for name, times in seconds.items()
    ]
    show_table(title, ["", "median s", "time over ours: median (range)", "peak MiB added"], rows)
    return ours


def timed(work: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    began = time.perf_counter()
    result = work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - began


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second in the fastest of several large matrix products."""
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(timed(lambda: matrix @ matrix, device)[1] for _ in range(8))


def _spread(ratios: Sequence[float] | np.ndarray) -> str:
    return f"{np.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def _reset_peak(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return _peak(device)


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()) if sys.platform == "linux" else None
    return int(found[1]) << 10 if found else 0
