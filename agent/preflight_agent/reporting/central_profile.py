"""Fetches this node's profile from the server, and caches it on disk."""

import logging
from collections.abc import Callable
from pathlib import Path

from preflight.checks.profile_loading import CENTRAL_COPY, parse_profile
from preflight.model.api import NodeProfile, Receipt
from preflight.model.errors import PreflightError
from preflight.model.profile import Profile
from preflight_agent.log_once import RecurringError
from preflight_agent.reporting.client import Client, NotFoundError, ResponseError
from preflight_agent.state_file import StateFile

log = logging.getLogger(__name__)


class CachedProfile(NodeProfile):
    """The cached copy, for `preflight check` and for an agent that starts without its server."""

    is_known: bool = False  # the server has said what the profile is, or that there is none
    unreadable: str | None = None  # why a newer profile is not in use


class CentralProfile:
    """Keeps `profile` equal to the server's, or to `fallback` while the server has none."""

    def __init__(self, client: Client, state_dir: Path, fallback: Profile) -> None:
        self._client, self._fallback = client, fallback
        self._file = StateFile(state_dir, CENTRAL_COPY, CachedProfile())
        self._cached = self._file.load()
        self._fetch_error = RecurringError("get the profile")
        self._has_asked = False
        try:
            self.profile = self._parse(self._cached, str(state_dir / CENTRAL_COPY))
        except PreflightError as error:
            log.warning("ignoring the cached profile: %s", error)
            self._cached, self.profile = CachedProfile(), fallback
        self._last_digest = self._cached.digest

    @property
    def is_known(self) -> bool:
        return self._cached.is_known

    def exists(self) -> bool:
        """Return whether the server is known to have a profile for this node."""
        return self._cached.digest is not None

    def confirm(self, node: str, use: Callable[[Profile], None]) -> None:
        """Fetch the profile before the first report, and call `use` with it if it has changed.

        Raise PreflightError if the report should wait. Without its profile, a node may fail for
        something that the site allows, or pass although it lacks a part.
        """
        try:
            if not (self._has_asked and self.is_known):
                self._fetch(node, use)
        except ResponseError:
            self._has_asked = True  # a receipt will show whether the cached copy is stale
            if not self.is_known:
                raise
        if not self.is_known:
            raise PreflightError(f"the node's profile is unreadable: {self._cached.unreadable}")

    def refresh(self, node: str, receipt: Receipt, use: Callable[[Profile], None]) -> None:
        """Fetch the profile and call `use` with it, if the receipt shows that it has changed."""
        try:
            if receipt.profile != self._last_digest:
                self._fetch(node, use)
        except PreflightError as error:
            self._fetch_error.log(error)
        self._file.save(self._cached)  # again, in case the disk was full

    def _fetch(self, node: str, use: Callable[[Profile], None]) -> None:
        try:
            served = self._client.ask(NodeProfile, "GET", f"nodes/{node}/profile")
        except NotFoundError:
            if self.exists():  # a 404 from a proxy or an older server withdraws no profile
                raise
            served = NodeProfile()
        self._has_asked, self._last_digest = True, served.digest
        try:
            profile = self._parse(served, "the server's profile")
        except PreflightError as error:
            self._fetch_error.log(f"{error}; the previous one stays in use, so upgrade this agent")
            self._cached = self._cached.with_changes(unreadable=str(error))
        else:
            self._fetch_error.clear()
            if served.digest != self._cached.digest:
                name = f"the profile of {served.group or 'all nodes'} ({served.digest})"
                name = name if served.digest else "no profile"
                log.info("the server now has %s for this node", name)
            if profile != self.profile:
                use(profile)
            self.profile, self._cached = profile, CachedProfile(**dict(served), is_known=True)
        self._file.save(self._cached)

    def _parse(self, served: NodeProfile, source: str) -> Profile:
        return parse_profile(served.profile, source) if served.digest else self._fallback
