"""The processes of one command, and the few ways in which they talk. One process is a group of one."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from verifier.runtime import hardware
from verifier.runtime.allocator import keep_freed_memory
from verifier.runtime.errors import RunError, UserError
from verifier.runtime.files import claim

T = TypeVar("T")
SHARED_FOLDER_WAIT = 60  # seconds; a network file system may show a new file late


@dataclass(frozen=True)
class ContextGroup:
    """The ranks that split one micro-batch's tokens among them."""

    rank: int = 0
    size: int = 1
    group: Any = None


ALONE = ContextGroup()


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    control: Any = None
    """A gloo group for Python objects and long waits, so that neither touches the GPUs."""
    context: ContextGroup = ALONE

    @property
    def first(self) -> bool:
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        """Which part of a batch this rank works on, with the rest of its context group."""
        return self.rank // self.context.size

    @property
    def data_size(self) -> int:
        return self.size // self.context.size

    def meshed(self, context_parallel: int) -> "Ranks":
        """The same ranks as a mesh of data by context. A context group is neighbours, and so stays within a node."""
        check_mesh(self.size, context_parallel)
        if context_parallel == 1:
            return self
        shape = self.size // context_parallel, context_parallel
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("data", "context"))["context"]
        return replace(self, context=ContextGroup(mesh.get_local_rank(), mesh.size(), mesh.get_group()))

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, item: T) -> list[T]:
        """Every rank's item, on every rank."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item, group=self.control)
        return items

    def gather(self, item: T) -> list[T]:
        """Every rank's item on rank 0, and nothing on the others."""
        items = [item] * self.size if self.first else []
        if self.size > 1:
            dist.gather_object(item, items or None, dst=0, group=self.control)
        return items

    def run_on_all(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and give each all the results. If it fails on one, it fails on all."""
        outcome: T | Exception
        try:
            outcome = work()
        except (UserError, RunError, OSError) as error:
            outcome = error
        results = []
        for result in self.all_gather(outcome):
            if isinstance(result, Exception):
                raise result
            results.append(result)
        return results

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and hand its result or its failure to all."""
        idle: Callable[[], Any] = lambda: None  # noqa: E731
        return self.run_on_all(work if self.first else idle)[0]

    def first_then_rest(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, then on the others, and return this rank's own result."""
        results: list[T] = []
        self.on_first(lambda: results.append(work()))
        self.run_on_all(lambda: None if results else results.append(work()))
        return results[0]

    @contextmanager
    def locked(self, folder: Path) -> Iterator[None]:
        """Rank 0 holds `folder` against other runs while the block lasts."""
        with ExitStack() as held:
            self.on_first(lambda: held.enter_context(claim(folder)))
            if self.size > 1:
                self._check_shared(folder)
            yield

    def for_thread(self) -> "Ranks":
        """The same ranks with a channel of their own, so that a thread may talk while the main one does."""
        return replace(self, control=_control_group()) if self.size > 1 else self

    def wait_for_all(self) -> None:
        """After long work that each rank does alone. A rank that fails in it exits, and torchrun ends the rest."""
        if self.size > 1:
            dist.monitored_barrier(self.control, timeout=timedelta(days=30))

    def _check_shared(self, folder: Path) -> None:
        marker = folder / f".seen-{self.all_gather(uuid.uuid4().hex)[0]}"

        def look() -> None:
            deadline = time.monotonic() + SHARED_FOLDER_WAIT
            while not marker.exists():
                if time.monotonic() > deadline:
                    raise UserError(
                        f"rank {self.rank} does not see rank 0's {folder}: all nodes must share that folder"
                    )
                time.sleep(0.1)

        self.on_first(marker.touch)
        self.run_on_all(look)
        self.on_first(marker.unlink)


def check_mesh(ranks: int, context_parallel: int) -> None:
    if ranks % context_parallel:
        raise UserError(f"--context-parallel {context_parallel} must divide the number of ranks, which is {ranks}")


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """Join the processes that torchrun started, if it did."""
    device = hardware.CPU
    if gpus := hardware.gpu_count():
        device = hardware.gpu(int(os.environ.get("LOCAL_RANK", "0")))
        if device.index >= gpus:
            raise UserError(f"--nproc-per-node is above this machine's {gpus} GPUs")
        hardware.gpu_api().set_device(device)
    else:
        keep_freed_memory()
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Ranks(0, 1, device)
        return

    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(_fresh_prefix(store, rank, size), store)
    dist.init_process_group(hardware.backend(device), store=store, rank=rank, world_size=size)
    yield Ranks(rank, size, device, _control_group())
    dist.destroy_process_group()


def _control_group() -> Any:
    """Tokenising a data set or writing a large model takes long. A dead peer still fails a gloo call at once."""
    return dist.new_group(backend="gloo", timeout=timedelta(hours=6))


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """A name that this attempt's ranks agree on.

    torchrun keeps its store across restarts, with the dead workers' addresses in it, and its restart count
    differs from node to node. So rank 0 answers each greeting, stale or not, until every rank has confirmed.
    """
    nonce = uuid.uuid4().hex
    if rank:
        store.set(f"greeting/{rank}", nonce)
        prefix = store.get(f"answer/{nonce}").decode()
        store.set(f"{prefix}/confirmed/{rank}", "")
        return prefix
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    waiting = list(range(1, size))
    while waiting := [other for other in waiting if not store.check([f"{nonce}/confirmed/{other}"])]:
        if time.monotonic() > deadline:
            raise RunError(f"rank {waiting[0]} did not start")
        for other in waiting:
            store.set(f"answer/{store.get(f'greeting/{other}').decode()}", nonce)
        time.sleep(0.01)
    return nonce
