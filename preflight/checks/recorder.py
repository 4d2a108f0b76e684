"""Records what the probes read from a machine, for a snapshot."""

import json
import posixpath
from collections.abc import Callable
from datetime import datetime
from typing import TypeVar

from preflight.machine.base import ExcerptFilter, Machine
from preflight.machine.manifest import Manifest
from preflight.machine.missing_readings import Gap, Reading
from preflight.machine.root_folder import query_result_path

T = TypeVar("T")


class Recorder(Machine):
    """A machine that passes each read on to another, and records the result for a snapshot."""

    is_recording = True

    def __init__(self, machine: Machine) -> None:
        self.read_from(machine)
        self._time, self._sequence = machine.now(), machine.sequence()
        self._real_paths = {"/": "/"}
        self._read_cache: dict[str, Reading[bytes]] = {}
        self.files: dict[str, bytes] = {}
        self.links: dict[str, str] = {}
        self.names: set[str] = set()  # seen in a listing or on the way, and perhaps never opened
        self.gaps: dict[str, Gap] = {}

    def read_from(self, machine: Machine) -> None:
        """Pass the reads from now on to this machine."""
        self._machine, self.probe_state = machine, machine.probe_state

    def record_file(self, path: str, data: Reading[bytes]) -> Reading[bytes]:
        """Record and return a file's content, or the reason why it could not be read."""
        if isinstance(data, Gap):
            return self._record_gap("read", path, data)
        self.files[self._real_path(path)] = data
        return data

    def read_bytes(self, path: str) -> Reading[bytes]:
        # Two probes that read one file must get the same content, as they will on replay.
        if path not in self._read_cache:
            self._read_cache.setdefault(path, self._machine.read_bytes(path))
        return self.record_file(path, self._read_cache[path])

    def excerpt(self, path: str, keep: ExcerptFilter) -> Reading[str]:
        text = self._machine.excerpt(path, keep)
        self.record_file(path, text if isinstance(text, Gap) else text.encode())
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

    @property
    def manifest(self) -> Manifest | None:
        return self._machine.manifest

    def recorded_name(self) -> str | None:
        return self._machine.recorded_name()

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
