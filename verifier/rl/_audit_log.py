"""What an audit has seen: its metrics, its warnings and its file of judged roll-outs."""

import json
import threading
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from verifier.rl._audit_metrics import window_metrics
from verifier.rl._batch import RewardBatch
from verifier.runtime.errors import RunError

WINDOW = 512
"""The metrics are of this many of the latest judged roll-outs."""
MIN_FOR_WARNINGS = 64
MAX_FAILURES_IN_A_ROW = 256
_UNFINISHED = 2  # `verifier.data.labels` needs numpy.


class AuditLog:
    def __init__(self, share: float, path: str | Path | None, warn: Callable[[str], None]) -> None:
        self._share, self._path, self._warn = share, Path(path) if path else None, warn
        self._lock = threading.Lock()
        self._latest: deque[tuple[float, float]] = deque(maxlen=WINDOW)  # (v, y)
        self._window: dict[str, float] = {}
        self._judged = self._failures = self._failures_in_a_row = 0
        self._overestimating = self._no_better = False
        self._append("")  # so that a bad path shows now

    def metrics(self) -> dict[str, float]:
        return {"judged": self._judged, "failures": self._failures} | self._window

    def record(self, values: Sequence[float], batch: RewardBatch, verdicts: dict[int, float | None]) -> None:
        """Validation is left out, so that it never reaches the next verifier's training. Its failures count."""
        if not verdicts:
            return
        given = {row: y for row, y in verdicts.items() if y is not None}
        kept = {row: y for row, y in given.items() if row not in batch.validation}
        with self._lock:
            self._count_failures(len(verdicts) - len(given), any_verdict=bool(given))
            if kept:
                self._judged += len(kept)
                self._latest += [(values[row], y) for row, y in kept.items()]
                self._window = window_metrics(self._latest)
                if len(self._latest) >= MIN_FOR_WARNINGS:
                    self._warn_of_overestimate()
                    self._warn_of_mse_ratio()
        if kept and self._path:
            self._append("".join(self._as_line(batch, row, values[row], y) for row, y in kept.items()))

    def _count_failures(self, count: int, any_verdict: bool) -> None:
        before = self._failures
        self._failures += count
        self._failures_in_a_row = 0 if any_verdict else self._failures_in_a_row + count
        if self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            raise RunError(f"the judge has given no verdict on {self._failures_in_a_row} roll-outs in a row")
        if self._failures.bit_length() > before.bit_length():  # at 1, 2, 4, 8, ...
            self._warn(f"the judge has given no verdict on {self._failures} roll-outs, which count as wrong")

    def _warn_of_overestimate(self) -> None:
        """Once, and again only after it has gone."""
        mean, low, high = (self._window[f"overestimate{end}"] for end in ("", "_low", "_high"))
        if not self._overestimating and mean > max(0.05, high - low):  # That is about four standard errors.
            self._overestimating = True
            self._warn(
                f"the verifier overestimates the policy by {mean:.2f} (95% interval {low:.2f} to {high:.2f}): "
                "it is being fooled, or was trained on another policy. The audit keeps the reward unbiased."
            )
        self._overestimating &= low > 0

    def _warn_of_mse_ratio(self) -> None:
        if "mse_ratio" not in self._window:
            return
        ratio, low, high = (self._window[f"mse_ratio{end}"] for end in ("", "_low", "_high"))
        if not self._no_better and ratio >= 1:
            self._no_better = True
            self._warn(
                f"the verifier's mse_ratio is {ratio:.2f} (95% interval {low:.2f} to {high:.2f}) on the latest "
                f"{len(self._latest)} judged roll-outs. At 1 or more a constant does as well: train it on this policy."
            )
        self._no_better &= high >= 1

    def _as_line(self, batch: RewardBatch, row: int, value: float, verdict: float) -> str:
        item = batch.roll_outs[row]
        fields = {
            "prompt": item.prompt,
            "completion": item.completion,
            "label": verdict if item.finished else _UNFINISHED,
            "finished": item.finished,
            "value": value,
            "verdict": verdict,
            "p": self._share,
            "step": batch.step,
        }
        options = {"tools": item.tools, "chat_template_kwargs": item.template_kwargs}
        return json.dumps(fields | {name: cell for name, cell in options.items() if cell}, default=_plain) + "\n"

    def _append(self, text: str) -> None:
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:  # One write, so that processes' lines do not interleave.
                file.write(text.encode())


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
