"""Audits: a random share p of roll-outs goes to the true judge, and is rewarded with v + (y - v) / p.

That is the doubly robust estimator. Its expectation is the true reward y whatever the value v gets wrong, so the policy
gains nothing by fooling the verifier, and a good verifier lowers the variance. This needs neither torch nor numpy.
"""

import asyncio
import inspect
import json
import math
import os
import random
import threading
import warnings
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from verifier.data.transcript import Transcript
from verifier.runtime.errors import RunError, UserError

Judge = Callable[..., Any]
"""As a TRL reward function: from `prompts=`, `completions=` and other columns to a list of numbers, sync or async."""
SHARE = 0.125
WINDOW = 512
"""The metrics are of this many of the latest judged roll-outs."""
MAX_FAILURES_IN_A_ROW = 256


class Audit:
    """Threads may share one. Two with the same `seed` draw alike, so each rank, worker or replica gives its own."""

    def __init__(
        self,
        judge: Judge,
        share: float,
        seed: object,
        path: str | Path | None = None,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        if not 0 < share <= 1:
            raise UserError(f"the audit share must be above 0 and at most 1, and is {share}")
        self.share, self._judge, self._path, self._warn = share, judge, path and Path(path), warn
        self._random, self._lock = random.Random(repr(seed)), threading.Lock()
        self._latest: deque[tuple[float, float]] = deque(maxlen=WINDOW)  # (v, y)
        self._judged = self._failures = self._failures_in_a_row = 0
        self._drifting = False
        self._append("")  # so that a bad path shows now

    def reseed(self, seed: object) -> None:
        self._random.seed(repr(seed))

    def rewards(self, values: Sequence[float], items: Sequence[Transcript], **columns: Any) -> list[float]:
        """A column that is a list with an entry for each roll-out is cut down to the audited ones."""
        rows, arguments = self._draw(items, columns)
        verdicts = self._judge(**arguments) if rows else []
        if inspect.iscoroutine(verdicts):
            verdicts = asyncio.run_coroutine_threadsafe(verdicts, _event_loop(os.getpid())).result()
        return self._correct(values, items, rows, verdicts)

    async def arewards(self, values: Sequence[float], items: Sequence[Transcript], **columns: Any) -> list[float]:
        rows, arguments = self._draw(items, columns)
        verdicts = await asyncio.to_thread(self._judge, **arguments) if rows else []
        return self._correct(values, items, rows, await verdicts if inspect.isawaitable(verdicts) else verdicts)

    def metrics(self) -> dict[str, float]:
        """One that is not yet defined is left out."""
        with self._lock:
            latest, found = list(self._latest), dict[str, float](judged=self._judged, failures=self._failures)
        if latest:
            found["true_accuracy"] = sum(y for _, y in latest) / len(latest)
            found["overestimate"] = sum(v - y for v, y in latest) / len(latest)
        right, wrong = [v for v, y in latest if y >= 0.5], sorted(v for v, y in latest if y < 0.5)
        if right and wrong:
            twice_won = sum(bisect_left(wrong, v) + bisect_right(wrong, v) for v in right)
            found["auroc"] = twice_won / (2 * len(right) * len(wrong))
        return found

    def _draw(self, items: Sequence[Transcript], columns: dict[str, Any]) -> tuple[list[int], dict[str, Any]]:
        """One number of an endless stream for each roll-out, so neither its text nor an earlier visit has a say."""
        with self._lock:
            rows = [row for row in range(len(items)) if self._random.random() < self.share]
        ours = {"prompts": [x.prompt for x in items], "completions": [x.completion for x in items]}
        columns = {"finished": [x.finished for x in items]} | ours | columns
        return rows, {
            name: [cells[row] for row in rows] if isinstance(cells, list) and len(cells) == len(items) else cells
            for name, cells in columns.items()
        }

    def _correct(
        self, values: Sequence[float], items: Sequence[Transcript], rows: list[int], verdicts: Any
    ) -> list[float]:
        try:
            given = {row: math.nan if y is None else float(y) for row, y in zip(rows, verdicts, strict=True)}
        except (TypeError, ValueError) as error:
            raise RunError(f"the judge must return a number or None for each of its {len(rows)} roll-outs") from error
        labels = {row: y for row, y in given.items() if math.isfinite(y)}
        if rows:
            self._record([(values[row], y) for row, y in labels.items()], failures=len(given) - len(labels))
        if labels and self._path:
            self._append("".join(_as_line(items[row], y) for row, y in labels.items()))
        return [v + (labels[row] - v) / self.share if row in labels else v for row, v in enumerate(values)]

    def _record(self, judged: list[tuple[float, float]], failures: int) -> None:
        with self._lock:
            before = self._failures
            self._latest += judged
            self._judged, self._failures = self._judged + len(judged), before + failures
            self._failures_in_a_row = 0 if judged else self._failures_in_a_row + failures
            errors = [v - y for v, y in self._latest]
        if self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            raise RunError(f"the judge has given no verdict on {self._failures_in_a_row} roll-outs in a row")
        if self._failures.bit_length() > before.bit_length():  # at 1, 2, 4, 8, ...
            self._warn(f"the judge has given no verdict on {self._failures} roll-outs, which keep the verifier's value")
        if len(errors) >= 64:
            mean = sum(errors) / len(errors)
            standard_error = math.dist(errors, [mean] * len(errors)) / len(errors)
            if not self._drifting and mean > max(0.05, 4 * standard_error):
                self._drifting = True
                self._warn(
                    f"the verifier overestimates the policy by {mean:.2f} (standard error {standard_error:.2f}): "
                    "it is being fooled, or was trained on another policy. The audit keeps the reward unbiased."
                )
            self._drifting &= mean > standard_error

    def _append(self, text: str) -> None:
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:  # One write, so that processes' lines do not interleave.
                file.write(text.encode())


def _as_line(item: Transcript, label: float) -> str:
    row = {"prompt": item.prompt, "completion": item.completion, "label": label, "finished": item.finished}
    options = {"tools": item.tools, "chat_template_kwargs": item.template_kwargs}
    return json.dumps(row | {name: cell for name, cell in options.items() if cell}, default=_plain) + "\n"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for all calls, since an async judge's connections belong to a loop. A fork needs a new one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="judge", daemon=True).start()
    return loop
