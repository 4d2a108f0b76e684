"""Describes the evidence behind an answer: its age, and what it does not cover."""

from collections.abc import Collection, Iterable
from datetime import datetime

from pydantic import Field

from preflight.model import hostlist
from preflight.model.report import Record, clip
from preflight.model.units import moment

MAX_LIST_CHARACTERS = 200


class Basis(Record):
    """How old an answer's evidence is, and what it does not cover."""

    oldest: datetime | None = Field(description="Null, like `newest`, if there is no evidence.")
    newest: datetime | None
    unseen: list[str] = Field(
        description="One sentence for each thing that the answer does not cover."
    )
    simulated: bool = Field(description="Whether any of the evidence is simulated.")


def basis_of(times: Iterable[float], unseen: Iterable[str], simulated: bool) -> Basis:
    """Build the basis of an answer from the times of its evidence."""
    known = list(times)
    oldest, newest = (moment(min(known)), moment(max(known))) if known else (None, None)
    return Basis(oldest=oldest, newest=newest, unseen=list(unseen), simulated=simulated)


def listed(names: Collection[str]) -> str:
    """Format node names as a host list for a sentence. A long list is counted and cut short."""
    folded = hostlist.fold(names)
    if len(folded) <= MAX_LIST_CHARACTERS:
        return folded
    return f"{len(names):,} nodes ({clip(folded, MAX_LIST_CHARACTERS)})"
