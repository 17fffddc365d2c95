"""All that a run writes: its settings, its metrics and its checkpoints. Every rank calls; rank 0 writes."""

from pathlib import Path
from typing import Self

from torch import Tensor

from verifier.data.io.outputs import check_folder, has_marks
from verifier.models.io.folders import VALIDATION_FILE, best_checkpoint, run_settings, validation_of
from verifier.models.io.trained_prompts import read_trained_prompts, write_trained_prompts
from verifier.runtime.console import log
from verifier.runtime.files import write_json
from verifier.runtime.ranks import Ranks
from verifier.training.model_folder import model_card, write_model_folder
from verifier.training.run import checkpoints
from verifier.training.run.checkpoints import RunState
from verifier.training.run.defaults import mixed_problems
from verifier.training.run.hub import Uploader
from verifier.training.run.metrics_log import MetricsLog
from verifier.training.run.resume_checks import with_later_flags
from verifier.training.run.saver import Saver
from verifier.training.run.setup import Inputs
from verifier.training.run.trackers import Tracker
from verifier.training.trainer import Trainer


def check_is_run_folder(folder: Path) -> None:
    if (folder / "config.json").exists():
        is_run = has_marks(folder / "config.json", ['"data_fingerprint"', '"num_steps"'])
    else:
        is_run = any(folder.glob(f"model_*/{checkpoints.STATE_FILE}"))
    check_folder(folder, "train", ["config.json", "metrics.jsonl", "model_[0-9]*"], is_run)


def finished_unsaved(inputs: Inputs) -> bool:
    """Whether this very run has gone to its end before, with saving off."""
    config = inputs.config
    stored = with_later_flags(run_settings(config.run_folder))
    if config.saving.save_every > 0 or stored != _description(inputs):
        return False
    return MetricsLog(config.run_folder).reaches(config.optimizer.num_steps)


class RunFolder:
    def __init__(self, inputs: Inputs, ranks: Ranks) -> None:
        self.inputs, self.ranks, self.path = inputs, ranks, inputs.config.run_folder
        self.metrics = MetricsLog(self.path)
        self.saver = Saver(self.path, ranks)
        self.tracker: Tracker | None = None
        self.uploader: Uploader | None = None
        self._saved_step = inputs.saved.step if inputs.saved else None
        self._best_by = f"val/{inputs.config.validation.best_by.removeprefix('val/')}"

    def __enter__(self) -> Self:
        self.ranks.on_first(self._open)
        return self

    def __exit__(self, *failure: object) -> None:
        self.saver.close()
        if self.tracker:
            self.tracker.close()
        if self.uploader and not any(failure):
            self.uploader.finish()

    def save(self, trainer: Trainer, record: dict[str, float]) -> None:
        """Returns once the state is copied. `saver.wait` waits for the disk."""
        inputs, step = self.inputs, trainer.steps_taken

        def write_model(weights: dict[str, Tensor], folder: Path) -> None:
            card = model_card(trainer.model, inputs.config, inputs.objective, step)
            write_model_folder(folder, trainer.model, weights, inputs.prompt_format, card)
            prompts = inputs.train.index["prompt"][inputs.train.selected]
            write_trained_prompts(folder, {*prompts.tolist(), *read_trained_prompts(inputs.base)})

        state = RunState(
            step=step,
            updates=trainer.optimizer.updates,
            skipped_in_a_row=trainer.optimizer.skipped_in_a_row,
            record=record,
            metrics_bytes=self.ranks.on_first(self.metrics.sync),
            settings=inputs.config.settings,
            fingerprints=inputs.fingerprints,
            tracker_id=self.tracker.id if self.tracker else None,
        )
        self.saver.save(trainer, state, write_model)
        self._saved_step = step

    def log(self, record: dict[str, float], validation: dict[str, float]) -> None:
        """End a step: write its line, and if it has a checkpoint, put its validation there, upload it and prune."""
        self.ranks.run_on_all(lambda: self._log(record, validation))

    def show_best(self) -> None:
        if self.ranks.first and (best := best_checkpoint(self.path)):
            name, first = self._best_by, self.metrics.first()
            before = f", against {first[name]:.3f} before training" if first.get("step") == 0 and name in first else ""
            log.info(f"The best checkpoint is {best.name}, with {name} {validation_of(best)[name]:.3f}{before}")
            if data := self.inputs.validation:
                count = mixed_problems(data) if name == "val/auroc_within" else len(data.problems)
                log.info(f"That is from {count:,} of the held-out problems. `verifier evaluate` tests it on others.")

    def _open(self) -> None:
        config, checkpoint, saved = self.inputs.config, self.inputs.checkpoint, self.inputs.saved
        if checkpoint:
            checkpoints.set_aside_after(self.path, checkpoint)
        elif self.metrics.path.exists():
            log.info("%s has no checkpoint, so the run starts again", self.path)
        self.metrics.cut(saved.metrics_bytes if saved else 0)
        step = saved.step if saved else 0
        if step < config.optimizer.num_steps:  # A finished run keeps the settings that it ran with.
            write_json(self.path / "config.json", _description(self.inputs))
            if config.reporting.track:
                self.tracker = Tracker(config, saved.tracker_id if saved else None, step)
        if config.reporting.push_to_hub:
            self.uploader = Uploader(config.saving.run_name)

    def _log(self, record: dict[str, float], validation: dict[str, float]) -> None:
        self.saver.check()
        if not self.ranks.first:
            return
        self.metrics.append(record | validation)
        if self.tracker:
            self.tracker.log(record | validation)
        if record["step"] == self._saved_step:
            self.saver.then(lambda: self._after_save(self.path / f"model_{record['step']}", validation))

    def _after_save(self, checkpoint: Path, validation: dict[str, float]) -> None:
        config = self.inputs.config
        if validation:
            if self._best_by not in validation:
                log.warning("%s is undefined on this validation set, so --best-by passes this step over", self._best_by)
            write_json(checkpoint / VALIDATION_FILE, validation)
        if self.uploader:
            self.uploader.submit(checkpoint)
        checkpoints.prune(self.path, config.saving.max_keep_ckpts, self.uploader.uploading if self.uploader else None)


def _description(inputs: Inputs) -> dict[str, object]:
    return inputs.config.settings | {"data_fingerprint": inputs.train.fingerprint}
