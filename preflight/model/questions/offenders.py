"""Which nodes keep failing?"""

from datetime import datetime

from pydantic import Field

from preflight.model.problems import State
from preflight.model.questions.basis import Basis
from preflight.model.questions.question import HostList, names_in
from preflight.model.report import Record


class OffenderQuestion(Record):
    nodes: HostList | None = Field(None, description="By default, the whole fleet.")

    def names(self) -> list[str] | None:
        """Returns the nodes' names, or None for the whole fleet."""
        return None if self.nodes is None else names_in(self.nodes)


class PastFault(Record):
    """One unbroken time of failing, however many checks saw it."""

    node: str = Field(description="Where it happened. Another node, if it came with a part.")
    check: str
    component: str
    serial: str | None = Field(description="Of the GPU or NIC, if just one was at fault.")
    reason: str
    began: datetime
    ended: datetime | None


class Offender(Record):
    node: str
    rank: int = Field(description="In the whole fleet, from 1.")
    state: State
    risk: float = Field(description="Its faults, weighted by age. It is not a probability.")
    faults: int = Field(description="In the last 90 days.")
    relapses: int = Field(description="Those that began within a day of the end of the last.")
    reasons: list[str]
    latest: list[PastFault] = Field(description="Up to ten, the newest first.")


class OffenderPage(Record):
    offenders: list[Offender] = Field(description="The likeliest to fail again first.")
    total: int = Field(description="On all pages.")
    basis: Basis
    next: int | None
