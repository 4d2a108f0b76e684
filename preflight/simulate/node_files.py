"""Stores a simulated node's files, in a folder on disk or in memory.

A node has about 1,400 files, which is too many to write to disk for every node of a fleet.
"""

import json
import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import NoReturn

from preflight.machine import ProbeState
from preflight.machine.root_folder import MemoryMachine, query_result_path
from preflight.model.hostlist import natural_sort_key
from preflight.model.units import to_datetime


def as_bytes(content: object) -> bytes:
    """Return a file's content: bytes as they are, and anything else as a line of text."""
    return content if isinstance(content, bytes) else f"{content}\n".encode()


@dataclass(frozen=True)
class SimulatedNode:
    """A simulated node's files, in a folder on disk."""

    root: Path

    def path(self, path: str) -> Path:
        """Return where one of the node's paths is on disk."""
        return self.root / path.lstrip("/")

    def write(self, folder: str, files: Mapping[str, object]) -> None:
        """Write files under a folder. Each is replaced atomically, as an agent may be reading."""
        temporary = f"{self.root}/.draft"
        for name, content in files.items():
            target = f"{self.root}/{folder}/{name}"  # pathlib would take most of the time
            if not os.path.isdir(parent := os.path.dirname(target)):
                os.makedirs(parent, exist_ok=True)
            with open(temporary, "wb") as file:
                file.write(as_bytes(content))
            os.replace(temporary, target)

    def link(self, path: str, target: str) -> None:
        """Create or replace a relative symbolic link."""
        link = self.path(path)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(self.path(target), link.parent.resolve()))

    def answer(self, name: str, value: object) -> None:
        """Set the result of `Machine.ask(name)`."""
        self.write("", {query_result_path(name): json.dumps(value)})

    def command(self, name: str, stdout: str, code: int | None = 0, stderr: str = "") -> None:
        """Set the result of `Machine.run(name)`. A code of None means that the command hangs."""
        self.answer(name, {"code": code, "stdout": stdout, "stderr": stderr})

    def set_port(self, nic: str, *, up: bool) -> None:
        """Set the state of an RDMA device's first port."""
        state, physical = ("4: ACTIVE", "5: LinkUp") if up else ("1: DOWN", "2: Polling")
        self.write(f"/sys/class/infiniband/{nic}/ports/1", {"phys_state": physical, "state": state})


@dataclass(frozen=True)
class NodeInMemory(SimulatedNode):
    """A simulated node's files, in memory. Links are fixed, so that copies can share them."""

    files: dict[str, bytes]
    folders: dict[str, list[str]]
    links: dict[str, str]
    real_paths: dict[str, str]

    @classmethod
    def read(cls, node: SimulatedNode) -> "NodeInMemory":
        """Load a node from its folder on disk."""
        files, folders, links = {}, {}, {}
        for location, subfolders, file_names in os.walk(node.root):
            folder = location.removeprefix(str(node.root))
            folders[folder or "/"] = sorted(subfolders + file_names, key=natural_sort_key)
            for name in subfolders + file_names:
                if (entry := Path(location, name)).is_symlink():
                    links[f"{folder}/{name}"] = os.readlink(entry)
                elif name in file_names:
                    files[f"{folder}/{name}"] = entry.read_bytes()
        return cls(node.root, files, folders, links, {"/": "/"})

    def copy(self) -> "NodeInMemory":
        """Return a copy whose files can be changed independently."""
        return replace(self, files=dict(self.files), folders=dict(self.folders))

    def text(self, path: str) -> str:
        """Return a file's content."""
        return self.files[self._real_path(path)].decode()

    def write(self, folder: str, files: Mapping[str, object]) -> None:
        for name, content in files.items():
            real_path = self._real_path(f"{folder}/{name}")
            self.files[real_path] = as_bytes(content)
            self._add_to_folder(real_path)

    def path(self, path: str) -> NoReturn:
        raise TypeError(f"{path} is in memory, so change it with `write`")

    def _add_to_folder(self, real_path: str) -> None:
        folder, name = posixpath.split(real_path)
        if name and name not in (names := self.folders.get(folder, [])):
            self.folders[folder] = sorted([*names, name], key=natural_sort_key)
            self._add_to_folder(folder)

    def _real_path(self, path: str) -> str:
        return MachineInMemory(self, ProbeState(), to_datetime(0), 0).follow(path)


class MachineInMemory(MemoryMachine):
    """The machine through which probes read a `NodeInMemory`, at a time that the caller sets."""

    def __init__(
        self, node: NodeInMemory, probe_state: ProbeState, time: datetime, sequence: int
    ) -> None:
        super().__init__("simulated", probe_state)
        self._time, self._sequence = time, sequence
        self._files, self._folders, self._links = node.files, node.folders, node.links
        self._real_paths = node.real_paths

    def now(self) -> datetime:
        return self._time

    def sequence(self) -> int:
        return self._sequence

    def follow(self, path: str) -> str:
        """Return the path with its links followed."""
        return self._follow(f"/{path.lstrip('/')}")
