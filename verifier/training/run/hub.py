"""Uploads to the Hugging Face hub that neither hold up training nor end it."""

import threading
from pathlib import Path
from queue import SimpleQueue

from huggingface_hub import HfApi

from verifier.models.io.folders import MANIFEST_FILE, STATE_FILE, VALIDATION_FILE, weight_files
from verifier.runtime.console import log
from verifier.training.run.checkpoints import OPTIMIZER_FOLDER

_PATIENCE, _SLOWEST_RATE = 60, 5e6  # seconds, bytes a second


class Uploader:
    """Uploads in a thread. When it falls behind, it skips to the newest checkpoint."""

    def __init__(self, repository: str) -> None:
        self._repository = repository
        self._queue: SimpleQueue[Path | None] = SimpleQueue()
        self._newest: Path | None = None
        self.uploading: Path | None = None
        self._thread = threading.Thread(target=self._work, name="uploader", daemon=True)
        self._thread.start()

    def submit(self, checkpoint: Path) -> None:
        self._newest = checkpoint
        self._queue.put(checkpoint)

    def finish(self) -> None:
        """Wait for the last upload, but not for ever: the GPUs are still held."""
        self._queue.put(None)
        size = sum(file.stat().st_size for file in weight_files(self._newest)) if self._newest else 0
        self._thread.join(_PATIENCE + size / _SLOWEST_RATE)
        if self._thread.is_alive():
            log.warning("gave up waiting for the hub. Run the same command again to upload %s", self._newest)

    def _work(self) -> None:
        while checkpoint := self._queue.get():
            self.uploading = checkpoint
            if checkpoint == self._newest:
                self._upload(checkpoint)
            self.uploading = None

    def _upload(self, checkpoint: Path) -> None:
        try:
            hub = HfApi()
            repository = hub.create_repo(self._repository, private=True, exist_ok=True).repo_id
            hub.upload_folder(
                repo_id=repository,
                folder_path=checkpoint,
                commit_message=checkpoint.name,
                ignore_patterns=[f"{OPTIMIZER_FOLDER}/*", STATE_FILE, MANIFEST_FILE],
                delete_patterns=VALIDATION_FILE,  # An earlier step's metrics must not stay beside these weights.
            )
            log.info("Uploaded %s to %s", checkpoint.name, repository)
        except Exception as error:
            log.warning("could not upload %s to the hub; training is not affected: %s", checkpoint.name, error)
