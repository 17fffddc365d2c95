"""One model over several ranks: whole on each (DDP), or split among them (FSDP2).

Both average gradients over all ranks, so those of a context group, which each hold a part, need nothing more.
"""

import warnings
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from verifier.runtime.ranks import Ranks
from verifier.training.step.collate import MicroBatch
from verifier.training.step.losses import LossModel


def distribute(model: LossModel, sharding: str, ranks: Ranks, idle: MicroBatch) -> nn.Module:
    """Move `model` to its device, and return the module that training passes go through."""
    if ranks.size == 1:
        return model.to(ranks.device)
    if sharding == "fsdp":
        return _shard(model, ranks)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # torch 2.11 has no other name for it.
        replica = DistributedDataParallel(
            model.to(ranks.device),
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=not model.model.backbone.shares,
        )
    # DDP regroups its buckets after the first pass, which changes the order of its sums. With that pass
    # made here, a resumed run adds up exactly as an unbroken one does.
    replica(idle.tree, idle.terms).sum().backward()
    model.zero_grad()
    return replica


def accumulating(module: nn.Module, last: bool) -> AbstractContextManager[object]:
    """DDP syncs in a step's last pass only. FSDP does in each, or it would have to hold whole gradients."""
    return module.no_sync() if isinstance(module, DistributedDataParallel) and not last else nullcontext()


def full_tensor(tensor: Tensor) -> Tensor:
    """All of a tensor that may be split. Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _shard(model: LossModel, ranks: Ranks) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    # Layers' weights travel in the compute dtype. The embedding, the residual stream and the head stay in fp32.
    policy = MixedPrecisionPolicy(model.model.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # Weights may be views of a bf16 file. Each rank copies its shard of them, and upcasts only that.
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy)
        layer.float()
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    return model.float()
