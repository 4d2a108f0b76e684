"""Stores the site's profiles as the leader published them, so every process serves the same."""

import time
from dataclasses import dataclass, field

from sqlalchemy import Connection

from preflight.checks.profile_loading import ProfileGroup
from preflight.model.api import NodeProfile
from preflight.model.base_record import Record
from preflight_server.store import singletons

REFRESH_SECONDS = 1.0
PROFILES_KEY, VERSION_KEY = "profiles", "profiles-edition"


class PublishedProfiles(Record):
    """The groups of the site's profiles file."""

    groups: tuple[ProfileGroup, ...] = ()


class ProfilesVersion(Record):
    """Identifies what is published. It is small, so that checking for a change is cheap."""

    id: str = ""  # empty until something is published
    trouble: str | None = None  # the error in the file, if an older version is being served


@dataclass(frozen=True)
class _Index:
    """Finds a node's group among the published ones."""

    version: str = ""
    by_node: dict[str, ProfileGroup] = field(default_factory=dict)
    default: ProfileGroup | None = None

    def find_group(self, node: str) -> ProfileGroup | None:
        return self.by_node.get(node, self.default)


class ProfileCache:
    """One process's cached copy of the published profiles."""

    def __init__(self) -> None:
        self._index, self._due_at = _Index(), float("-inf")

    def digest_for(self, connection: Connection, node: str) -> str | None:
        """Return the digest of a node's profile. It checks the database at most once a second."""
        if time.monotonic() >= self._due_at:
            self._refresh(connection)
        group = self._index.find_group(node)
        return group.digest if group else None

    def profile_for(self, connection: Connection, node: str) -> NodeProfile:
        """Return a node's current profile. Another process may have told its agent of a change."""
        if group := self._refresh(connection).find_group(node):
            return NodeProfile(group=group.name, digest=group.digest, profile=group.profile)
        return NodeProfile()

    def _refresh(self, connection: Connection) -> _Index:
        index, version = self._index, singletons.load(connection, VERSION_KEY, ProfilesVersion).id
        if version != index.version:
            groups = singletons.load(connection, PROFILES_KEY, PublishedProfiles).groups
            by_node = {node: group for group in groups for node in group.nodes or ()}
            default = next((group for group in groups if group.nodes is None), None)
            index = self._index = _Index(version, by_node, default)
        self._due_at = time.monotonic() + REFRESH_SECONDS
        return index
