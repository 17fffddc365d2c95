"""Timing contenders in turn on the same work, and checking that they agree."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from verifier.runtime.console import show_table
from verifier.runtime.hardware import gpu_api, is_gpu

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
            with watch_memory(device) as used:
                results[name], took = timed(partial(contenders[name], number), device)
            if number:
                seconds[name].append(took)
                peaks[name] = max(peaks[name], max(used) - used[0])
        for name, result in results.items():
            np.testing.assert_allclose(result, results[next(iter(contenders))], atol=tolerance, rtol=0, err_msg=name)

    ours = next(iter(seconds.values()))
    rows = [
        [name, float(np.median(times)), _spread(np.divide(times, ours)), peaks[name] >> 20]
        for name, times in seconds.items()
    ]
    show_table(title, ["", "median s", "our speedup: median (range)", "peak MiB added"], rows)
    return ours


def timed(work: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    began = time.perf_counter()
    result = work()
    if is_gpu(device):
        gpu_api().synchronize()
    return result, time.perf_counter() - began


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second in the fastest of several large matrix products."""
    size = 8192 if is_gpu(device) else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(timed(lambda: matrix @ matrix, device)[1] for _ in range(20))


def _spread(ratios: Sequence[float] | np.ndarray) -> str:
    return f"{np.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


@contextmanager
def watch_memory(device: torch.device) -> Iterator[list[int]]:
    """Yields a list that ends up with samples of the bytes in use, from the start of the block on."""
    if is_gpu(device):
        gpu_api().reset_peak_memory_stats()
        samples = [gpu_api().memory_allocated()]
        yield samples
        samples.append(gpu_api().max_memory_allocated())
        return
    samples, done = [_heap_in_use()], threading.Event()

    def sample() -> None:
        while not done.wait(0.05):
            samples.append(_heap_in_use())

    threading.Thread(target=sample, daemon=True).start()
    yield samples
    done.set()


def _heap_in_use() -> int:
    """By glibc's own count, since freed memory stays resident. 0 on other systems."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if not mallinfo:
        return 0
    mallinfo.restype = type("Counts", (ctypes.Structure,), {"_fields_": [("counts", ctypes.c_size_t * 10)]})
    counts = mallinfo().counts
    return counts[4] + counts[7]  # mapped, and allocated from the heap
