"""Logs an error that repeats at every check run only when it starts, changes or ends."""

import logging

log = logging.getLogger(__name__)


class RecurringError:
    """The error state of one repeated action, such as "send the backlog"."""

    def __init__(self, action: str) -> None:
        self._action = action
        self._message: str | None = None

    def log(self, error: object) -> None:
        """Log that the action failed, unless it failed in the same way last time."""
        if str(error) != self._message:
            log.error("cannot %s: %s", self._action, error)
        self._message = str(error)

    def clear(self) -> None:
        """Log that the action works again, if it had been failing."""
        if self._message:
            log.info("can %s again", self._action)
        self._message = None
