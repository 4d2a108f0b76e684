"""Follows a node's GPUs and NICs from one inventory to the next: missing, moved or replaced."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from preflight.model.report import (
    MAX_TEXT,
    WHOLE_NODE,
    ExpectedParts,
    Finding,
    GpuInfo,
    Inventory,
    NicInfo,
    Report,
    Status,
    clip,
)
from preflight.model.serial_numbers import real_serial

GPU_MISSING, NIC_MISSING = "gpu.missing", "rdma.missing"
NO_PARTS = Inventory()
LISTED_PARTS = 8

Device = TypeVar("Device", GpuInfo, NicInfo)


@dataclass
class PartChanges:
    """What one report changes in a node's parts."""

    inventory: Inventory | None
    missing: Inventory
    # A part's old name or address, and its new one or its replacement's. None if it has left the
    # node for good.
    moves: dict[str, str | None] = field(default_factory=dict)
    # The same for each part by itself, since a neighbour may have had its name meanwhile.
    moves_by_serial: dict[str | None, dict[str, str | None]] = field(default_factory=dict)
    replaced: set[str] = field(default_factory=set)  # the new parts' names and addresses
    findings: list[Finding] = field(default_factory=list)  # whether any part is missing

    def follow(self, finding: Finding, serial: str | None = None) -> Finding | None:
        """Return the finding under its part's new name, or None if that part has left."""
        component = self.new_name(finding.component, serial)
        return None if component is None else finding.but(component=component)

    def new_name(self, component: str, serial: str | None = None) -> str | None:
        moves = self.moves_by_serial.get(serial, self.moves) if serial else self.moves
        if component in moves:
            return moves[component]
        device, _, port = component.rpartition(":")  # a NIC's second port is `mlx5_0:2`
        if device in moves:
            return moves[device] and f"{moves[device]}:{port}"
        return component


def compare_parts(had: Inventory | None, missing: Inventory, report: Report) -> PartChanges:
    """Compare a report's inventory with the last one and with the parts that were missing then.

    A list that the node could not read, or did not send, says nothing, and the last one stands.
    """
    has, expected = report.inventory, report.expected or ExpectedParts()
    if has is None or had is None:
        return PartChanges(has or had, missing)
    changes = PartChanges(has, missing)
    if (had.gpus, had.nics, missing) == (has.gpus, has.nics, NO_PARTS):
        return changes
    for kind, check, read_by, count in (
        ("gpus", GPU_MISSING, "gpu.presence", expected.gpus),
        ("nics", NIC_MISSING, "rdma.link", expected.nics),
    ):
        before, now = getattr(had, kind), getattr(has, kind)
        if kind not in has.model_fields_set or _is_unreadable(report, read_by):
            changes.inventory = has = has.but(**{kind: before})
            continue
        lost = _pair_up([*before, *getattr(missing, kind)], now, changes)
        is_enough = count is not None and len(now) >= count
        accepted = [part for part in lost if is_enough or names_of(part)[0] in expected.ignored]
        changes.moves = removal_of(accepted, has) | changes.moves
        lost = [part for part in lost if part not in accepted]
        changes.moves_by_serial |= {part.serial: {} for part in lost}
        changes.missing = changes.missing.but(**{kind: lost})
        changes.findings.append(_finding(check, len(now), lost))
    return changes


def removal_of(parts: Iterable[GpuInfo | NicInfo], has: Inventory) -> dict[str, str | None]:
    """Return the moves by which these parts leave. A name that another has taken is left out."""
    in_use = {name for part in devices_in(has) for name in names_of(part)}
    return {name: None for part in parts for name in names_of(part) if name not in in_use}


def devices_in(inventory: Inventory | None) -> list[GpuInfo | NicInfo]:
    return [*inventory.gpus, *inventory.nics] if inventory else []


def names_of(part: GpuInfo | NicInfo) -> tuple[str, str]:
    """Return a part's name and its address. A finding may use either."""
    return (part.pci, part.pci) if isinstance(part, GpuInfo) else (part.name, part.pci or part.name)


def _is_unreadable(report: Report, check: str) -> bool:
    return any(
        (finding.status, finding.component) == (Status.UNKNOWN, WHOLE_NODE)
        and (finding.check == check or finding.area == "bench")
        for finding in report.findings
    )


def _pair_up(old: Sequence[Device], new: Sequence[Device], changes: PartChanges) -> list[Device]:
    """Match old parts with new ones, note how each has changed, and return those left over.

    Serial numbers come first, since a neighbour can take the address of a part that has gone.
    """
    keys: list[Callable[[Device], object]] = [
        lambda part: real_serial(part.serial) or id(part),
        lambda part: names_of(part)[1],
        lambda part: None,
    ]
    for key in keys:
        free = defaultdict[object, deque[Device]](deque)
        for part in new:
            free[key(part)].append(part)
        unmatched = []
        for part in old:
            if free[key(part)]:
                _note_change(part, free[key(part)].popleft(), changes)
            else:
                unmatched.append(part)
        old, new = unmatched, [part for parts in free.values() for part in parts]
    return list(old)


def _note_change(old: Device, new: Device, changes: PartChanges) -> None:
    names = zip(names_of(old), names_of(new), strict=True)
    moves: dict[str, str | None] = {before: after for before, after in names if before != after}
    changes.moves |= moves
    changes.moves_by_serial[old.serial] = moves
    serials = real_serial(old.serial), real_serial(new.serial)
    if all(serials) and serials[0] != serials[1]:
        changes.replaced.update(names_of(new))


def _finding(check: str, present: int, lost: Sequence[Device]) -> Finding:
    if not lost:
        return Finding(check=check, status=Status.PASS)
    named = [names_of(p)[0] + (f" (serial {p.serial})" if p.serial else "") for p in lost]
    listed = ", ".join(named[:LISTED_PARTS]) + ", ..." * (len(named) > LISTED_PARTS)
    kind = "GPUs" if check == GPU_MISSING else "NICs"
    seen = f"{present} {kind}, expected the {present + len(lost)} that it had; missing {listed}"
    remedy = "Check that the driver is loaded, then power-cycle the node and reseat the part."
    return Finding(check=check, status=Status.FAIL, message=clip(seen, MAX_TEXT), remedy=remedy)
