"""Experiment trackers behind one interface. Whatever goes wrong in one costs a warning, not the run."""

import os
import threading
import uuid
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple

from verifier.runtime.console import log
from verifier.runtime.errors import require_extra
from verifier.training.config import TrainConfig

CLOSE_TIMEOUT = 60


class Backend(NamedTuple):
    log: Callable[[int, dict[str, float]], object]
    close: Callable[[], object]


def check_installed(name: str) -> None:
    require_extra(name, "neptune_scale" if name == "neptune" else name)


class Tracker:
    """Feeds a client from a thread of its own, so that one that hangs stops nothing either."""

    def __init__(self, config: TrainConfig, parent_id: str | None, step: int) -> None:
        """`parent_id` is the tracker's run at the checkpoint's `step`, which is logged again. A new run's step is 0."""
        self.parent_id, self.step, self._name = parent_id, step, config.reporting.tracker
        # Neptune cannot log a step twice, so a resumed run is a fork. The others go on under their id.
        self.id = parent_id if parent_id and self._name != "neptune" else uuid.uuid4().hex[:16]
        self._records: SimpleQueue[dict[str, float] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._feed, args=[config], name="tracker", daemon=True)
        self._thread.start()

    def log(self, record: dict[str, float]) -> None:
        if self._thread.is_alive():
            self._records.put(record)

    def close(self) -> None:
        self._records.put(None)
        self._thread.join(CLOSE_TIMEOUT)
        if self._thread.is_alive():
            log.warning("%s did not finish in %d s; metrics.jsonl has every step", self._name, CLOSE_TIMEOUT)

    def _feed(self, config: TrainConfig) -> None:
        try:
            client = BACKENDS[self._name](config, self)
            try:
                while record := self._records.get():
                    client.log(int(record["step"]), {name: x for name, x in record.items() if name != "step"})
            finally:
                client.close()
        except Exception as error:
            log.warning(f"{self._name} failed, and the run goes on without it; metrics.jsonl has every step: {error}")


def _tensorboard(config: TrainConfig, tracker: Tracker) -> Backend:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(config.run_folder / "tensorboard"), purge_step=tracker.step, flush_secs=10)
    # TensorBoard reads text as Markdown; indented, it stays text.
    text = "\n".join(f"    {name}: {value!r}" for name, value in config.settings.items())
    writer.add_text("config", text, tracker.step)

    def add(step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    return Backend(add, writer.close)


def _wandb(config: TrainConfig, tracker: Tracker) -> Backend:
    import wandb

    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "verifier"),
        id=tracker.id,
        resume="allow",
        name=config.saving.run_name,
        tags=config.reporting.logger_tags,
        config=config.settings,
        allow_val_change=True,
        dir=config.run_folder,
        settings=wandb.Settings(console="off"),
    )
    # wandb drops rows whose own step goes back, as it does after a kill, so charts use a column of ours.
    run.define_metric("*", step_metric="step")
    return Backend(lambda step, metrics: run.log({"step": step, **metrics}), run.finish)


def _neptune(config: TrainConfig, tracker: Tracker) -> Backend:
    from neptune_scale import Run

    def warn(error: BaseException, _: float | None) -> None:
        log.warning("neptune: %s", error)  # Its own handler would end the process.

    fork = {"fork_run_id": tracker.parent_id, "fork_step": tracker.step - 1} if tracker.parent_id else {}
    run = Run(
        project=os.environ.get("NEPTUNE_PROJECT", "local/verifier"),
        run_id=tracker.id,
        experiment_name=config.saving.run_name,
        log_directory=(config.run_folder / "neptune").resolve(),
        enable_console_log_capture=False,
        source_tracking_config=None,
        on_error_callback=warn,
        **fork,
    )
    run.log_configs({f"config/{k}": v if isinstance(v, int | float) else str(v) for k, v in config.settings.items()})
    if config.reporting.logger_tags:
        run.add_tags(list(config.reporting.logger_tags))
    return Backend(lambda step, metrics: run.log_metrics(metrics, step=step), run.close)


BACKENDS = {"tensorboard": _tensorboard, "wandb": _wandb, "neptune": _neptune}
