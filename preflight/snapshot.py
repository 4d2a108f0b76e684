"""Saves what the probes read as one archive, in the format that docs/reference/checks.md gives."""

import io
import os
import tarfile
from pathlib import Path

from preflight.errors import PreflightError
from preflight.inspection import Inspector
from preflight.machine import open_machine
from preflight.machine.manifest import MANIFEST, Manifest
from preflight.machine.recorder import Recorder
from preflight.model import Report
from preflight.version import __version__


def save_snapshot(inspector: Inspector, destination: Path) -> Report:
    """Gives the report that the snapshot will give."""
    recorder = Recorder(open_machine(inspector.root))
    report = inspector.inspect(machine=recorder)
    manifest = Manifest(
        format=1,
        version=__version__,
        name=report.node,
        time=recorder.now(),
        sequence=recorder.sequence(),
        profile=inspector.profile.model_dump(mode="json", exclude_defaults=True),
        gaps=recorder.gaps.copy(),
    )
    files = recorder.files | {MANIFEST: manifest.model_dump_json(indent=1).encode()}
    archive = _pack(files, recorder.links.copy(), recorder.names.copy(), report.time.timestamp())
    try:
        # Exclusive, so that earlier evidence is never overwritten; it holds serial numbers.
        descriptor = os.open(destination, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise PreflightError(f"cannot create {destination}: {error.strerror}") from error
    try:
        with open(descriptor, "wb") as file:
            file.write(archive)
    except OSError as error:
        destination.unlink()
        raise PreflightError(f"cannot write {destination}: {error.strerror}") from error
    return report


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
