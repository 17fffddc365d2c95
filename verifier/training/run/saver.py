"""Saving behind training's back: copy the state, and write it from a thread."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from torch import Tensor

from verifier.runtime.console import warn_once
from verifier.runtime.host_memory import available_bytes
from verifier.runtime.ranks import Ranks
from verifier.training.run import checkpoints
from verifier.training.run.checkpoints import RunState
from verifier.training.run.shards import Shard, local_shards
from verifier.training.trainer import Trainer


class Saver:
    """Every rank makes one, and calls `save` and `wait` together. One save is in flight at a time."""

    def __init__(self, run: Path, ranks: Ranks) -> None:
        self._run, self._ranks, self._threads_ranks = run, ranks, ranks.for_thread()
        self._thread = ThreadPoolExecutor(1, "saver")
        self._pending: list[Future[None]] = []

    def save(self, trainer: Trainer, state: RunState, write_model: Callable[[dict[str, Tensor], Path], None]) -> None:
        self.wait()
        shards, weights = local_shards(trainer.optimizer.resume_tensors(), self._ranks), trainer.weights()
        # On a CPU, the weights that train are the model's own. Any others are copies already, or do not change.
        live = {
            parameter.data_ptr()
            for parameter in trainer.optimizer.parameters.values()
            if type(parameter.data) is Tensor
        }
        to_copy = [name for name, weight in weights.items() if weight.data_ptr() in live]
        size = sum(shard.rows.nbytes for shard in shards.values()) * int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        size += sum(weights[name].nbytes for name in to_copy)
        if behind := all(self._ranks.all_gather(size < 0.8 * available_bytes())):
            weights |= {name: weights[name].clone() for name in to_copy}
            shards = {name: Shard(rows.to("cpu", copy=True), first) for name, (rows, first) in shards.items()}
        else:
            warn_once("host memory cannot hold a copy of the state, so training waits for each save")
        write = partial(write_model, weights)
        self._pending = [self._thread.submit(checkpoints.save, self._run, state, shards, write, self._threads_ranks)]
        if not behind:
            self.wait()

    def then(self, work: Callable[[], None]) -> None:
        """Do `work` once the save in flight, if any, has succeeded."""
        before = list(self._pending)
        self._pending.append(self._thread.submit(lambda: None if any(x.exception() for x in before) else work()))

    def check(self) -> None:
        """Raise what has failed by now, on this rank."""
        for future in self._pending:
            if future.done():
                future.result()

    def wait(self) -> None:
        self._ranks.run_on_all(lambda: [future.result() for future in self._pending])

    def close(self) -> None:
        """A save in flight is finished even if training has failed, since it may be all that is left of the work."""
        self._thread.shutdown()
