"""Reads a machine from a copy of its files under another root, as `--root` does.

Nothing outside that root is read. A snapshot is such a root with a manifest.
"""

import errno
import json
import os
import posixpath
import time
from abc import abstractmethod
from collections.abc import Callable
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from pydantic import ValidationError

from preflight.machine.base import Machine, ProbeState
from preflight.machine.files import gap_from_error, list_folder, read_file, within_size_limit
from preflight.machine.manifest import MANIFEST, Manifest
from preflight.machine.missing_readings import Gap, GapError, Reading, is_absent, need
from preflight.model.errors import PreflightError

T = TypeVar("T")

MAX_LINKS = 40  # the kernel's own limit
_IS_A_LINK = os.strerror(errno.ELOOP)  # the error of O_NOFOLLOW


def query_result_path(name: str) -> str:
    """Return the path at which a root stores the result of `Machine.ask(name)`."""
    return f"/.preflight/answers/{quote(name, safe='')}.json"


class RootMachine(Machine):
    """A machine that is read from a copy of its files. Subclasses supply the storage.

    In the abstract methods, `path` is what the probe asked for, and `real_path` is that path with
    its links followed.
    """

    def __init__(self, name: str, probe_state: ProbeState) -> None:
        self.probe_state = probe_state
        self._name = name
        self._real_paths = {"/": "/"}

    @abstractmethod
    def _read(self, real_path: str, path: str) -> Reading[bytes]: ...

    @abstractmethod
    def _list(self, real_path: str, path: str) -> Reading[list[str]]: ...

    @abstractmethod
    def _link_target(self, real_path: str) -> str | None: ...

    @abstractmethod
    def _missing(self, real_path: str, path: str) -> Gap | None:
        """Return a gap if nothing has this name, not even a dangling link."""

    @cached_property
    def manifest(self) -> Manifest | None:
        """The manifest, if this root is a snapshot, whether unpacked or not."""
        data = self._read(self._follow(MANIFEST), MANIFEST)
        if is_absent(data):
            return None
        try:
            return Manifest.model_validate_json(need(data))
        except GapError as error:
            raise PreflightError(f"{self._name} is a damaged snapshot: {error}") from error
        except ValidationError as error:
            why = "is a damaged snapshot: its manifest is invalid"
            if (("format",), "literal_error") in {(it["loc"], it["type"]) for it in error.errors()}:
                why = "was written by a newer preflight; upgrade to read it"
            raise PreflightError(f"{self._name} {why}") from error

    def read_bytes(self, path: str) -> Reading[bytes]:
        return self._access(path, "read", self._read)

    def list_dir(self, path: str) -> Reading[list[str]]:
        return self._access(path, "list", self._list)

    def resolve(self, path: str) -> Reading[str]:
        def target(real_path: str, _: str) -> Reading[str]:
            folder, _, name = path.rpartition("/")
            gap = self._missing(f"{self._follow(folder or '/').rstrip('/')}/{name}", path)
            return real_path if gap is None else gap

        return self._access(path, "resolve", target)

    def ask(self, name: str, query: Callable[[], Reading[T]]) -> Reading[T]:
        if self.manifest and f"ask {name}" in self.manifest.gaps:
            return self.manifest.gaps[f"ask {name}"]
        answer: Reading[T] = self.read(query_result_path(name), json.loads)
        if is_absent(answer):
            fix = "Run this on the node itself, or on a `preflight snapshot` of it."
            return Gap("absent", f"`{name}`", "was not recorded in this snapshot or folder", fix)
        return answer

    def now(self) -> datetime:
        return self.manifest.time if self.manifest else datetime.now(timezone.utc)

    def sequence(self) -> int:
        return self.manifest.sequence if self.manifest else time.time_ns() // 1000

    def fallback_name(self) -> str:
        return self._name

    def recorded_name(self) -> str | None:
        return self.manifest.name if self.manifest else None

    def _access(
        self, path: str, verb: str, operation: Callable[[str, str], Reading[T]]
    ) -> Reading[T]:
        """Apply `operation` to a path, unless the snapshot recorded a gap for it."""
        if self.manifest and f"{verb} {path}" in self.manifest.gaps:
            return self.manifest.gaps[f"{verb} {path}"]
        try:
            return self.probe_state.watchdog.read(
                path, lambda _: operation(self._follow(path), path)
            )
        except RecursionError:
            return Gap("unreadable", path, "too many levels of links")

    def _follow(self, path: str, links_left: int = MAX_LINKS) -> str:
        """Follow links as a chroot would, so that none can lead out to the live machine."""
        if path in self._real_paths:
            return self._real_paths[path]
        if links_left < 0:
            raise RecursionError
        folder, _, name = path.rpartition("/")
        parent = self._follow(folder or "/", links_left)
        real_path = f"{parent.rstrip('/')}/{name}"
        if name in ("", ".", ".."):
            real_path = posixpath.normpath(real_path)
        elif real_path in self._real_paths:
            real_path = self._real_paths[real_path]
        elif target := self._link_target(real_path):
            while target.startswith("../"):  # `parent` has no links, so this needs no lookup
                parent, target = parent.rpartition("/")[0], target[3:].lstrip("/")
            target = target if target.startswith("/") else f"{parent.rstrip('/')}/{target}"
            real_path = self._follow(target, links_left - 1)
        self._real_paths[path] = real_path
        return real_path


