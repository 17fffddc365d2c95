"""The choices of --attention-kernel, apart from the kernels so that --help need not import torch."""

from typing import Literal, get_args

from verifier.runtime.errors import UserError

KernelName = Literal["auto", "flash-attn", "flash-attn-4", "flex"]


def check_kernel_name(name: str) -> None:
    if name not in get_args(KernelName):
        raise UserError(f"attention_kernel is one of {', '.join(get_args(KernelName))}")
