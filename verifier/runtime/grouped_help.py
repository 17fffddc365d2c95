"""`--help` under headings, for a config whose flags are too many for one list."""

import ast
import inspect
import shutil
import textwrap
from collections.abc import Iterator
from dataclasses import Field, fields
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin

from verifier.runtime.errors import flag

_INDENT = " " * 6


def grouped_help(prog: str, schema: Any, groups: dict[str, str]) -> str:
    """`groups` has the names of the fields under each heading, with spaces between them."""
    by_name, meanings = {field.name: field for field in fields(schema)}, dict(_docstrings(schema))
    width = min(120, shutil.get_terminal_size().columns)
    lines = [f"usage: {prog} [--help] [FLAGS]", "", textwrap.fill(schema.__doc__, width)]
    for heading, names in groups.items():
        lines += ["", f"{heading}:"]
        for name in names.split():
            lines.append(f"  {_usage(by_name[name])}")
            text = " ".join(meanings[name].split())
            lines += textwrap.wrap(
                text, width, initial_indent=_INDENT, subsequent_indent=_INDENT, break_on_hyphens=False
            )
    return "\n".join(lines) + "\n"


def _usage(field: Field[Any]) -> str:
    if field.type is bool:
        return f"{flag(field.name)}, {flag(f'no_{field.name}')}  (default: {'on' if field.default else 'off'})"
    default = "" if field.default in (None, ()) else f"  (default: {field.default})"
    return f"{flag(field.name)} {_placeholder(field.type)}{default}"


def _placeholder(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "{" + ",".join(map(str, get_args(kind))) + "}"
    if get_args(kind):  # a tuple of any length, or a type that may be None
        return _placeholder(get_args(kind)[0]) + " ..." * (get_origin(kind) is tuple)
    return kind.__name__.upper()


def _docstrings(schema: Any) -> Iterator[tuple[str, str]]:
    """Python keeps no docstring of a field, so they are read from the source."""
    for base in schema.__mro__[-2::-1]:
        definition: Any = ast.parse(inspect.getsource(base)).body[0]
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    yield name, text
