"""The choices of --attention-kernel, apart from the kernels so that --help need not import torch."""

from typing import Literal

KernelName = Literal["auto", "flash-attn", "flash-attn-4", "flex"]