class FolderMachine(RootMachine):
    """A machine whose files are in a folder on disk."""

    def __init__(self, root: Path, probe_state: ProbeState) -> None:
        self._root = str(root.absolute())  # only the kernel can follow a link like /proc/1/root
        super().__init__(root.resolve().name, probe_state)

    def read_bytes(self, path: str) -> Reading[bytes]:
        # Few files are links, and it is faster to open one than to ask first.
        if not self.manifest:
            data = self.probe_state.watchdog.read(path, self._read_unless_link)
            if not (isinstance(data, Gap) and data.why == _IS_A_LINK):
                return data
        return super().read_bytes(path)

    def _read_unless_link(self, path: str) -> Reading[bytes]:
        folder, _, name = path.rpartition("/")
        try:
            real_folder = self._real_paths.get(folder) or self._follow(folder or "/")
        except RecursionError:
            return Gap("unreadable", path, _IS_A_LINK)
        return read_file(f"{self._root}{real_folder}/{name}", path, os.O_NOFOLLOW)

    def _read(self, real_path: str, path: str) -> Reading[bytes]:
        return read_file(self._root + real_path, path)

    def _list(self, real_path: str, path: str) -> Reading[list[str]]:
        return list_folder(self._root + real_path, path)

    def _link_target(self, real_path: str) -> str | None:
        try:
            return os.readlink(self._root + real_path)
        except OSError:
            return None  # not a link; any other error is reported when the file is opened

    def _missing(self, real_path: str, path: str) -> Gap | None:
        try:
            os.lstat(self._root + real_path)
        except OSError as error:
            return gap_from_error(error, path)
        return None


class MemoryMachine(RootMachine):
    """A machine whose files, sorted folder listings and links are in memory, by real path."""

    _files: dict[str, bytes]
    _folders: dict[str, list[str]]
    _links: dict[str, str]

    def _read(self, real_path: str, path: str) -> Reading[bytes]:
        if real_path in self._folders:
            return Gap("unreadable", path, "Is a directory")
        if real_path not in self._files:
            return Gap("absent", path)
        return within_size_limit(self._files[real_path], path)

    def _list(self, real_path: str, path: str) -> Reading[list[str]]:
        if real_path in self._folders:
            return self._folders[real_path].copy()
        if real_path in self._files:
            return Gap("unreadable", path, "Not a directory")
        return Gap("absent", path)

    def _link_target(self, real_path: str) -> str | None:
        return self._links.get(real_path)

    def _missing(self, real_path: str, path: str) -> Gap | None:
        exists = real_path in self._files or real_path in self._links or real_path in self._folders
        return None if exists else Gap("absent", path)
