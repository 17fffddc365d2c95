"""Importing this module makes the stand-in the process's GPU: for torch, for transformers and for the package."""

import contextlib
import types
from functools import partial

import torch
import transformers.integrations.hub_kernels
import transformers.quantizers.quantizer_finegrained_fp8
import transformers.quantizers.quantizer_mxfp4
from torch.distributed.fsdp._fully_shard import _fsdp_init, _fsdp_param
from torch.nn import Parameter
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.stand_in import tensor
from tests.stand_in.tensor import NAME, OnGpu, aten, selected
from verifier.runtime import hardware

MEMORY = 80 << 30
_libraries = []  # A library's kernels last as long as it does.


def _library(namespace, key):
    _libraries.append(torch.library.Library(namespace, "IMPL", key))
    return _libraries[-1]


def _select(device):
    selected.index = getattr(device, "index", device)


def _register_device():
    """`torch.gpu` answers as `torch.cuda` does for an H100."""
    api = types.ModuleType(NAME)
    vars(api).update({name: getattr(torch.cpu, name) for name in ("Stream", "Event", "stream", "current_stream")})
    vars(api).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: selected.index,
        set_device=_select,
        device=lambda *_: contextlib.nullcontext(),
        synchronize=lambda *_: None,
        get_device_name=lambda *_: "stand-in",
        get_device_capability=lambda device=None: (9, 0),
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        mem_get_info=lambda *_: (MEMORY, MEMORY),
        **dict.fromkeys(["memory_allocated", "max_memory_allocated"], lambda *_: 0),
        **dict.fromkeys(["empty_cache", "reset_peak_memory_stats", "manual_seed_all"], lambda *_: None),
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
    )
    _setup_privateuseone_for_python_backend(NAME, api)
    torch.Tensor.pin_memory = tensor.pin_memory

    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls)

    torch.Generator = Generator


def _register_factories():
    """These have no tensor to dispatch on. torch builds the other factories from them."""

    def upload(source, target, non_blocking=False):  # for torch.tensor
        return tensor.run(aten.copy_.default, (target, source, non_blocking), {})

    def make(factory, *args, **kwargs):
        return tensor.run(factory, args, kwargs)

    library = _library("aten", "PrivateUse1")
    for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m):
        library.impl(factory, partial(make, factory))
    for factory in (aten.arange.default, aten.arange.start, aten.arange.start_step):
        library.impl(factory, partial(make, factory))
    library.impl("_copy_from", upload)


def _register_autocast():
    """The operators on CUDA's two lists that backbones use."""

    def cast(operator, dtype, /, *args, **kwargs):
        def convert(x):
            return x.to(dtype) if isinstance(x, OnGpu) and x.is_floating_point() and x.dtype != torch.double else x

        with torch.autocast(NAME, enabled=False):
            return operator(*tree_map_only(torch.Tensor, convert, args), **kwargs)

    in_bf16 = [aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.conv1d, aten.einsum]
    in_bf16 = [operator.default for operator in (*in_bf16, aten.scaled_dot_product_attention)]
    in_fp32 = [operator.default for operator in (aten.rsqrt, aten.exp, aten.log, aten.softplus, aten.layer_norm)]
    in_fp32 += [aten.pow.Tensor_Scalar, aten.softmax.int, aten.cumsum.default, aten.sum.dim_IntList]
    _library("_", "AutocastPrivateUse1").fallback(torch.library.fallthrough_kernel)
    library = _library("aten", "AutocastPrivateUse1")
    for operators, dtype in ((in_bf16, torch.bfloat16), (in_fp32, torch.float32)):
        for operator in operators:
            library.impl(operator, partial(cast, operator, dtype))


def _adapt_fsdp():
    """It moves and frees tensors through their storage, and ours have none of their own."""

    def move(parameters, buffers, device):
        for x in (x for x in [*parameters, *buffers] if x.device != device):
            moved = x.detach().to(device)
            torch.utils.swap_tensors(x, Parameter(moved, x.requires_grad) if isinstance(x, Parameter) else moved)

    _fsdp_init._move_states_to_device = move
    _fsdp_param.alloc_storage = _fsdp_param.free_storage = lambda _: None


def _show_transformers_an_h100():
    """It then picks kernels from the Hub, and keeps quantised weights as they are, unless it is told otherwise."""

    class TorchWithCuda:
        cuda = torch.gpu

        def __getattr__(self, name):
            return getattr(torch, name)

    transformers.integrations.hub_kernels.get_device_type = lambda device: "cuda" if device.type == NAME else "cpu"
    torch.cuda.get_device_capability = torch.gpu.get_device_capability
    for module in (transformers.quantizers.quantizer_finegrained_fp8, transformers.quantizers.quantizer_mxfp4):
        module.torch = TorchWithCuda()
    transformers.quantizers.quantizer_mxfp4.is_triton_available = lambda *_: True
    transformers.quantizers.quantizer_mxfp4.get_current_accelerator = lambda: torch.device("cuda")


_register_device()
_register_factories()
_register_autocast()
_adapt_fsdp()
_show_transformers_an_h100()
hardware.GPU_TYPE, hardware.GPU_BACKEND = NAME, f"cpu:gloo,{NAME}:gloo"
