"""What agent harnesses leave on disk, as a row for each trial: its chat, its `label`, and its task as `trial_of`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from verifier.data.columns import Columns
from verifier.data.io.harnesses import harbor, inspect_ai, tau2
from verifier.runtime.console import warn_once


def trials_in(found: Any, path: Path, columns: Columns) -> Iterator[Any]:
    """The rows that one object of a file stands for. Most stand for themselves."""
    harness = next((x for x in (tau2, inspect_ai, harbor) if isinstance(found, dict) and x.matches(found)), None)
    if not harness:
        yield found
        return
    for name, row, chat in harness.trials(found, path):
        if chat is None:
            warn_once(f"{name}: the trial ended before the agent's first reply, and is not read")
        else:
            yield row | {(columns.messages_key or "messages").split(",")[0]: chat}
