"""The heartbeat, which an agent sends in place of a report in which only readings have changed."""

import hashlib
from uuid import UUID

from pydantic import AwareDatetime, Field
from pydantic_core import to_json

from preflight.model.base_record import Int64, NodeName, Record
from preflight.model.report import Report, Sample, Telemetry


class Heartbeat(Record):
    """Says that a node's checks gave the same statuses and actions as in an earlier report.

    Its other fields are those of the report that it replaces.
    """

    id: UUID
    node: NodeName
    time: AwareDatetime
    seq: Int64 = Field(ge=0)
    same_as: UUID = Field(description="The id of the earlier report, which was sent whole.")
    uptime: Sample | None = None
    backlog: bool = False
    telemetry: Telemetry | None = None

    @classmethod
    def from_report(cls, report: Report, same_as: UUID) -> "Heartbeat":
        """Return the heartbeat that replaces a report."""
        return cls.model_validate(dict(report) | {"same_as": same_as})

    def to_report(self, earlier: Report) -> Report:
        """Return the report that this replaces, with the earlier one's messages."""
        fields = {name: value for name, value in self if name != "same_as"}
        return earlier.with_changes(**fields, jobs=None)


def digest_outline(report: Report) -> str | None:
    """Return a digest that is the same for reports that differ only in their readings.

    A test's result or an imported log has none, since no other report can stand for it.
    """
    statuses = [
        "\0".join((f.check, f.component, f.status, f.event or "", f.action or ""))
        for f in report.findings
    ]
    is_test = any(status.startswith("bench.") for status in statuses)
    if is_test or report.measurements or report.checksums or report.imported:
        return None
    identity = report.node, report.machine_id, report.boot_id, report.simulated
    outline = identity, report.inventory, report.expected, report.agent, statuses
    return hashlib.blake2b(to_json(outline), digest_size=16).hexdigest()
