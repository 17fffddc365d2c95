"""Weights that stay views of their file, in its dtype, so that all ranks share one copy until each takes its shard."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

HALVES = (torch.bfloat16, torch.float16)
_ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"


class _SkipUpcasts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and kwargs.get("dtype") == torch.float32 and args[0].dtype in HALVES:
            return args[0]
        return func(*args, **kwargs)


@contextmanager
def stored_dtypes() -> Iterator[None]:
    """`from_pretrained` builds an fp32 model here, but leaves each weight as it is stored.

    Asking it for bf16 would round the buffers that it computes, and any fp32 weights in the same file.
    """
    before = os.environ.get(_ONE_THREAD, "0")
    os.environ[_ONE_THREAD] = "1"  # A mode holds on one thread.
    try:
        with _SkipUpcasts():
            yield
    finally:
        os.environ[_ONE_THREAD] = before


def fp32_copy(weight: Tensor) -> Tensor:
    """Also of fp32: a view of a file has any alignment, and a CPU's matrix products round by alignment."""
    return weight.to(torch.float32, copy=True)


@contextmanager
def swapped(parameters: list[nn.Parameter], stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
    originals = [parameter.data for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.data = stand_in(parameter.data)
        yield
    finally:
        for parameter, original in zip(parameters, originals, strict=True):
            parameter.data = original


@contextmanager
def fp32_by_layer(module: nn.Module) -> Iterator[None]:
    """`module` runs in fp32 here, with a copy of each layer only while that runs."""
    layers = [part for part in module.modules() if isinstance(part, GradientCheckpointingLayer)]
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    with ExitStack() as stack, ExitStack() as running:
        stack.enter_context(swapped([x for x in module.parameters() if x not in in_layers], fp32_copy))
        for layer in layers:
            stack.enter_context(
                layer.register_forward_pre_hook(
                    lambda layer, _: running.enter_context(swapped(list(layer.parameters()), fp32_copy))
                )
            )
            stack.enter_context(layer.register_forward_hook(lambda *_: running.close(), always_call=True))
        yield
