"""Saves everything that the probes read as one archive, which can be checked like a live node.

docs/reference/checks.md describes the format.
"""

import io
import json
import os
import posixpath
import tarfile
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from preflight.checks.runner import Inspector
from preflight.machine import open_machine
from preflight.machine.base import ExcerptFilter, Machine
from preflight.machine.missing_readings import Gap, Reading
from preflight.machine.root_folder import MANIFEST, Manifest, query_result_path
from preflight.model.errors import PreflightError
from preflight.model.report import Report
from preflight.version import __version__

T = TypeVar("T")


def save_snapshot(inspector: Inspector, destination: Path) -> Report:
    """Check the node, save what was read to a new file, and return the report."""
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
        # Never overwrite earlier evidence. The file is private, as it holds serial numbers.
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


class Recorder(Machine):
    """A machine that passes each read on to another, and records the result for a snapshot."""

    is_recording = True

    def __init__(self, machine: Machine) -> None:
        self.probe_state = machine.probe_state
        self._machine = machine
        self._time, self._sequence = machine.now(), machine.sequence()
        self._real_paths = {"/": "/"}
        self._read_cache: dict[str, Reading[bytes]] = {}
        self.files: dict[str, bytes] = {}
        self.links: dict[str, str] = {}
        self.names: set[str] = set()  # seen in a listing or on the way, and perhaps never opened
        self.gaps: dict[str, Gap] = {}

    def read_bytes(self, path: str) -> Reading[bytes]:
        # Two probes that read one file must get the same content, as they will on replay.
        if path not in self._read_cache:
            self._read_cache.setdefault(path, self._machine.read_bytes(path))
        return self._record_file(path, self._read_cache[path])

    def excerpt(self, path: str, keep: ExcerptFilter) -> Reading[str]:
        text = self._machine.excerpt(path, keep)
        self._record_file(path, text if isinstance(text, Gap) else text.encode())
        return text

    def list_dir(self, path: str) -> Reading[list[str]]:
        names = self._machine.list_dir(path)
        if isinstance(names, Gap):
            return self._record_gap("list", path, names)
        folder = self._real_path(path)
        self.names.update([folder, *(posixpath.join(folder, name) for name in names)])
        return names

    def resolve(self, path: str) -> Reading[str]:
        target = self._machine.resolve(path)
        if isinstance(target, Gap):
            return self._record_gap("resolve", path, target)
        if (real_path := self._real_path(path)) == self._resolve_parent(path):
            self.names.add(real_path)
        return target

    def pids_named(self, name: str) -> Reading[list[int]]:
        """Record only the processes with this name. The names of others are users' data."""
        pids = self._machine.pids_named(name)
        if isinstance(pids, Gap):
            return self._record_gap("list", "/proc", pids)
        self.names.add("/proc")
        self.files.update({f"/proc/{pid}/comm": f"{name}\n".encode() for pid in pids})
        return pids

    def ask(self, name: str, query: Callable[[], Reading[T]]) -> Reading[T]:
        answer = self._machine.ask(name, query)
        if isinstance(answer, Gap):
            self.gaps[f"ask {name}"] = answer
        else:
            self.files[query_result_path(name)] = json.dumps(answer, indent=1).encode()
        return answer

    def unrecorded(self) -> Machine:
        return self._machine

    def now(self) -> datetime:
        return self._time

    def sequence(self) -> int:
        return self._sequence

    def fallback_name(self) -> str:
        return self._machine.fallback_name()

    def _record_file(self, path: str, data: Reading[bytes]) -> Reading[bytes]:
        if isinstance(data, Gap):
            return self._record_gap("read", path, data)
        self.files[self._real_path(path)] = data
        return data

    def _record_gap(self, verb: str, path: str, gap: Gap) -> Gap:
        self.gaps[f"{verb} {path}"] = gap
        return gap

    def _real_path(self, path: str) -> str:
        """Return `path` with its symbolic links resolved, and record each link on the way."""
        if path not in self._real_paths:
            location = self._resolve_parent(path)
            target = self._machine.resolve(location)
            if isinstance(target, Gap) or target == location:
                target = location
            else:
                self.links[location] = posixpath.relpath(target, posixpath.dirname(location))
            self._real_paths[path] = target
        return self._real_paths[path]

    def _resolve_parent(self, path: str) -> str:
        """Return `path` with every link resolved except its last component."""
        folder, name = posixpath.split(path)
        return posixpath.normpath(posixpath.join(self._real_path(folder), name))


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
