"""Follows the profile that the server has for this node."""

import logging
from collections.abc import Callable
from pathlib import Path

from preflight.checks.profiles.loading import CENTRAL_COPY, parse_profile
from preflight.model.api import NodeProfile, Receipt
from preflight.model.errors import PreflightError
from preflight.model.profile import Profile
from preflight_agent.log_once import Trouble
from preflight_agent.server_client import AnswerError, Client, NotFoundError
from preflight_agent.state_file import Memo

log = logging.getLogger(__name__)


class Copy(NodeProfile):
    """What the state folder keeps, for starts with no server and for `preflight check`."""

    is_known: bool = False  # the server has said what the profile is, or that there is none
    unreadable: str | None = None  # why a newer one is not in force


class CentralProfile:
    """`fallback` is in force while the server has none for the node."""

    def __init__(self, client: Client, folder: Path, fallback: Profile) -> None:
        self._client, self._fallback = client, fallback
        self._memo, self._trouble = Memo(folder, CENTRAL_COPY, Copy()), Trouble("get the profile")
        self._copy, self._has_asked = self._memo.load(), False
        try:
            self.profile = self._parsed(self._copy, str(folder / CENTRAL_COPY))
        except PreflightError as error:
            log.warning("starting without %s", error)
            self._copy, self.profile = Copy(), fallback
        self._last_seen = self._copy.digest

    @property
    def is_known(self) -> bool:
        return self._copy.is_known

    def exists(self) -> bool:
        return self._copy.digest is not None

    def confirm(self, node: str, use: Callable[[Profile], None]) -> None:
        """Before a report: asks once after each start, since the copy may be old, or missing.

        It raises if the report should not go now. Without its profile, a node may fail where the
        site allows what it has, and pass where it lacks a part.
        """
        try:
            if not (self._has_asked and self.is_known):
                self._fetch(node, use)
        except AnswerError:
            self._has_asked = True  # a receipt will tell if the copy is old
            if not self.is_known:
                raise
        if not self.is_known:
            raise PreflightError(f"the node's profile is unreadable: {self._copy.unreadable}")

    def follow(self, node: str, word: Receipt, use: Callable[[Profile], None]) -> None:
        """After a report, whose receipt tells whether the profile has changed."""
        try:
            if word.profile != self._last_seen:
                self._fetch(node, use)
        except PreflightError as error:
            self._trouble.began(error)
        self._memo.save(self._copy)  # again, if the disk was full

    def _fetch(self, node: str, use: Callable[[Profile], None]) -> None:
        try:
            served = self._client.ask(NodeProfile, "GET", f"nodes/{node}/profile")
        except NotFoundError:
            if self.exists():  # a proxy's answer, or an older server's, withdraws nothing
                raise
            served = NodeProfile()
        self._has_asked, self._last_seen = True, served.digest
        try:
            profile = self._parsed(served, "the server's profile")
        except PreflightError as error:
            self._trouble.began(f"{error}; the last one stays in force, so upgrade this agent")
            self._copy = self._copy.model_copy(update={"unreadable": str(error)})
        else:
            self._trouble.ended()
            if served.digest != self._copy.digest:
                log.info("the server's profile for this node is now %s", _title(served))
            if profile != self.profile:
                use(profile)
            self.profile, self._copy = profile, Copy(**dict(served), is_known=True)
        self._memo.save(self._copy)

    def _parsed(self, served: NodeProfile, source: str) -> Profile:
        return parse_profile(served.profile, source) if served.digest else self._fallback


def _title(served: NodeProfile) -> str:
    return f"that of {served.group or 'all nodes'} ({served.digest})" if served.digest else "none"
