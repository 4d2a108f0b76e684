"""A reading is a value or a gap. Absent, unreadable and zero are three different things."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Gap:
    """Why there is no value."""

    kind: Literal["absent", "unreadable", "hung"]
    source: str
    why: str = ""
    fix: str | None = None

    def __str__(self) -> str:
        if self.kind == "absent":
            return f"{self.source} {self.why or 'does not exist'}"
        if self.kind == "hung":
            return f"{self.source} did not answer {self.why}".rstrip()
        return f"cannot read {self.source}: {self.why}"

    def __bool__(self) -> bool:
        raise TypeError(f"a gap is neither true nor false: {self}")


Reading: TypeAlias = T | Gap


class GapError(Exception):
    """Raised by `need`. Whoever runs a probe or a check turns it into `unknown`."""

    def __init__(self, gap: Gap) -> None:
        super().__init__(str(gap))
        self.gap = gap


def need(reading: Reading[T]) -> T:
    """The value, for code that can conclude nothing without it."""
    if isinstance(reading, Gap):
        raise GapError(reading)
    return reading


def known(reading: Reading[T]) -> T | None:
    """The value if there is one, for code that only describes."""
    return None if isinstance(reading, Gap) else reading


def is_absent(reading: object) -> bool:
    return isinstance(reading, Gap) and reading.kind == "absent"


def optional(reading: Reading[T]) -> T | None:
    """None where the source does not exist; like `need` where it exists but gave no value."""
    return None if is_absent(reading) else need(reading)


def parsed(raw: Reading[T], parse: Callable[[T], U], source: str) -> Reading[U]:
    """A parser rejects its input by raising any of the errors that plain Python parsing raises."""
    if isinstance(raw, Gap):
        return raw
    try:
        return parse(raw)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return Gap("unreadable", source, f"unexpected content {str(raw)[:40]!r}")
