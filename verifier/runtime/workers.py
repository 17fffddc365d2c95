"""Calls that may hang, crash or raise, made in other processes under a hard time limit."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import pebble


@dataclass(frozen=True)
class Failure:
    reason: str


class Workers:
    def __init__(self, timeout: float, warm_up: Callable[[], object], fork: bool = False) -> None:
        """`warm_up` runs in each new process, so that imports do not count against the limit.

        `fork` is for use inside the user's program, whose main script a spawned process would run again.
        """
        if fork:
            warm_up()  # A child must not import, as another thread may have held that lock.
        count = min(8, max(1, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
        context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        self._pool = pebble.ProcessPool(count, initializer=_start, initargs=[warm_up], context=context)
        self._timeout = timeout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._pool.stop()
        self._pool.join()

    def map(self, function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        """For each tuple of arguments, the result or a `Failure`."""
        results = []
        for future in [self._pool.schedule(function, list(args), timeout=self._timeout) for args in arguments]:
            try:
                results.append(future.result())
            except TimeoutError:
                results.append(Failure(f"no result in {self._timeout:g} s"))
            except (Exception, SystemExit) as error:
                results.append(Failure(f"{type(error).__name__}: {error}"))
        return results


def _start(warm_up: Callable[[], object]) -> None:
    def die_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=die_with_parent, daemon=True).start()
    warm_up()
