"""A quick look at the data before torch and the model load, so that most mistakes show at once."""

import time
from pathlib import Path

from verifier.data.columns import Columns
from verifier.data.io.sources import Source
from verifier.data.rows.layouts import read_groups

SECONDS = 0.5


def preflight(data_path: str, columns: Columns) -> None:
    """Check a file's first rows. All of them are checked again later, as is data that is not one file."""
    path, deadline = Path(data_path).expanduser(), time.monotonic() + SECONDS
    for _ in read_groups(Source(data_path, (path,)), columns) if path.is_file() else ():
        if time.monotonic() > deadline:
            return
