"""Follows the node's faults from one report to the next, to tell which still need a snapshot."""

from collections.abc import Collection
from uuid import UUID

from preflight.model.api import Receipt
from preflight.model.base_record import MAX_TEXT, Record, clip
from preflight.model.parts import NodeParts, Part
from preflight.model.problems import describe_finding
from preflight.model.report import Report, Status
from preflight.model.snapshots import MAX_FAULTS, MAX_PARTS, SnapshotFault
from preflight.policy.latched_faults import FindingKey, finding_key

FORGET_SECONDS = 3600  # a fault that has been gone for this long is a new one when it returns


class TrackedFault(SnapshotFault):
    """A fault that is open, or has ended recently."""

    boot_id: str | None  # the last boot that had it
    has_snapshot: bool = False  # of that boot
    first_snapshot: UUID | None = None
    ended_at: float | None = None


class TrackedFaults(Record):
    """The node's faults, and which of them have a snapshot."""

    faults: tuple[TrackedFault, ...] = ()
    # What the first receipt of this boot listed and the node has not shown since. A latched fault
    # or a straggler outlives a reboot, and is not new for that.
    inherited: frozenset[FindingKey] = frozenset()
    inherited_by: str | None = ""  # that boot's id

    @property
    def first_snapshots(self) -> set[UUID | None]:
        """The first snapshot of each open fault."""
        return {fault.first_snapshot for fault in self.faults if fault.ended_at is None}

    def due(self, boot_id: str | None) -> list[SnapshotFault]:
        """Return the faults that are open in this boot, and have no snapshot of it."""
        return [
            SnapshotFault(**dict(fault))
            for fault in self.faults
            if fault.boot_id == boot_id and fault.ended_at is None and not fault.has_snapshot
        ][:MAX_FAULTS]

    def after_snapshot(self, id: UUID, keys: Collection[FindingKey]) -> "TrackedFaults":
        """Record that a snapshot was taken for these faults."""
        faults = (
            fault.with_changes(has_snapshot=True, first_snapshot=fault.first_snapshot or id)
            if fault.key in keys
            else fault
            for fault in self.faults
        )
        return self.with_changes(faults=tuple(faults))

    def after_report(self, report: Report, receipt: Receipt | None, now: float) -> "TrackedFaults":
        """Apply the faults that a receipt lists. With none, add the report's own failures."""
        failed = (finding for finding in report.findings if finding.status is Status.FAIL)
        seen = {finding_key(finding): describe_finding(finding) for finding in failed}
        inherited, inherited_by = self.inherited - seen.keys(), self.inherited_by
        if receipt:
            causes = [cause for cause in receipt.concerns if cause.kind in ("fault", "boot")]
            still_open = {(cause.check, cause.component): cause.why for cause in causes}
            if inherited_by != report.boot_id:
                lasting = frozenset((c.check, c.component) for c in causes if c.is_lasting)
                inherited, inherited_by = lasting.difference(seen), report.boot_id
            inherited = inherited.intersection(still_open)
            seen = {key: why for key, why in still_open.items() if key not in inherited}
        else:  # only a receipt can say that a fault has ended
            still_open = {f.key: f.why for f in self.faults if f.ended_at is None} | seen

        faults = {
            f.key: f.with_changes(ended_at=None if f.key in still_open else f.ended_at or now)
            for f in self.faults
            if f.ended_at is None or now - f.ended_at < FORGET_SECONDS
        }
        for (check, component), why in seen.items():
            known = faults.get((check, component))
            if known is None or known.boot_id != report.boot_id:
                faults[check, component] = TrackedFault(
                    check=check,
                    component=component,
                    why=clip(why, MAX_TEXT),
                    parts=_blamed_parts((check, component), report, receipt),
                    boot_id=report.boot_id,
                    first_snapshot=known.first_snapshot if known else None,
                )
        return TrackedFaults(
            faults=tuple(faults.values()), inherited=inherited, inherited_by=inherited_by
        )


def _blamed_parts(key: FindingKey, report: Report, receipt: Receipt | None) -> list[Part]:
    """Return the parts at fault. The server also knows those that have gone."""
    if receipt:
        parts = [cause.part for cause in receipt.concerns if (cause.check, cause.component) == key]
    else:
        parts = [NodeParts.from_report(report).find(key[1])]
    return list(dict.fromkeys(filter(None, parts)))[:MAX_PARTS]
