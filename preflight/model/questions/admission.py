"""May a job run on these nodes?"""

from typing import Literal

from pydantic import Field

from preflight.model.api import Decision
from preflight.model.questions.question import HostList, names_in
from preflight.model.questions.selection import Requirements, Selection
from preflight.model.report import Record

UnknownPolicy = Literal["refuse", "admit"]


class AdmissionQuestion(Requirements):
    nodes: HostList
    unknown: UnknownPolicy | None = None
    replace: bool = Field(False, description="Whether a refusal is to offer `replacements`.")
    spares: HostList | None = Field(None, description="To take them from. Implies `replace`.")

    def names(self) -> list[str]:
        return names_in(self.nodes)

    def spare_names(self) -> list[str] | None:
        """Returns the nodes that replacements may come from, or None for the whole fleet."""
        return None if self.spares is None else names_in(self.spares, "spares")


class Admission(Record):
    admit: bool
    exclude: str
    draining: str = Field("", description="A host list: those that we are draining in Slurm.")
    nodes: dict[str, Decision]
    replacements: Selection | None = Field(
        None, description="In a refusal, if they were asked for."
    )
