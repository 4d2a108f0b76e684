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
from preflight.model.report import Finding, Report, Status
from preflight.model.units import format_count, format_duration

MAX_SECTION_LINES = 100
MAX_LISTED_RECORDS = 5  # for each GPU
SIMULATED = "SIMULATED: this is no real machine."


def format_summary(report: Report, facts: Facts, details: Details, manifest: Manifest) -> str:
    """Return the summary as plain text, with no control characters but newlines."""
    sections = {
        "Problems": _problems(report, facts),
        "System": _system(report, details),
        "GPUs and NICs": _parts(report, facts),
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
        "Result": report.verdict.value,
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


def _problems(report: Report, facts: Facts) -> Iterator[str]:
    for status in (Status.FAIL, Status.WARN):
        for finding in (finding for finding in report.findings if finding.status is status):
            yield f"{status.value.upper()} {finding.check} on {_name_part(finding, facts)}"
            yield f"  {finding.message}"
            yield f"  Action: {finding.action or 'inspect'}. {finding.remedy or ''}".rstrip()


def _name_part(finding: Finding, facts: Facts) -> str:
    device = finding.component.partition(":")[0]  # of a port such as mlx5_0:2
    by_name = (fru for fru in facts.frus.values() if fru.name == device)
    fru = facts.frus.get(finding.component) or next(by_name, Fru())
    label = ", ".join(filter(None, [fru.slot, fru.board_serial and f"serial {fru.board_serial}"]))
    return f"{finding.component} ({label})" if label else finding.component


def _system(report: Report, details: Details) -> list[str]:
    rows = [
        (part, ", ".join(f"{key} {value}" for key, value in fields.items() if value))
        for part, fields in details.system.items()
    ]
    return _table([*rows, ("CPU", report.inventory.cpu_model if report.inventory else None)])


def _parts(report: Report, facts: Facts) -> list[str]:
    gpus, nics = (report.inventory.gpus, report.inventory.nics) if report.inventory else ([], [])
    places: dict[str | None, str] = {gpu.pci: f"GPU {index}" for index, gpu in enumerate(gpus)}
    places |= {nic.pci: "NIC" for nic in nics}
    frus = [(place, pci, facts.frus.get(pci, Fru())) for pci, place in places.items() if pci]
    frus += [("MISSING", pci, fru) for pci, fru in facts.frus.items() if pci not in places]
    heading = "Part", "Name", "PCI address", "Slot", "Serial", "Part number", "Firmware", "Id"
    rows = [
        (place, it.name, pci, it.slot, it.board_serial, it.part_number, it.firmware, it.serial)
        for place, pci, it in frus
    ]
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
    cells = [[clip(cell or "-", MAX_TEXT) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
