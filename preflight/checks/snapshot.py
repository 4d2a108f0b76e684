"""Saves everything that the probes read as one archive, which can be checked like a live node.

docs/reference/checks.md describes the format.
"""

import io
import tarfile
import zlib
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path

from preflight.checks.recorder import Recorder
from preflight.checks.runner import Inspector, dump_profile, group_by_check
from preflight.checks.snapshot_details import probe_details
from preflight.checks.snapshot_summary import format_summary
from preflight.machine import ProbeState, open_machine
from preflight.machine.files import KERNEL_LOG, write_new_file
from preflight.machine.manifest import MANIFEST, Manifest
from preflight.machine.missing_readings import Gap
from preflight.machine.root_archive import ArchiveMachine
from preflight.model.report import Finding, Report
from preflight.model.snapshots import SnapshotFault
from preflight.version import __version__

SUMMARY = "/summary.txt"
MAX_BYTES = 6 << 20  # of what was read, once compressed. It leaves the archive under 8 MiB.
MAX_LOG_BYTES = 2 << 20


def save_snapshot(
    inspector: Inspector, destination: Path, faults: Sequence[SnapshotFault] = ()
) -> Report:
    """Check the node, save what was read to a new file, and return the report.

    Any thread may call it. It uses the inspector's earlier runs, and adds nothing to them.
    `faults` are what it is taken for, which the checks may not show, as with a slow part.
    """
    inspector = copy(inspector)
    # What is known to hang is not waited for again, but a counter that failed is retried.
    probe_state = replace(inspector.probe_state, failed_reads={})
    recorder = Recorder(open_machine(inspector.root, probe_state))
    report = inspector.inspect(machine=recorder)
    facts = inspector.facts
    assert facts
    # A driver that hangs on its sensors still gives what it holds in memory, so start afresh.
    recorder.read_from(open_machine(inspector.root))
    details = probe_details(recorder, facts)

    # Copies, since a read that was given up on may yet return.
    files, links, names = recorder.files.copy(), recorder.links.copy(), recorder.names.copy()
    files |= details.cper_files
    gaps = recorder.gaps.copy() | _shrink(files)
    manifest = Manifest(
        format=1,
        version=__version__,
        name=report.node,
        time=recorder.now(),
        sequence=recorder.sequence(),
        profile=dump_profile(inspector.profile),
        gaps=gaps,
        frus=facts.frus,
    )

    def pack(manifest: Manifest) -> bytes:
        added = {
            MANIFEST: manifest.model_dump_json(indent=1).encode(),
            SUMMARY: format_summary(report, facts, details, manifest, faults).encode(),
        }
        return _pack(files | added, links, names, report.time.timestamp())

    archive = pack(manifest)
    replay = ArchiveMachine(destination, ProbeState(), archive)
    replayed = Inspector(None, inspector.profile).inspect(machine=replay)
    if findings := _findings_not_replayed(report, replayed):
        archive = pack(manifest.model_copy(update={"findings": findings}))
    write_new_file(destination, archive)
    return report


def _findings_not_replayed(report: Report, replayed: Report) -> dict[str, list[Finding]]:
    """Return the findings of each check whose result differs when the snapshot is replayed.

    One run's files cannot show a rate, how long a reset has lasted, a line that the kernel has
    since overwritten, or a probe that ran out of time.
    """
    found, again = group_by_check(report.findings), group_by_check(replayed.findings)
    differing = (check for check in found | again if found.get(check) != again.get(check))
    return {check: found.get(check, []) for check in differing}


def _shrink(files: dict[str, bytes]) -> dict[str, Gap]:
    """Cut the middle out of a flooded log, and remove the largest files until the rest fit.

    Return a gap for each file that was removed.
    """
    if len(log := files.get(KERNEL_LOG, b"")) > MAX_LOG_BYTES:
        start, end = log[: MAX_LOG_BYTES // 2], log[-MAX_LOG_BYTES // 2 :]
        files[KERNEL_LOG] = start[: start.rfind(b"\n") + 1] + end.partition(b"\n")[2]
    sizes = {path: len(zlib.compress(data)) for path, data in files.items()}
    gaps, total = {}, 0
    for path in sorted(sizes, key=sizes.__getitem__):
        if (total := total + sizes[path]) > MAX_BYTES:
            del files[path]
            gaps[f"read {path}"] = Gap("unreadable", path, "too large for a snapshot")
    return gaps


def _pack(files: dict[str, bytes], links: dict[str, str], names: set[str], time: float) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for path in sorted(files.keys() | links.keys() | names):
            member = tarfile.TarInfo(path.lstrip("/"))
            member.mtime = int(time)
            if path in links:
                member.type, member.linkname = tarfile.SYMTYPE, links[path]
            elif path in files:
                member.size = len(files[path])
            else:  # only its name was seen
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(member, io.BytesIO(files.get(path, b"")))
    return packed.getvalue()
