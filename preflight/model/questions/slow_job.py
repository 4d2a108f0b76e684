"""The request and the answer of `preflight job`: why is this job slow?"""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from preflight.model.base_record import Record
from preflight.model.questions.common import Basis
from preflight.model.report import CONGESTION_COUNTERS

JOB_ID = r"^[0-9]{1,20}([_+][0-9]{1,10})?$"

JobEvidenceKind = Literal["changed", "already", "peers", "later"]
_KIND_LABELS = {
    "changed": "Changed during the job",
    "already": "Not seen to change",
    "peers": "Unlike the job's other nodes",
    "later": "Open now, after the job",
}


class JobQuestion(Record):
    """A request to diagnose a job. Whatever is given here overrides what the hooks reported."""

    nodes: str | None = Field(None, description="A host list.")
    start: AwareDatetime | None = Field(None, examples=["2026-01-05T10:00:00Z"])
    end: AwareDatetime | None = None
    run: Annotated[int, Field(ge=1)] | None = Field(
        None, description="Which run of a requeued job or a reused id. The last by default."
    )


class JobRun(Record):
    """Where and when a job ran. A requeued job has several runs."""

    id: str
    user: str | None
    name: str | None
    nodes: str = Field(description="A host list.")
    node_count: int
    start: datetime
    end: datetime | None = Field(description="Null if no end has been reported.")
    run: int = Field(description="Which of the `runs` with this job id it is, from 1.")
    runs: int


class JobEvidence(Record):
    """One piece of evidence that a node is slowing the job."""

    kind: JobEvidenceKind = Field(
        description="`changed` since the start, was `already` so, differs from its `peers` in "
        "the job, or is on record now that the job has ended (`later`)."
    )
    check: str = Field(description="The id of a check, or a topic in the same form.")
    message: str

    @property
    def label(self) -> str:
        """The kind in words, for the command and the page."""
        return _KIND_LABELS[self.kind]


class SharedJobEvidence(JobEvidence):
    """Evidence that most of the job's nodes share.

    It singles out none of them. The message is one node's.
    """

    nodes: str = Field(description="A host list.")


class JobSuspect(Record):
    """A node that may be slowing the job, and the evidence against it."""

    node: str
    excluded: bool = Field(description="False if the evidence is too weak to exclude the node.")
    signs: list[JobEvidence] = Field(description="Up to 8 pieces of evidence, the strongest first.")


class SharedSwitch(Record):
    """A switch under which the suspects are concentrated."""

    name: str
    suspects: str = Field(description="A host list: the excluded nodes under it.")
    node_count: int = Field(description="How many of the job's nodes are under it.")
    chance: float = Field(
        description="An upper bound on the chance that they are so concentrated by luck."
    )


class CongestionRates(Record):
    """How much a counter rose per minute on one rail of some nodes."""

    median: float
    worst: float
    worst_node: str
    node_count: int = Field(description="On how many nodes it was read.")


class RailCongestion(Record):
    """One congestion counter on one rail, over the job's run. It counts against no node."""

    counter: str = Field(description=f"One of {', '.join(CONGESTION_COUNTERS)}.")
    rail: str = Field(description="The name of the RDMA port on each node.")
    job: CongestionRates | None = Field(description="Null if it was not read.")
    others: CongestionRates | None = Field(
        description="The same for a sample of the nodes outside the job, busy or idle."
    )
    outliers: str = Field(description="A host list: the job's nodes that are far above its others.")

    @property
    def label(self) -> str:
        return CONGESTION_COUNTERS.get(self.counter, self.counter)


class Diagnosis(Record):
    """The nodes that may be slowing a job, and which of them to exclude."""

    job: JobRun
    summary: str
    stands_out: bool = Field(
        description="Whether a node is to be excluded, or most nodes changed for the worse."
    )
    exclude: str = Field(description="A host list, for `sbatch --exclude`.")
    suspects: list[JobSuspect] = Field(description="Up to 100 suspects, the likeliest first.")
    suspect_count: int
    shared: list[SharedJobEvidence]
    switch: SharedSwitch | None
    congestion: list[RailCongestion] = Field(
        [], description="A counter that was read on none of the job's ports is left out."
    )
    basis: Basis

    @property
    def switch_note(self) -> str:
        """Whether the excluded nodes share a switch, in words. Empty unless there are several."""
        if switch := self.switch:
            return (
                f"{switch.suspects} share switch {switch.name}, which has {switch.node_count:,} of "
                f"the job's {self.job.node_count:,} nodes. That is unlikely to be chance."
            )
        if sum(suspect.excluded for suspect in self.suspects) > 1:
            return "The suspect nodes are not concentrated under any known switch."
        return ""

    @property
    def has_reports_from_job(self) -> bool:
        """Whether any report is from during the job."""
        return self.basis.newest is not None and self.basis.newest > self.job.start
