"""How memory is kept and given back, when a model computes on the CPU."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Reuse memory as a GPU's allocator does. By default glibc maps each large tensor anew, and every page faults."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def keep_few_kernels() -> None:
    """oneDNN generates a bf16 kernel for each shape, and torch and oneDNN each keep the last 1,024. That takes
    gigabytes, though a tree's shapes seldom return after its pass. It must be called before the first bf16 matmul."""
    for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
