"""Why is my job slow?"""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from preflight.model.questions.basis import Basis
from preflight.model.report import Record

JOB_ID = r"^[0-9]{1,20}([_+][0-9]{1,10})?$"

SignKind = Literal["changed", "already", "peers", "later"]


class JobQuestion(Record):
    """Whatever is given here overrides what the hooks told."""

    nodes: str | None = Field(None, description="A host list.")
    start: AwareDatetime | None = Field(None, examples=["2026-01-05T10:00:00Z"])
    end: AwareDatetime | None = None
    run: Annotated[int, Field(ge=1)] | None = Field(
        None, description="Which run of a requeued job or a reused id. The last by default."
    )


class JobRun(Record):
    id: str
    user: str | None
    name: str | None
    nodes: str = Field(description="A host list.")
    node_count: int
    start: datetime
    end: datetime | None = Field(description="Null if no end has been heard of.")
    run: int = Field(description="From 1, among the `runs` that are known under this id.")
    runs: int


class Sign(Record):
    kind: SignKind = Field(
        description="`changed` since the start, was `already` so, differs from its `peers` in "
        "the job, or is on record now that the job has ended (`later`)."
    )
    check: str = Field(description="A check's id, or one like it.")
    message: str


class SharedSign(Sign):
    """Most of the job's nodes show it, so it singles none out. The message is one node's."""

    nodes: str = Field(description="A host list.")


class JobSuspect(Record):
    node: str
    excluded: bool = Field(description="False if its signs are too weak to give up a node for.")
    signs: list[Sign] = Field(description="The weightiest first, and at most 8.")


class SharedSwitch(Record):
    name: str
    suspects: str = Field(description="A host list: the excluded nodes under it.")
    node_count: int = Field(description="How many of the job's nodes are under it.")
    chance: float = Field(description="At most this often would luck gather them so closely.")


class Diagnosis(Record):
    job: JobRun
    summary: str
    stands_out: bool = Field(description="A node is to be excluded, or most changed for the worse.")
    exclude: str = Field(description="A host list, for `sbatch --exclude`.")
    suspects: list[JobSuspect] = Field(description="The likeliest first, and at most 100.")
    suspect_count: int
    shared: list[SharedSign]
    switch: SharedSwitch | None
    basis: Basis

    @property
    def is_informed(self) -> bool:
        """Whether any report is from during the job."""
        return self.basis.newest is not None and self.basis.newest > self.job.start
