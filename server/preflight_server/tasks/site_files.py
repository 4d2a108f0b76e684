"""Copies the site's profiles file and topology file into the database.

Every server process then serves the same content, whichever machine it runs on.
"""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from uuid import uuid4

from sqlalchemy import Connection

from preflight.checks.profile_loading import ProfileGroup, read_profile_groups
from preflight.model import hostlist
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.scheduler.factory import read_topology
from preflight_server.store import audit, singletons, topology
from preflight_server.store.database import Database
from preflight_server.store.profiles import (
    PROFILES_KEY,
    VERSION_KEY,
    ProfilesVersion,
    PublishedProfiles,
)

log = logging.getLogger(__name__)

# The topology is read again even if its file looks the same: a file that it includes may have
# changed, or another process may have been the leader.
REREAD_SECONDS = 60.0


class ProfilePublisher:
    """Copies the profiles file into the database, and audits each change.

    An invalid file leaves the stored profiles in force. If there are none, creating this raises
    `PreflightError`, so that the server does not start.
    """

    def __init__(self, database: Database, path: Path | None, clock: Callable[[], float]) -> None:
        self._database, self._path, self._clock = database, path, clock
        self._stamp = self._read_stamp = _file_stamp(self._path)
        self._error: str | None = None
        self._published: ProfilesVersion | None = None  # as stored when it last matched the file
        with database.read() as connection:
            is_first = not singletons.load(connection, VERSION_KEY, ProfilesVersion).id
            stored = singletons.load(connection, PROFILES_KEY, PublishedProfiles)
        self._groups = stored if path else PublishedProfiles(groups=())
        if path:
            self._read(path, self._stamp)
        if self._error and not stored.groups:
            raise PreflightError(self._error)
        if path and is_first:  # or the first agents would be told that they have none
            self._save()

    def publish(self) -> None:
        """Store the file's profiles if they have changed. Only the leader calls this."""
        stamp, before = _file_stamp(self._path), self._stamp
        self._stamp = stamp
        if stamp != before:
            return  # half of a file can be valid, so it is read only once it stops changing
        if self._path and stamp != self._read_stamp:
            self._read(self._path, stamp)
        with self._database.read() as connection:
            version = singletons.load(connection, VERSION_KEY, ProfilesVersion)
        if version != self._published and stamp == self._read_stamp and (self._path or version.id):
            self._save()

    def _read(self, path: Path, stamp: object) -> None:
        try:
            groups, problem = PublishedProfiles(groups=tuple(read_profile_groups(path))), None
        except PreflightError as error:
            groups, problem = self._groups, str(error)
        if _file_stamp(self._path) == stamp:
            self._groups, self._error = groups, problem
            self._read_stamp, self._published = stamp, None

    def _save(self) -> None:
        with self._database.write() as connection:
            before = singletons.load(connection, VERSION_KEY, ProfilesVersion)
            old = singletons.load(connection, PROFILES_KEY, PublishedProfiles)
            version = ProfilesVersion(id=before.id, trouble=self._error)
            if self._error:
                if self._error != before.trouble:
                    message = f"invalid profiles file; keeping the last valid one: {self._error}"
                    log.error("%s", message)
                    audit.append(connection, self._clock(), "alert", None, message)
            elif old != self._groups:
                version = ProfilesVersion(id=uuid4().hex)
                singletons.save(connection, PROFILES_KEY, self._groups)
                self._audit(connection, _describe_changes(old, self._groups))
            elif before.trouble:
                self._audit(connection, "the file is valid again, and unchanged")
            if version != before:
                singletons.save(connection, VERSION_KEY, version)
        self._published = version

    def _audit(self, connection: Connection, change: str) -> None:
        source = f"from {self._path}" if self._path else "withdrawn, as `profiles` is not set"
        audit.append(connection, self._clock(), "operator", None, f"profiles {source}: {change}")


class TopologyPublisher:
    """Copies the scheduler's topology file into the database.

    The file is not ours and no verdict depends on it, so an invalid one does not stop the server.
    """

    def __init__(self, database: Database, path: Path | None) -> None:
        self._database, self._path = database, path
        self._stamp, self._due_at = _file_stamp(path), float("-inf")
        self._error = ""

    def publish(self) -> None:
        """Store the file's topology if it has changed. Only the leader calls this."""
        before, self._stamp = self._stamp, _file_stamp(self._path)
        if self._stamp != before:
            # Half of a file can be valid, so it is read only once it stops changing.
            self._due_at = float("-inf")
        elif time.monotonic() >= self._due_at:
            self._copy()
            self._due_at = time.monotonic() + REREAD_SECONDS

    def _copy(self) -> None:
        try:
            switches = read_topology(self._path) if self._path else {}
        except PreflightError as error:
            if str(error) != self._error:
                log.error("invalid topology file; keeping the last valid one: %s", error)
            self._error = str(error)
            return
        self._error = ""
        with self._database.read() as connection:
            has_changed = switches != topology.load_file(connection)
        if has_changed and _file_stamp(self._path) == self._stamp:
            with self._database.write() as connection:
                topology.save_file(connection, switches)


def _file_stamp(path: Path | None) -> object:
    """Return a value that changes when the file is edited, replaced or removed."""
    try:
        status = path.stat() if path else None
    except OSError as error:
        return error.errno
    return status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _describe_changes(old: PublishedProfiles, new: PublishedProfiles) -> str:
    """Describe for the audit log how two versions of the profiles differ."""
    before = {group.name or "common": group for group in old.groups}
    after = {group.name or "common": group for group in new.groups}
    changes = [f"{name} removed" for name in before if name not in after]
    for name, group in after.items():
        if name not in before:
            changes.append(f"{name} added, for {_describe_nodes(group)}")
            continue
        old_values, new_values = _flatten(before[name].profile), _flatten(group.profile)
        differences = [
            f"{key} {old_values.get(key, 'unset')} -> {new_values.get(key, 'unset')}"
            for key in sorted(old_values.keys() | new_values.keys())
            if old_values.get(key) != new_values.get(key)
        ]
        if set(before[name].nodes or ()) != set(group.nodes or ()):
            differences.append(f"nodes {_describe_nodes(before[name])} -> {_describe_nodes(group)}")
        if differences:
            changes.append(f"{name}: {', '.join(differences)}")
    return "; ".join(changes) or "only the order changed"


def _describe_nodes(group: ProfileGroup) -> str:
    return clip(hostlist.fold(group.nodes)) if group.nodes else "all other nodes"


def _flatten(values: dict[str, object], prefix: str = "") -> dict[str, object]:
    """Return nested values under dotted keys, such as `gpu.count`."""
    flat: dict[str, object] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
