"""Trouble that comes back at every pass is logged when it begins and when it ends."""

import logging

log = logging.getLogger(__name__)


class Trouble:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        self.cause: str | None = None

    def began(self, cause: object) -> None:
        if str(cause) != self.cause:
            log.error("cannot %s: %s", self._subject, cause)
        self.cause = str(cause)

    def ended(self) -> None:
        if self.cause:
            log.info("can %s again", self._subject)
        self.cause = None
