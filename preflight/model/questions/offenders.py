"""The request and the answer of `preflight offenders`: which nodes keep failing?"""

from datetime import datetime

from pydantic import Field

from preflight.model.base_record import Record
from preflight.model.problems import State
from preflight.model.questions.common import Basis, HostList


class OffenderQuestion(Record):
    """A request for the nodes that are likeliest to fail again."""

    nodes: HostList | None = Field(None, description="By default, the whole fleet.")


class PastFault(Record):
    """One unbroken period of failure, however many checks saw it."""

    node: str = Field(
        description="Where it happened: another node, if the faulty part has been moved."
    )
    check: str
    component: str
    serial: str | None = Field(
        description="The serial number of the GPU or NIC, if just one was at fault."
    )
    reason: str
    began: datetime
    ended: datetime | None


class Offender(Record):
    """A node with recent faults, ranked by its risk of failing again."""

    node: str
    rank: int = Field(description="Its rank in the whole fleet, from 1.")
    state: State
    risk: float = Field(description="Its faults, weighted by age. It is not a probability.")
    faults: int = Field(description="The number of faults in the last 90 days.")
    relapses: int = Field(
        description="The faults that began within a day of the end of the previous one."
    )
    reasons: list[str]
    latest: list[PastFault] = Field(description="Up to ten faults, the newest first.")


class OffenderPage(Record):
    """One page of the nodes that are likeliest to fail again."""

    offenders: list[Offender] = Field(description="The likeliest to fail again first.")
    total: int = Field(description="The number of offenders on all pages.")
    basis: Basis
    next: int | None
