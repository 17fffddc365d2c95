"""The stand-in's tensors, CUDA's rules for mixing them with the CPU's, and counts of what would slow a GPU down."""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.stand_in.kernels import KERNELS

aten, NAME = torch.ops.aten, "gpu"
_WAITS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}
"""The host needs their result, or its shape."""
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._grouped_mm, aten._flash_attention_forward}


class Selected(threading.local):
    index = 0


selected = Selected()
"""As with CUDA, each thread has its own current device."""


@dataclass
class Counts:
    syncs: Counter = field(default_factory=Counter)
    """By line of code: waits for the device, which a copy from pageable memory is too."""
    uploads: Counter = field(default_factory=Counter)
    operators: Counter = field(default_factory=Counter)
    products: Counter = field(default_factory=Counter)
    """By operator, dtype and the sizes of the operands."""


_counting = []


@contextmanager
def counted():
    _counting.append(Counts())
    try:
        yield _counting[-1]
    finally:
        _counting.pop()


def count(kind, key=None):
    for counts in _counting:
        getattr(counts, kind)[key or ":".join(_caller())] += 1


def _caller():
    frame = sys._getframe()
    while frame.f_back and not frame.f_globals.get("__name__", "").startswith(("verifier", "transformers", "peft")):
        frame = frame.f_back
    return frame.f_globals["__name__"], str(frame.f_lineno)


class OnGpu(torch.Tensor):
    """`held` is the CPU tensor with its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, device):
        device = torch.device(NAME, selected.index if device.index is None else device.index)
        self = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=device
        )
        self.held = held
        return self

    def __repr__(self):
        return f"OnGpu({self.held})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.cpu().tolist()

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    def __tensor_flatten__(self):
        return ["held"], self.device

    @staticmethod
    def __tensor_unflatten__(inner, device, *_):
        return OnGpu(inner["held"], device)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if set(types) - {OnGpu}:
            return NotImplemented  # A DTensor unwraps itself first.
        kwargs = kwargs or {}
        if operator.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # inference_mode leaves these whole
            return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return run(operator, args, kwargs)


def run(operator, args, kwargs):
    """Check and count the call, make it on the CPU, and put the results on the device."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    on_gpu = [x for x in tensors if isinstance(x, OnGpu)]
    _check(operator, args, kwargs, tensors)

    def on_cpu(x):
        return x.held if isinstance(x, OnGpu) else torch.device("cpu") if isinstance(x, torch.device) else x

    with torch._C._DisableAutocast():
        out = KERNELS.get(operator.overloadpacket, operator)(*tree_map(on_cpu, args), **tree_map(on_cpu, kwargs))
    device = kwargs.get("device") or on_gpu[0].device
    if device.type != NAME or (operator.overloadpacket is aten.copy_ and not isinstance(args[0], OnGpu)):
        return out
    changed = {id(x.held): x for x in on_gpu} if operator._schema.is_mutable or operator.namespace == "c10d" else {}
    with torch.inference_mode(args[0].is_inference() if operator.is_view else torch.is_inference_mode_enabled()):
        return tree_map_only(torch.Tensor, lambda x: changed[id(x)] if id(x) in changed else OnGpu(x, device), out)


def _check(operator, args, kwargs, tensors):
    kind = operator.overloadpacket
    if kind is aten.copy_:
        _count_copy(args[1], args[0].device, non_blocking=len(args) > 2 and args[2])
        return
    if kind is aten._to_copy:
        _count_copy(args[0], kwargs.get("device") or args[0].device, kwargs.get("non_blocking"))
        return
    if kind in _INDEXING and isinstance(args[0], OnGpu):  # CUDA takes an index from the CPU.
        for index in (index for index in args[1] if index is not None):
            _count_copy(index, args[0].device, non_blocking=False)
            if index.dtype == torch.bool:
                count("syncs")
        tensors = [args[0], *args[2:3]]
    scalars_mix = operator.namespace != "c10d"
    if len(devices := {x.device for x in tensors if x.ndim or isinstance(x, OnGpu) or not scalars_mix}) > 1:
        raise RuntimeError(f"{operator} got tensors on {' and '.join(sorted(map(str, devices)))}")
    if kind in _WAITS:
        count("syncs")
    if kind in _PRODUCTS:
        count("products", (kind.__name__, args[1].dtype, frozenset(size for x in tensors for size in x.shape)))
    if not operator.is_view:
        count("operators", kind.__name__)


def _count_copy(source, device, non_blocking):
    if (source.device.type == NAME) == (device.type == NAME):
        count("operators", "copy")
        return
    if device.type == NAME:
        count("uploads")
    if not (non_blocking and getattr(source, "pinned", False)):
        count("syncs")


def pin_memory(tensor):
    pinned = tensor.clone()
    pinned.pinned = True
    return pinned
