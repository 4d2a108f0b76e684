"""Formats a snapshot's summary.txt, which is meant to be pasted into a vendor's ticket."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from preflight.checks.facts import Facts
from preflight.checks.gpu.cper import CORRECTED
from preflight.checks.kernel.rules import Severity
from preflight.checks.snapshot_details import Details
from preflight.machine.manifest import Manifest
from preflight.machine.missing_readings import Gap, known
from preflight.model.base_record import MAX_TEXT, clip
from preflight.model.fru import Fru
from preflight.model.parts import NodeParts
from preflight.model.remedy import action_rank
from preflight.model.report import Inventory, Report, Status
from preflight.model.snapshots import SnapshotFault
from preflight.model.units import align_columns, format_count, format_duration

MAX_SECTION_LINES = 100
MAX_LISTED_RECORDS = 5  # for each GPU
SIMULATED = "SIMULATED: this is no real machine."


def format_summary(
    report: Report,
    facts: Facts,
    details: Details,
    manifest: Manifest,
    faults: Sequence[SnapshotFault],
) -> str:
    """Return the summary as plain text, with no control characters but newlines."""
    parts = _find_parts(report, facts)
    sections: dict[str, Iterable[str]] = {"Taken for": map(str, faults)} if faults else {}
    sections |= {
        "Problems that the checks show": _problems(report, parts),
        "System": _system(report, details),
        "GPUs and NICs": _parts(parts, facts),
        "GPU firmware": _firmware(details),
        "Software": _table(report.inventory.software.items() if report.inventory else ()),
        "Kernel log (the last line of each kind, the most severe first)": _log_lines(facts),
        "CPER records (decode one with `amd-smi ras --afid --cper-file FILE`)": _records(details),
        "Could not be read": _not_read(report, manifest),
    }
    header = {
        "Node": report.node,
        "Time": report.time.isoformat(timespec="seconds"),
        "Boot id": report.boot_id,
        "Uptime": None if report.uptime is None else format_duration(report.uptime),
        "Checks": report.verdict.value,
        "Written by": f"Preflight {manifest.version}",
    }
    lines = [SIMULATED, ""] if report.simulated else []
    lines += _table(header.items())
    for title, section in sections.items():
        body = list(section) or ["none"]
        if len(body) > MAX_SECTION_LINES:
            body[MAX_SECTION_LINES:] = [f"and {len(body) - MAX_SECTION_LINES} more lines"]
        lines += ["", title, *(f"  {line}" for line in body)]
    return "\n".join(lines) + "\n"


def _find_parts(report: Report, facts: Facts) -> NodeParts:
    """Return the node's parts, with those that it had earlier in this boot."""
    listed = report.inventory or Inventory()
    present = {gpu.pci for gpu in listed.gpus} | {nic.pci for nic in listed.nics}
    gone = [{"pci": pci, **dict(fru)} for pci, fru in facts.frus.items() if pci not in present]
    missing = {f"{kind}s": [p for p in gone if p["kind"] == kind] for kind in ("gpu", "nic")}
    return NodeParts.from_report(report, Inventory.model_validate(missing))


def _problems(report: Report, parts: NodeParts) -> Iterator[str]:
    """Yield the failures and then the warnings, by action. Parts that say the same share one."""
    found = (f for f in report.findings if f.status in (Status.FAIL, Status.WARN))
    groups = defaultdict(list)
    for finding in sorted(found, key=lambda f: (f.status.rank, action_rank(f.action))):
        groups[finding.with_changes(component="", event=None)].append(finding.component)
    for finding, components in groups.items():
        named = (str(parts.find(component) or component) for component in components)
        yield f"{finding.status.value.upper()} {finding.check} on {', '.join(named)}"
        yield f"  {finding.message}"
        yield f"  Action: {finding.action or 'inspect'}. {finding.remedy or ''}".rstrip()


def _system(report: Report, details: Details) -> list[str]:
    rows = [
        (part, ", ".join(f"{key} {value}" for key, value in fields.items() if value))
        for part, fields in details.system.items()
    ]
    return _table([*rows, ("CPU", report.inventory.cpu_model if report.inventory else None)])


def _parts(parts: NodeParts, facts: Facts) -> list[str]:
    heading = "Part", "Model", "PCI address", "Slot", "Serial", "Part number", "Firmware", "Id"
    rows = []
    for part in parts.switches:
        fru = facts.frus.get(part.pci or "", Fru())
        label = f"{part.label} MISSING" if part.is_missing else part.label
        details = fru.slot, fru.board_serial, fru.part_number, fru.firmware, fru.serial
        rows.append((label, fru.name if part.kind == "gpu" else None, part.pci, *details))
    return _table([heading, *rows]) if rows else []


def _firmware(details: Details) -> Iterator[str]:
    groups = defaultdict(list)
    for address, versions in details.firmware.items():
        if versions:
            groups[tuple(versions.items())].append(address)
    for group, addresses in groups.items():
        is_on_all = len(addresses) == len(details.firmware)
        yield "On every GPU:" if is_on_all else f"On {', '.join(addresses)}:"
        yield from (f"  {line}" for line in _table(group))


def _log_lines(facts: Facts) -> Iterator[str]:
    events = log.events if (log := known(facts.kernel_log)) else ()
    for event in sorted(events, key=lambda event: event.severity_rank):
        if event.severity is not Severity.JOB:
            times = f" ({event.count} times)" if event.count > 1 else ""
            yield clip(f"[{event.latest.record.stamp}] {event.latest.text}{times}", MAX_TEXT)


def _records(details: Details) -> Iterator[str]:
    for address, records in details.records.items():
        if isinstance(records, Gap):
            yield clip(f"{address}: {records}", MAX_TEXT)
        elif records:
            kept = f", {len(records.by_path)} in this snapshot" if records.total else ""
            yield f"{address}: {format_count(records.total, 'record')}{kept}"
            paths = sorted(
                records.by_path, key=lambda it: records.by_path[it].severity == CORRECTED
            )
            for path in paths[:MAX_LISTED_RECORDS]:
                yield f"  {records.by_path[path].time}  {path.lstrip('/')}"


def _not_read(report: Report, manifest: Manifest) -> list[str]:
    """List the reads that failed or hung, and the checks that could not tell."""
    lines = [str(gap) for gap in manifest.gaps.values() if gap.kind != "absent"]
    lines += [finding.message for finding in report.findings if finding.status is Status.UNKNOWN]
    return sorted({clip(line, MAX_TEXT) for line in lines})


def _table(rows: Iterable[Sequence[str | None]]) -> list[str]:
    return align_columns([[clip(cell or "-", MAX_TEXT) for cell in row] for row in rows])
