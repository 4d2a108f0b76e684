"""Decides which of a node's snapshots shows a fault as it first appeared, and which to delete."""

from collections.abc import Collection, Sequence
from typing import NamedTuple
from uuid import UUID

from preflight.model.snapshots import MAX_SNAPSHOTS, StoredSnapshot
from preflight.policy.latched_faults import FindingKey


class FaultStart(NamedTuple):
    """When a node began to fail, by the server's clock, and in which boot."""

    time: float
    boot_id: str | None


def first_snapshots(
    snapshots: Sequence[StoredSnapshot], faults: Sequence[FindingKey], start: FaultStart | None
) -> list[StoredSnapshot]:
    """Return the snapshot from when each fault first appeared, if it has one.

    `snapshots` are oldest first. The result is in the order of `faults`, except that those from
    before any reboot come first.
    """
    taken_for = [(snapshot, {fault.key for fault in snapshot.faults}) for snapshot in snapshots]
    before_reboot, others = [], []
    for fault in faults:
        own = [snapshot for snapshot, keys in taken_for if fault in keys]
        # An earlier one of the same boot is from another time that the same part failed.
        if same_boot := [s for s in own if start and s.boot_id == start.boot_id]:
            before_reboot.append(same_boot[-1])
        else:
            since_start = [s for s in own if start and s.received.timestamp() >= start.time]
            others += since_start[:1] or own[-1:]
    return before_reboot + others


def surplus_snapshots(
    ids: Sequence[UUID], firsts: Collection[UUID | None], unsent: Collection[UUID] = ()
) -> list[UUID]:
    """Return the snapshots to delete so that a node is within its limit. `ids` are oldest first.

    The newest always stays. Old ones go first, but those not yet sent go later, and the first
    snapshots of present faults last. Of those the oldest stay, being nearest to the cause.
    """
    ordinary = sorted((id for id in ids[:-1] if id not in firsts), key=lambda id: id in unsent)
    protected = [id for id in reversed(ids[:-1]) if id in firsts]
    return [*ordinary, *protected][: max(len(ids) - MAX_SNAPSHOTS, 0)]
