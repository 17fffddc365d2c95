"""Failures that a command reports in one message, with no traceback."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A mistake in the flags or the input. Commands exit with status 2."""


class MissingExtra(UserError, ImportError):
    """An optional package that is needed and not installed."""


class RunError(RuntimeError):
    """Work that cannot go on, such as a full disk or a diverged loss. Commands exit with status 1."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where a mistake found inside the block is."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def require_extra(extra: str, module: str | None = None) -> None:
    if not importlib.util.find_spec(module or extra):
        raise MissingExtra(f"{extra} is not installed. Run: pip install 'value-verifier[{extra}]'")
