"""Copies the site's file of profiles into the database, and audits each change."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from uuid import uuid4

from sqlalchemy import Connection

from preflight.checks.profiles.loading import Group, read_groups
from preflight.model import hostlist
from preflight.model.errors import PreflightError
from preflight.model.report import clip
from preflight.scheduler.factory import read_topology
from preflight_server.store import audit, singletons, topology
from preflight_server.store.database import Database
from preflight_server.store.profiles import EDITION_NOTE, GROUPS_NOTE, Edition, Published

# MERGED: Tells when one of the site's files has changed, without reading it.


def stamp_of(path: Path | None) -> object:
    """It differs after an edit, a replacement or a removal."""
    try:
        status = path.stat() if path else None
    except OSError as error:
        return error.errno
    return status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


log = logging.getLogger(__name__)


class Publisher:
    """Made as a process starts, it refuses a broken file. Only the leader calls `publish`."""

    def __init__(self, database: Database, path: Path | None, clock: Callable[[], float]) -> None:
        self._database, self._path, self._clock = database, path, clock
        self._stamp = self._read_at = stamp_of(self._path)
        self._groups = Published(groups=tuple(read_groups(path)) if path else ())
        self._trouble: str | None = None
        self._agreed: Edition | None = None  # the database's, when it last agreed with the file
        with database.read() as connection:
            is_first = not singletons.load(connection, EDITION_NOTE, Edition).id
        if path and is_first:  # or the first agents would be told that they have none
            self._save()

    def publish(self) -> None:
        stamp, before = stamp_of(self._path), self._stamp
        self._stamp = stamp
        if stamp != before:
            return  # half of a file can be valid, so it is read only once it has stood still
        if self._path and stamp != self._read_at:
            self._read(self._path, stamp)
        with self._database.read() as connection:
            edition = singletons.load(connection, EDITION_NOTE, Edition)
        if edition != self._agreed and stamp == self._read_at and (self._path or edition.id):
            self._save()

    def _read(self, path: Path, stamp: object) -> None:
        try:
            groups, trouble = Published(groups=tuple(read_groups(path))), None
        except PreflightError as error:
            groups, trouble = self._groups, str(error)
        if stamp_of(self._path) == stamp:
            self._groups, self._trouble, self._read_at, self._agreed = groups, trouble, stamp, None

    def _save(self) -> None:
        with self._database.write() as connection:
            before = singletons.load(connection, EDITION_NOTE, Edition)
            edition = Edition(id=before.id, trouble=self._trouble)
            if self._trouble:
                if self._trouble != before.trouble:
                    message = f"the last good profiles stay in force: {self._trouble}"
                    log.error("%s", message)
                    audit.append(connection, self._clock(), "alert", None, message)
            elif (old := singletons.load(connection, GROUPS_NOTE, Published)) != self._groups:
                edition = Edition(id=uuid4().hex)
                singletons.save(connection, GROUPS_NOTE, self._groups)
                self._record(connection, _changes(old, self._groups))
            elif before.trouble:
                self._record(connection, "the file is sound again, with no change")
            if edition != before:
                singletons.save(connection, EDITION_NOTE, edition)
        self._agreed = edition

    def _record(self, connection: Connection, change: str) -> None:
        source = f"from {self._path}" if self._path else "withdrawn, as `profiles` is not set"
        audit.append(connection, self._clock(), "operator", None, f"profiles {source}: {change}")


def _changes(old: Published, new: Published) -> str:
    before, after = ({group.name or "common": group for group in p.groups} for p in (old, new))
    said = [f"{name} removed" for name in before if name not in after]
    for name, group in after.items():
        if name not in before:
            said.append(f"{name} added, for {_members(group)}")
            continue
        was, now = _flat(before[name].profile), _flat(group.profile)
        parts = [
            f"{key} {was.get(key, 'unset')} -> {now.get(key, 'unset')}"
            for key in sorted(was.keys() | now.keys())
            if was.get(key) != now.get(key)
        ]
        if set(before[name].nodes or ()) != set(group.nodes or ()):
            parts.append(f"nodes {_members(before[name])} -> {_members(group)}")
        said += [f"{name}: {', '.join(parts)}"] if parts else []
    return "; ".join(said) or "only the order changed"


def _members(group: Group) -> str:
    return clip(hostlist.fold(group.nodes)) if group.nodes else "the rest"


def _flat(values: dict[str, object], prefix: str = "") -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in values.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


# MERGED: Copies Slurm's topology file into the database, so that every server process knows the
# same.


# Even if it looks the same: a file that it includes may have changed, or another process have led.
REREAD_SECONDS = 60.0


class TopologyPublisher:
    """The file is Slurm's and no verdict rests on it, so a broken one stops no server."""

    def __init__(self, database: Database, path: Path | None) -> None:
        self._database, self._path = database, path
        self._stamp, self._due_at = stamp_of(path), float("-inf")
        self._trouble = ""

    def publish(self) -> None:
        """Only the leader calls it."""
        before, self._stamp = self._stamp, stamp_of(self._path)
        if self._stamp != before:
            # Half of a file can be valid, so it is read only once it has stood still.
            self._due_at = float("-inf")
        elif time.monotonic() >= self._due_at:
            self._copy()
            self._due_at = time.monotonic() + REREAD_SECONDS

    def _copy(self) -> None:
        try:
            found = read_topology(self._path) if self._path else {}
        except PreflightError as error:
            if str(error) != self._trouble:
                log.error("the last good topology stays in force: %s", error)
            self._trouble = str(error)
            return
        self._trouble = ""
        with self._database.read() as connection:
            is_news = found != topology.load_file(connection)
        if is_news and stamp_of(self._path) == self._stamp:
            with self._database.write() as connection:
                topology.save_file(connection, found)
