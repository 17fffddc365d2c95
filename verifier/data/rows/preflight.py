"""A look at a source's first rows: to show most mistakes before torch loads, and to say how it is read."""

import time
from itertools import islice
from pathlib import Path

import numpy as np

from verifier.data.columns import Columns
from verifier.data.io.sources import Source
from verifier.data.rows.layouts import Group, read_groups
from verifier.data.rows.messages import is_list_of
from verifier.runtime.console import log

SECONDS = 0.5


def preflight(data_path: str, columns: Columns) -> None:
    """Check a file's first rows. All of them are checked again later, as is data that is not one file."""
    path, deadline = Path(data_path).expanduser(), time.monotonic() + SECONDS
    for _ in read_groups(Source(data_path, (path,)), columns) if path.is_file() else ():
        if time.monotonic() > deadline:
            return


def advise(source: Source, columns: Columns) -> None:
    for group in islice(read_groups(source, columns), 1):
        roles = ", ".join(f"{role} in {key!r}" for role, key in group.layout.items())
        log.info("Layout of %s: %s, with %s", source.name, _name_of_layout(group), roles)
        # TRL's layout for steps has the column names of our layout for groups, so only the user can tell them apart.
        if (key := group.layout.get("completion")) and is_list_of(group.row[key], str):
            reading = "the steps of one solution, as --steps says"
            if not columns.steps:
                reading = "separate roll-outs of one prompt. If they are one solution's steps, pass --steps"
            log.info("Reading each list in column %r as %s.", key, reading)


def _name_of_layout(group: Group) -> str:
    if group.is_preference or "messages" in group.layout:
        return "preferences" if group.is_preference else "chat"
    if any(isinstance(item.completion, np.ndarray) for item in group.transcripts):
        return "tokens"
    return "steps" if any(x.step_ends for x in group.transcripts) else "flat text" if group.flat else "grouped text"
