"""Experiment trackers behind one interface. Whatever goes wrong in one costs a warning, not the run."""

import os
import threading
import uuid
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

from verifier.runtime.console import log
from verifier.runtime.errors import require_extra
from verifier.training.config import TrainConfig

CLOSE_TIMEOUT = 60


class Backend(NamedTuple):
    log: Callable[[int, dict[str, float]], object]
    close: Callable[[], object]


class Start(NamedTuple):
    config: TrainConfig
    settings: dict[str, Any]
    id: str
    parent_id: str | None
    """The tracker's run when the checkpoint was saved."""
    step: int
    """The checkpoint's step, which is logged again; 0 in a new run."""


def check_installed(name: str) -> None:
    require_extra(name, "neptune_scale" if name == "neptune" else name)


class Tracker:
    """Feeds a client from a thread of its own, so that one that hangs stops nothing either."""

    def __init__(self, config: TrainConfig, settings: dict[str, Any], parent_id: str | None, step: int) -> None:
        # Neptune cannot log a step twice, so a resumed run is a fork. The others go on under their id.
        self.id = parent_id if parent_id and config.reporting.tracker != "neptune" else uuid.uuid4().hex[:16]
        self._name = config.reporting.tracker
        self._records: SimpleQueue[dict[str, float] | None] = SimpleQueue()
        start = Start(config, settings, self.id, parent_id, step)
        self._thread = threading.Thread(target=self._feed, args=[start], name="tracker", daemon=True)
        self._thread.start()

    def log(self, record: dict[str, float]) -> None:
        if self._thread.is_alive():
            self._records.put(record)

    def close(self) -> None:
        self._records.put(None)
        self._thread.join(CLOSE_TIMEOUT)
        if self._thread.is_alive():
            log.warning("%s did not finish in %d s; metrics.jsonl has every step", self._name, CLOSE_TIMEOUT)

    def _feed(self, start: Start) -> None:
        try:
            client = BACKENDS[self._name](start)
            try:
                while record := self._records.get():
                    client.log(int(record["step"]), {name: x for name, x in record.items() if name != "step"})
            finally:
                client.close()
        except Exception as error:
            log.warning(
                "%s failed, and the run goes on without it; metrics.jsonl has every step: %s", self._name, error
            )


def _tensorboard(start: Start) -> Backend:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(start.config.run_folder / "tensorboard"), purge_step=start.step, flush_secs=10)
    # TensorBoard reads text as Markdown; indented, it stays text.
    writer.add_text("config", "\n".join(f"    {name}: {value!r}" for name, value in start.settings.items()), start.step)

    def add(step: int, figures: dict[str, float]) -> None:
        for name, figure in figures.items():
            writer.add_scalar(name, figure, step)

    return Backend(add, writer.close)


def _wandb(start: Start) -> Backend:
    import wandb

    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "verifier"),
        id=start.id,
        resume="allow",
        name=start.config.saving.run_name,
        tags=start.config.reporting.logger_tags,
        config=start.settings,
        allow_val_change=True,
        dir=start.config.run_folder,
        settings=wandb.Settings(console="off"),
    )
    # wandb drops rows whose own step goes back, as it does after a kill, so charts use a column of ours.
    run.define_metric("*", step_metric="step")
    return Backend(lambda step, figures: run.log({"step": step, **figures}), run.finish)


def _neptune(start: Start) -> Backend:
    from neptune_scale import Run

    def warn(error: BaseException, _: float | None) -> None:
        log.warning("neptune: %s", error)  # Its own handler would end the process.

    fork: dict[str, Any] = {"fork_run_id": start.parent_id, "fork_step": start.step - 1} if start.parent_id else {}
    run = Run(
        project=os.environ.get("NEPTUNE_PROJECT", "local/verifier"),
        run_id=start.id,
        experiment_name=start.config.saving.run_name,
        log_directory=(start.config.run_folder / "neptune").resolve(),
        enable_console_log_capture=False,
        source_tracking_config=None,
        on_error_callback=warn,
        **fork,
    )
    run.log_configs({f"config/{k}": v if isinstance(v, int | float) else str(v) for k, v in start.settings.items()})
    if start.config.reporting.logger_tags:
        run.add_tags(list(start.config.reporting.logger_tags))
    return Backend(lambda step, figures: run.log_metrics(figures, step=step), run.close)


BACKENDS = {"tensorboard": _tensorboard, "wandb": _wandb, "neptune": _neptune}
