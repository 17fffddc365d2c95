"""A setting of the C allocator for commands that compute on the CPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Reuse memory as a GPU's allocator does. By default glibc maps each large tensor anew, and every page faults."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
