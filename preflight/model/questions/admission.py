"""The request and the answer of `preflight admit`: may a job run on these nodes?"""

from typing import Literal

from pydantic import Field

from preflight.model.api import AdmissionDecision
from preflight.model.base_record import Record
from preflight.model.comparisons import Alert
from preflight.model.questions.common import HostList, expand_host_list
from preflight.model.questions.selection import Requirements, Selection
from preflight.model.settings import SchedulerName
from preflight.model.units import format_count

UnknownPolicy = Literal["refuse", "admit"]


class AdmissionQuestion(Requirements):
    """A request to admit a job to a set of nodes."""

    nodes: HostList
    unknown: UnknownPolicy | None = Field(
        default=None, description="What to do with a node whose state is unknown."
    )
    replace: bool = Field(False, description="Whether a refusal should offer `replacements`.")
    spares: HostList | None = Field(
        None, description="The nodes to take replacements from. Implies `replace`."
    )

    def names(self) -> list[str]:
        """Return the nodes' names."""
        return expand_host_list(self.nodes)


class Admission(Record):
    """Whether a job may run on all of the nodes, and the decision for each."""

    admit: bool
    exclude: str = Field(description="A host list of the refused nodes.")
    draining: str = Field("", description="A host list of the nodes that Preflight is draining.")
    nodes: dict[str, AdmissionDecision]
    alerts: list[Alert] = Field([], description="Of fabric runs, about these nodes. None refuses.")
    replacements: Selection | None = Field(
        None, description="Set in a refusal, if replacements were asked for."
    )
    scheduler: SchedulerName | None = Field(None, description="The one that the server reads.")

    @property
    def admitted(self) -> list[str]:
        """The nodes that may take the job."""
        return [name for name, decision in self.nodes.items() if decision.admit]

    @property
    def heading(self) -> str:
        """The decision in one line, for the command and the page."""
        total, refused = format_count(len(self.nodes), "node"), len(self.nodes) - len(self.admitted)
        return f"Refused: {refused:,} of {total}" if refused else f"Admitted: {total}"
