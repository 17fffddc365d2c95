"""Every question that the package asks of the hardware. No other module names CUDA, so that tests can swap the GPU."""

import os
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

GPU_TYPE, GPU_BACKEND = "cuda", "nccl"
CPU = torch.device("cpu")


def gpu_api() -> Any:
    """`torch.cuda`."""
    return torch.get_device_module(GPU_TYPE)


def gpu_count() -> int:
    return gpu_api().device_count() if gpu_api().is_available() else 0


def gpu(index: int) -> torch.device:
    return torch.device(GPU_TYPE, index)


def is_gpu(device: torch.device) -> bool:
    return device.type == GPU_TYPE


def choose_device(given: str | torch.device | None = None) -> torch.device:
    """A GPU always gets an index, since without one it would mean another GPU on each thread.

    With none given, it is this rank's GPU under a launcher, which the caller may not have selected yet.
    """
    if given is not None:
        device = torch.device(given)
        return gpu(gpu_api().current_device()) if is_gpu(device) and device.index is None else device
    if not gpu_count():
        return CPU
    return gpu(int(os.environ.get("LOCAL_RANK", gpu_api().current_device())) % gpu_count())


def backend(device: torch.device) -> str:
    """What carries tensors between ranks."""
    return GPU_BACKEND if is_gpu(device) else "gloo"


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return gpu_api().get_device_capability(device) if is_gpu(device) else (0, 0)


def has_flash_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and capability(device) >= (8, 0)


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated, it is many times slower than fp32."""
    return capability(device) >= (8, 0) or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())


def free_bytes(device: torch.device) -> int:
    """Of a GPU."""
    return gpu_api().mem_get_info(device)[0]


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(array)
    if not is_gpu(device):
        return tensor.to(device)  # On MPS a non-blocking copy may read the array after it is freed.
    # From pinned memory the copy does not wait for the kernels that are already queued.
    return tensor.pin_memory().to(device, non_blocking=True)
