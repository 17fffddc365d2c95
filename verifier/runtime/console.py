"""What the user sees: plain log lines, tables, and a progress bar where there is a terminal."""

import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column, Table

log = logging.getLogger("verifier")
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(("warning: " if record.levelno >= logging.WARNING else "") + printable(self.format(record)))


def printable(text: str) -> str:
    """With control characters spelt out, so that a terminal shows the user's text and does not obey it."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def start_logging(first_rank: bool, debug: bool) -> None:
    """Only rank 0 speaks, and the libraries keep quiet, unless debugging."""
    log.handlers = [_ConsoleHandler()]
    log.propagate = False
    log.setLevel(logging.DEBUG if debug else logging.INFO if first_rank else logging.ERROR)
    if not debug:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        if not (first_rank and console.is_terminal):
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
            os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


@cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.3f}"
        return "-" if value is None else f"{value:,}" if isinstance(value, int) else printable(str(value))

    if log.isEnabledFor(logging.INFO):
        columns = [Column(name, justify="right" if i else "left", overflow="fold") for i, name in enumerate(header)]
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
        for row in rows:
            table.add_row(*map(cell, row))
        console.print(f"\n{title}")
        console.print(table, "", soft_wrap=False)


@contextmanager
def progress(total: int | None, every: float, lasting: bool = False) -> Iterator[Callable[[int, str], None]]:
    """Yields `report(done, text)`: a bar on a terminal; in a log, a line at most once in `every` seconds.

    With `lasting`, the bar stays when the work is done, and a log has the first and the last line.
    """
    if console.is_terminal and log.isEnabledFor(logging.INFO):
        status = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False))
        with Progress(BarColumn(bar_width=12), status, console=console, transient=not lasting) as bar:
            task = bar.add_task("", total=total)
            yield lambda done, text: bar.update(task, completed=done, description=printable(text))
        return

    last_line = -math.inf if lasting else time.monotonic()

    def report(done: int, text: str) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= every or (lasting and done == total):
            last_line = time.monotonic()
            log.info(text)

    yield report
