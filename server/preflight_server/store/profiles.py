"""The site's profiles as the leader has published them, so that every process serves the same."""

import time
from dataclasses import dataclass, field

from sqlalchemy import Connection

from preflight.checks.profiles.loading import Group
from preflight.model.api import NodeProfile
from preflight.model.report import Record
from preflight_server.store import singletons

REFRESH_SECONDS = 1.0
GROUPS_NOTE, EDITION_NOTE = "profiles", "profiles-edition"


class Published(Record):
    groups: tuple[Group, ...] = ()


class Edition(Record):
    """Small, so that asking whether anything has changed is cheap."""

    id: str = ""  # empty until something is published
    trouble: str | None = None  # why the file is not what is served


@dataclass(frozen=True)
class _Index:
    edition: str = ""
    named: dict[str, Group] = field(default_factory=dict)
    rest: Group | None = None

    @classmethod
    def of(cls, published: Published, edition: str = "") -> "_Index":
        named = {node: group for group in published.groups for node in group.nodes or ()}
        return cls(edition, named, next((g for g in published.groups if g.nodes is None), None))

    def group_of(self, node: str) -> Group | None:
        return self.named.get(node, self.rest)


class Directory:
    """One process's copy of what is published."""

    def __init__(self) -> None:
        self._index, self._due_at = _Index(), float("-inf")

    def digest_for(self, connection: Connection, node: str) -> str | None:
        """For a receipt. It asks the database once a second at most."""
        if time.monotonic() >= self._due_at:
            self._refresh(connection)
        group = self._index.group_of(node)
        return group.digest if group else None

    def profile_for(self, connection: Connection, node: str) -> NodeProfile:
        """Never stale: the agent that asks may have heard of a change from another process."""
        if group := self._refresh(connection).group_of(node):
            return NodeProfile(group=group.name, digest=group.digest, profile=group.profile)
        return NodeProfile()

    def _refresh(self, connection: Connection) -> _Index:
        index, edition = self._index, singletons.load(connection, EDITION_NOTE, Edition).id
        if edition != index.edition:
            index = self._index = _Index.of(
                singletons.load(connection, GROUPS_NOTE, Published), edition
            )
        self._due_at = time.monotonic() + REFRESH_SECONDS
        return index
