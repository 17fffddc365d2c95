"""Every command's flags. A flag is one field: its docstring is its help, and its `Annotated` marks are its rules."""

import math
import operator
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from enum import Enum, auto
from numbers import Real
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args, get_origin

from verifier.runtime.errors import UserError, flag


class OnResume(Enum):
    """By default, a resumed run keeps a flag's stored value unless another is given."""

    FIXED = auto()
    """Another value is refused: a step's number would stand for another batch, or the weights for another thing."""
    FORGOTTEN = auto()
    """It is about one launch, and changes no result."""
    NOT_STORED = auto()


FIXED, FORGOTTEN, NOT_STORED = OnResume.FIXED, OnResume.FORGOTTEN, OnResume.NOT_STORED


@dataclass(frozen=True)
class Decides:
    """A change of the flag is named as the cause if this fingerprint differs on resume."""

    fingerprint: str


@dataclass(frozen=True)
class Bounds:
    """On a number, which must also be finite."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def check(self, name: str, value: Any) -> None:
        is_number = isinstance(value, Real)  # numpy's too
        if not (is_number and abs(value) < math.inf):
            raise UserError(f"{flag(name)} must be a finite number, and is {value!r}")
        bounds = {word: limit for word, limit in asdict(self).items() if limit is not None}
        holds = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
        if not all(holds[word](value, limit) for word, limit in bounds.items()):
            rule = " and ".join(f"{word.replace('_', ' ')} {limit}" for word, limit in bounds.items())
            raise UserError(f"{flag(name)} must be {rule}, and is {value}")


FINITE, POSITIVE, NOT_NEGATIVE, COUNT = Bounds(), Bounds(above=0), Bounds(at_least=0), Bounds(at_least=1)
FRACTION, BELOW_ONE = Bounds(at_least=0, at_most=1), Bounds(at_least=0, below=1)


class Flag(NamedTuple):
    name: str
    value: Any
    kind: Any
    marks: tuple[Any, ...]
    """Its own, and its group's."""


@dataclass(frozen=True, kw_only=True)
class Flags:
    """The root of a config. Users see only the flags' names, so no two groups may have the same one."""

    @classmethod
    def of(cls, **values: Any) -> Self:
        return cls().changed(**values)

    def changed(self, **values: Any) -> Self:
        if unknown := values.keys() - self.flat.keys():
            raise TypeError(f"there is no option {min(unknown)!r}")
        return _changed(self, values)

    @property
    def flat(self) -> dict[str, Any]:
        return {each.name: each.value for each in _flags(self)}

    def marked(self, mark: Any) -> list[str]:
        return [each.name for each in _flags(self) if mark in each.marks]

    def __post_init__(self) -> None:
        for name, value, kind, marks in _flags(self):
            if value is None and type(None) in get_args(kind):
                continue
            choices = [x for part in (kind, *get_args(kind)) if get_origin(part) is Literal for x in get_args(part)]
            if choices and value not in choices:
                raise UserError(f"{flag(name)} is one of {', '.join(map(str, choices))}, and not {value}")
            for mark in marks:
                if isinstance(mark, Bounds):
                    mark.check(name, value)


def as_flags(values: dict[str, Any]) -> str:
    return " ".join(flag(name) if value is True else f"{flag(name)} {value}" for name, value in values.items())


def _flags(group: Any, inherited: tuple[Any, ...] = ()) -> Iterator[Flag]:
    for field in fields(group):
        kind, *marks = get_args(field.type) if get_origin(field.type) is Annotated else [field.type]
        value = getattr(group, field.name)
        if is_dataclass(kind):
            yield from _flags(value, (*inherited, *marks))
        else:
            yield Flag(field.name, value, kind, (*inherited, *marks))


def _changed(group: Any, values: dict[str, Any]) -> Any:
    changes = {}
    for field in fields(group):
        if is_dataclass(field.default):
            changes[field.name] = _changed(getattr(group, field.name), values)
        elif field.name in values:
            changes[field.name] = values[field.name]
    return replace(group, **changes)
