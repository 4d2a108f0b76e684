"""Follows a node's GPUs and NICs from one inventory to the next: missing, moved or replaced."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from preflight.model.base_record import MAX_TEXT, clip
from preflight.model.hardware import valid_serial
from preflight.model.report import (
    WHOLE_NODE,
    ExpectedParts,
    Finding,
    GpuInfo,
    Inventory,
    NicInfo,
    Report,
    Status,
)
from preflight.model.units import format_count

GPU_MISSING, NIC_MISSING = "gpu.missing", "rdma.missing"
NO_PARTS = Inventory()
MAX_LISTED_PARTS = 8

Device = TypeVar("Device", GpuInfo, NicInfo)


@dataclass
class PartChanges:
    """What one report changes about a node's parts."""

    inventory: Inventory | None
    missing: Inventory
    # Maps a part's old name or address to its new one, or to its replacement's. None means that
    # the part has left the node for good.
    moves: dict[str, str | None] = field(default_factory=dict)
    # The same for each serial number, since a neighbour may have had the part's name meanwhile.
    moves_by_serial: dict[str | None, dict[str, str | None]] = field(default_factory=dict)
    replaced: set[str] = field(default_factory=set)  # the new parts' names and addresses
    findings: list[Finding] = field(default_factory=list)  # on whether any part is missing

    def follow(self, finding: Finding, serial: str | None = None) -> Finding | None:
        """Return the finding under its part's new name, or None if that part has left."""
        component = self.new_name(finding.component, serial)
        return None if component is None else finding.with_changes(component=component)

    def new_name(self, component: str, serial: str | None = None) -> str | None:
        """Return a component's new name, or None if its part has left the node."""
        moves = self.moves_by_serial.get(serial, self.moves) if serial else self.moves
        if component in moves:
            return moves[component]
        device, _, port = component.rpartition(":")  # a NIC's second port is `mlx5_0:2`
        if device in moves:
            return moves[device] and f"{moves[device]}:{port}"
        return component


def compare_parts(previous: Inventory | None, missing: Inventory, report: Report) -> PartChanges:
    """Compare a report's inventory with the previous one, and with the parts that were missing.

    Where the node could not read a list of parts, or did not send it, the previous list is kept.
    """
    inventory, expected = report.inventory, report.expected or ExpectedParts()
    if inventory is None or previous is None:
        return PartChanges(inventory or previous, missing)
    changes = PartChanges(inventory, missing)
    if (previous.gpus, previous.nics, missing) == (inventory.gpus, inventory.nics, NO_PARTS):
        return changes
    for kind, check, reading_check, count in (
        ("gpus", GPU_MISSING, "gpu.presence", expected.gpus),
        ("nics", NIC_MISSING, "rdma.link", expected.nics),
    ):
        before, present = getattr(previous, kind), getattr(inventory, kind)
        if kind not in inventory.model_fields_set or _is_unreadable(report, reading_check):
            changes.inventory = inventory = inventory.with_changes(**{kind: before})
            continue
        lost = _match_parts([*before, *getattr(missing, kind)], present, changes)
        is_complete = count is not None and len(present) >= count
        # Parts that the profile does not expect, or ignores, may go without being missed.
        accepted = [p for p in lost if is_complete or device_names(p)[0] in expected.ignored]
        changes.moves = removal_moves(accepted, inventory) | changes.moves
        lost = [part for part in lost if part not in accepted]
        changes.moves_by_serial |= {part.serial: {} for part in lost}
        changes.missing = changes.missing.with_changes(**{kind: lost})
        changes.findings.append(_missing_finding(check, len(present), lost))
    return changes


def removal_moves(
    parts: Iterable[GpuInfo | NicInfo], inventory: Inventory
) -> dict[str, str | None]:
    """Return the moves that remove these parts, except for names that other parts now have."""
    in_use = {name for part in list_devices(inventory) for name in device_names(part)}
    return {name: None for part in parts for name in device_names(part) if name not in in_use}


def list_devices(inventory: Inventory | None) -> list[GpuInfo | NicInfo]:
    """Return an inventory's GPUs and NICs."""
    return [*inventory.gpus, *inventory.nics] if inventory else []


def device_names(part: GpuInfo | NicInfo) -> tuple[str, str]:
    """Return a part's name and its address. A finding may use either."""
    return (part.pci, part.pci) if isinstance(part, GpuInfo) else (part.name, part.pci or part.name)


def _is_unreadable(report: Report, check: str) -> bool:
    """Return whether this check, or a benchmark, could not read the node at all."""
    return any(
        (finding.status, finding.component) == (Status.UNKNOWN, WHOLE_NODE)
        and (finding.check == check or finding.area == "bench")
        for finding in report.findings
    )


def _match_parts(
    old: Sequence[Device], new: Sequence[Device], changes: PartChanges
) -> list[Device]:
    """Match old parts with new ones, record how each has changed, and return those left over.

    Serial numbers come first, since a neighbour can take the address of a part that has gone.
    """
    keys: list[Callable[[Device], object]] = [
        lambda part: valid_serial(part.serial) or id(part),
        lambda part: device_names(part)[1],
        lambda part: None,  # whatever is left is matched in order
    ]
    for key in keys:
        candidates = defaultdict[object, deque[Device]](deque)
        for part in new:
            candidates[key(part)].append(part)
        unmatched = []
        for part in old:
            if candidates[key(part)]:
                _record_change(part, candidates[key(part)].popleft(), changes)
            else:
                unmatched.append(part)
        old, new = unmatched, [part for parts in candidates.values() for part in parts]
    return list(old)


def _record_change(old: Device, new: Device, changes: PartChanges) -> None:
    """Record that a part has a new name or address, or has been replaced."""
    names = zip(device_names(old), device_names(new), strict=True)
    moves: dict[str, str | None] = {before: after for before, after in names if before != after}
    changes.moves |= moves
    changes.moves_by_serial[old.serial] = moves
    serials = valid_serial(old.serial), valid_serial(new.serial)
    if all(serials) and serials[0] != serials[1]:
        changes.replaced.update(device_names(new))


def _missing_finding(check: str, present: int, lost: Sequence[Device]) -> Finding:
    if not lost:
        return Finding(check=check, status=Status.PASS)
    names = [
        f"{device_names(part)[0]} (serial {serial})"
        if (serial := part.board_serial or part.serial)
        else device_names(part)[0]
        for part in lost[:MAX_LISTED_PARTS]
    ]
    if len(lost) > MAX_LISTED_PARTS:
        names.append("...")
    found = format_count(present, "GPU" if check == GPU_MISSING else "NIC")
    message = f"{found}, expected {present + len(lost)} as before; missing {', '.join(names)}"
    return Finding(
        check=check,
        status=Status.FAIL,
        message=clip(message, MAX_TEXT),
        remedy="Reboot the node. If the part is still missing, check its driver and reseat it.",
        action="reboot",
    )
