"""A made-up root that is kept in memory. On disk each is 1,400 files, too many for a fleet."""

import os
import posixpath
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from preflight.machine import Memory
from preflight.machine.deadlines import Probe, Watch
from preflight.machine.readings import Gap, Reading
from preflight.machine.root import MAX_LINKS, RootMachine
from preflight.model.hostlist import natural
from preflight.model.units import moment
from preflight.simulate.root_folder import MadeUpNode, as_bytes


@dataclass(frozen=True)
class NodeInMemory(MadeUpNode):
    """Files can be written. Links are fixed, so that copies can share them."""

    files: dict[str, bytes]
    folders: dict[str, list[str]]
    links: Mapping[str, str]
    followed: dict[str, str]

    @classmethod
    def read(cls, node: MadeUpNode) -> "NodeInMemory":
        files, folders, links = {}, {}, {}
        for location, inner, others in os.walk(node.root):
            folder = location.removeprefix(str(node.root))
            folders[folder or "/"] = sorted(inner + others, key=natural)
            for name in inner + others:
                if (entry := Path(location, name)).is_symlink():
                    links[f"{folder}/{name}"] = os.readlink(entry)
                elif name in others:
                    files[f"{folder}/{name}"] = entry.read_bytes()
        return cls(node.root, files, folders, links, {"/": "/"})

    def copy(self) -> "NodeInMemory":
        return replace(self, files=dict(self.files), folders=dict(self.folders))

    def text(self, path: str) -> str:
        return self.files[self._inside(path)].decode()

    def write(self, folder: str, files: Mapping[str, object]) -> None:
        for name, content in files.items():
            inside = self._inside(f"{folder}/{name}")
            self.files[inside] = as_bytes(content)
            self._list(inside)

    def path(self, path: str) -> NoReturn:
        raise TypeError(f"{path} is in memory, so change it with `write`")

    def _list(self, inside: str) -> None:
        folder, name = posixpath.split(inside)
        if name and name not in (names := self.folders.get(folder, [])):
            self.folders[folder] = sorted([*names, name], key=natural)
            self._list(folder)

    def _inside(self, path: str) -> str:
        return MachineInMemory(self, Memory(), moment(0), 0).follow(path)


class MachineInMemory(RootMachine):
    """What the probes see of such a root, at a time of the caller's choosing."""

    def __init__(self, node: NodeInMemory, memory: Memory, time: datetime, sequence: int) -> None:
        super().__init__("made-up", memory)
        self._node, self._time, self._sequence = node, time, sequence
        self._followed = node.followed

    def now(self) -> datetime:
        return self._time

    def sequence(self) -> int:
        return self._sequence

    def follow(self, path: str) -> str:
        return self._follow(f"/{path.lstrip('/')}", MAX_LINKS)

    def _read(self, inside: str, path: str) -> Reading[bytes]:
        data = self._node.files.get(inside)
        return Gap("absent", path) if data is None else data

    def _list(self, inside: str, path: str) -> Reading[list[str]]:
        names = self._node.folders.get(inside)
        return Gap("absent", path) if names is None else list(names)

    def _link_target(self, inside: str) -> str | None:
        return self._node.links.get(inside)

    def _missing(self, inside: str, path: str) -> Gap | None:
        node = self._node
        is_there = inside in node.files or inside in node.folders or inside in node.links
        return None if is_there else Gap("absent", path)


class NoWatch(Watch):
    """Nothing in memory can hang, so probes need no threads and no deadlines."""

    def run(self, *probes: Probe[Any]) -> None:
        for probe in probes:
            probe.thread = threading.current_thread()
            probe._attempt()
