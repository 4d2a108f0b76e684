"""Keeps each latched event under its part's serial number, for the node that the part goes to."""

from sqlalchemy import Connection, delete, select

from preflight.policy.events import Latch, with_latches
from preflight.policy.evidence import Evidence
from preflight.policy.parts import devices_in, names_of
from preflight_server.store.sql import among, upsert
from preflight_server.store.tables import part_faults


def carry(connection: Connection, before: Evidence, after: Evidence) -> Evidence:
    """Record the events that began or were cleared, and latch those that new parts bring along."""
    if before.events.latched or after.events.latched:
        _record(connection, before, after)
    if before.inventory is after.inventory:
        return after
    new = {part.serial: names_of(part)[1] for part in devices_in(after.inventory) if part.serial}
    for part in devices_in(before.inventory):
        new.pop(part.serial or "", None)
    if not new:
        return after
    query = select(part_faults.c.body).where(
        among(part_faults.c.serial), part_faults.c.is_simulated == after.simulated
    )
    brought = [
        entry.but(finding=entry.finding.but(component=new[entry.serial or ""]))
        for entry in map(Latch.model_validate_json, connection.scalars(query, {"names": list(new)}))
        if entry.serial not in _by_serial(after)
    ]
    return after.but(events=with_latches(after.events, brought))


def _record(connection: Connection, before: Evidence, after: Evidence) -> None:
    old, new = _by_serial(before), _by_serial(after)
    rows = [
        {"serial": serial, "is_simulated": after.simulated, "body": entry.model_dump_json()}
        for serial, entry in new.items()
        if serial not in old
    ]
    upsert(connection, part_faults, rows)
    # What a replacement passes clears the node, and not the part that has left it.
    fitted = {part.serial for part in devices_in(after.inventory)}
    if cleared := [serial for serial in old.keys() - new.keys() if serial in fitted]:
        theirs = among(part_faults.c.serial) & (part_faults.c.is_simulated == after.simulated)
        connection.execute(delete(part_faults).where(theirs), {"names": cleared})


def _by_serial(evidence: Evidence) -> dict[str, Latch]:
    return {entry.serial: entry for entry in evidence.events.latched if entry.serial}
