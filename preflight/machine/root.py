"""A machine's files, kept in a folder or an archive. Nothing outside them is consulted."""

import json
import os
import posixpath
import time
from abc import abstractmethod
from collections.abc import Callable
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import quote

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from preflight.machine.base import Machine, Memory
from preflight.machine.files import gap_from, list_folder, read_file
from preflight.machine.read_log import Trail
from preflight.machine.readings import Gap, Reading, is_absent
from preflight.model.errors import PreflightError
from preflight.model.report import NodeName

# MERGED: The part of a snapshot that files and links cannot express.


MANIFEST = "/.preflight/snapshot.json"


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format: Literal[1]
    version: str  # of the preflight that wrote it
    name: NodeName
    time: AwareDatetime
    sequence: int = Field(ge=0, lt=2**63)
    profile: dict[str, Any]  # the one in force, so that the same findings follow
    gaps: dict[str, Gap]  # by operation and path, as in "read /sys/..."


def parse_manifest(data: Reading[bytes], snapshot: str) -> Manifest:
    if isinstance(data, Gap):
        raise PreflightError(f"{snapshot} is a damaged snapshot: {data}")
    try:
        return Manifest.model_validate_json(data)
    except ValidationError as error:
        if any(e["loc"] == ("format",) and e["type"] == "literal_error" for e in error.errors()):
            raise PreflightError(f"{snapshot} is from a newer preflight; upgrade") from error
        raise PreflightError(
            f"{snapshot} is a damaged snapshot: its manifest is invalid"
        ) from error


T = TypeVar("T")

MAX_LINKS = 40  # the kernel's own limit


def answer_path(name: str) -> str:
    """Where a root keeps the answer to `Machine.ask(name)`."""
    return f"/.preflight/answers/{quote(name, safe='')}.json"


class RootMachine(Machine):
    """In the abstract methods, `inside` has no links left in it; `path` is what was asked for."""

    def __init__(self, name: str, memory: Memory) -> None:
        self.memory = memory
        self._name = name
        self._followed = {"/": "/"}

    @abstractmethod
    def _read(self, inside: str, path: str) -> Reading[bytes]: ...

    @abstractmethod
    def _list(self, inside: str, path: str) -> Reading[list[str]]: ...

    @abstractmethod
    def _link_target(self, inside: str) -> str | None: ...

    @abstractmethod
    def _missing(self, inside: str, path: str) -> Gap | None:
        """Why there is nothing of that name, not even a dangling link."""

    @cached_property
    def manifest(self) -> Manifest | None:
        """Present if this root is a snapshot, unpacked or not."""
        data = self._read(self._follow(MANIFEST, MAX_LINKS), MANIFEST)
        return None if is_absent(data) else parse_manifest(data, self._name)

    def read_bytes(self, path: str) -> Reading[bytes]:
        return self._at(path, "read", self._read)

    def list_dir(self, path: str) -> Reading[list[str]]:
        return self._at(path, "list", self._list)

    def resolve(self, path: str) -> Reading[str]:
        def target(inside: str, _: str) -> Reading[str]:
            folder, name = posixpath.split(path)
            gap = self._missing(posixpath.join(self._follow(folder, MAX_LINKS), name), path)
            return inside if gap is None else gap

        return self._at(path, "resolve", target)

    def ask(self, name: str, question: Callable[[], Reading[T]]) -> Reading[T]:
        if self.manifest and f"ask {name}" in self.manifest.gaps:
            return self.manifest.gaps[f"ask {name}"]
        answer: Reading[T] = self.read(answer_path(name), json.loads)
        if is_absent(answer):
            fix = "Run this on the node itself, or on a `preflight snapshot` of it."
            return Gap("absent", f"`{name}`", "is not recorded in this root", fix)
        return answer

    def now(self) -> datetime:
        return self.manifest.time if self.manifest else datetime.now(timezone.utc)

    def sequence(self) -> int:
        return self.manifest.sequence if self.manifest else time.time_ns() // 1000

    def fallback_name(self) -> str:
        return self._name

    def recorded_name(self) -> str | None:
        return self.manifest.name if self.manifest else None

    def _at(self, path: str, verb: str, operation: Callable[[str, str], Reading[T]]) -> Reading[T]:
        if self.manifest and f"{verb} {path}" in self.manifest.gaps:
            return self.manifest.gaps[f"{verb} {path}"]
        try:
            return self.memory.watch.read(
                path, lambda _: operation(self._follow(path, MAX_LINKS), path)
            )
        except RecursionError:
            return Gap("unreadable", path, "too many levels of links")

    def _follow(self, path: str, links_left: int) -> str:
        """Follow links as a chroot would, so that none can lead out to the live machine."""
        if path in self._followed:
            return self._followed[path]
        if links_left < 0:
            raise RecursionError
        folder, _, name = path.rpartition("/")
        parent = self._follow(folder or "/", links_left)
        followed = f"{parent.rstrip('/')}/{name}"
        if name in ("", ".", ".."):
            followed = posixpath.normpath(followed)
        if target := self._link_target(followed):
            followed = self._follow(posixpath.join(parent, target), links_left - 1)
        self._followed[path] = followed
        return followed


class FolderMachine(RootMachine):
    def __init__(self, root: Path, memory: Memory) -> None:
        self._root = str(root.resolve())
        super().__init__(posixpath.basename(self._root), memory)

    def leave_trail(self) -> None:
        if not self.manifest:
            self.trail, self._followed = Trail(), {"/": "/"}

    def _read(self, inside: str, path: str) -> Reading[bytes]:
        data = read_file(self._root + inside, path)
        if trail := self.trail:
            trail.note_file(path, self._root + inside, data)
        return data

    def _list(self, inside: str, path: str) -> Reading[list[str]]:
        names = list_folder(self._root + inside, path)
        if trail := self.trail:
            trail.note_folder(path, self._root + inside, names)
        return names

    def _link_target(self, inside: str) -> str | None:
        try:
            target = os.readlink(self._root + inside)
        except OSError:
            return None  # not a link; whoever opens it reports what else is wrong
        if trail := self.trail:
            trail.note_link(inside, self._root + inside, target)
        return target

    def _missing(self, inside: str, path: str) -> Gap | None:
        if trail := self.trail:
            trail.note_link(inside, self._root + inside)
        try:
            os.lstat(self._root + inside)
        except OSError as error:
            return gap_from(error, path)
        return None
