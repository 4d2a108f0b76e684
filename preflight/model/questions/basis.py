"""What an answer rests on."""

from collections.abc import Collection, Iterable
from datetime import datetime

from pydantic import Field

from preflight.model import hostlist
from preflight.model.report import Record, clip
from preflight.model.units import moment

LONGEST_LIST = 200  # characters


class Basis(Record):
    """How old the evidence is, and what the answer could not see."""

    oldest: datetime | None = Field(description="Null, like `newest`, if there is no evidence.")
    newest: datetime | None
    unseen: list[str] = Field(description="Each thing that it could not see, for people.")
    simulated: bool = Field(description="Whether any of the evidence is made up.")


def basis_of(times: Iterable[float], unseen: Iterable[str], simulated: bool) -> Basis:
    known = list(times)
    oldest, newest = (moment(min(known)), moment(max(known))) if known else (None, None)
    return Basis(oldest=oldest, newest=newest, unseen=list(unseen), simulated=simulated)


def listed(names: Collection[str]) -> str:
    """For a sentence, which thousands of scattered names would drown."""
    folded = hostlist.fold(names)
    is_short = len(folded) <= LONGEST_LIST
    return folded if is_short else f"{len(names):,} nodes ({clip(folded, LONGEST_LIST)})"
