"""The result of a read: a value, or a `Gap` that says why there is none.

This keeps absent, unreadable and zero apart, so that missing evidence never passes a check.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from preflight.model.report import Action

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Gap:
    """The reason why a value could not be read, and optionally what to do about it.

    It has no truth value, so that `if reading:` cannot mistake it for data.
    """

    kind: Literal["absent", "unreadable", "hung"]
    source: str
    why: str = ""
    fix: str | None = None
    needs_root: bool = False
    action: Action | None = None  # if `fix` calls for another than is usual for this kind

    def __str__(self) -> str:
        if self.kind == "absent":
            return f"{self.source} {self.why or 'does not exist'}"
        if self.kind == "hung":
            return f"{self.source} did not answer {self.why}".rstrip()
        return f"cannot read {self.source}: {self.why}"

    def __bool__(self) -> bool:
        raise TypeError(f"a gap is neither true nor false: {self}")


Reading: TypeAlias = T | Gap


class Lazy(Generic[T]):
    """A dataclass field that takes the result of `Machine.defer`, and reads it on first use."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, record: object, value: "T | partial[Any]") -> None:
        record.__dict__[self._name] = value

    def __get__(self, record: object, owner: type) -> T:
        if record is None:
            raise AttributeError(self._name)  # tells `dataclass` that the field has no default
        value: T | partial[T] = record.__dict__[self._name]
        if isinstance(value, partial):
            value = record.__dict__[self._name] = value()
        return value


def replace_lazily(record: T, **changes: object) -> T:
    """Return a changed copy as `dataclasses.replace` does, without reading its `Lazy` fields."""
    return type(record)(**vars(record) | changes)


class GapError(Exception):
    """Raised by `need`. The code that runs a probe or a check turns it into `unknown`."""

    def __init__(self, gap: Gap) -> None:
        super().__init__(str(gap))
        self.gap = gap


def need(reading: Reading[T]) -> T:
    """Return the value, or raise GapError. Use it where no conclusion is possible without it."""
    if isinstance(reading, Gap):
        raise GapError(reading)
    return reading


def known(reading: Reading[T]) -> T | None:
    """Return the value, or None for any gap. Use it for details that decide nothing."""
    return None if isinstance(reading, Gap) else reading


def is_absent(reading: object) -> bool:
    """Return whether a reading is a gap whose source does not exist."""
    return isinstance(reading, Gap) and reading.kind == "absent"


def optional(reading: Reading[T]) -> T | None:
    """Return the value, or None if its source does not exist. Raise GapError for other gaps."""
    return None if is_absent(reading) else need(reading)


def parsed(raw: Reading[T], parse: Callable[[T], U], source: str) -> Reading[U]:
    """Apply `parse` to a reading. If it raises a usual parsing error, return a gap instead."""
    if isinstance(raw, Gap):
        return raw
    try:
        return parse(raw)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return Gap("unreadable", source, f"unexpected content {str(raw)[:40]!r}")
