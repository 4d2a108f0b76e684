"""Pauses other work while an admission request is being answered.

A scheduler waits for admission, and nobody waits for a report. A request takes the GIL some fifty
times, and each time would wait for whatever else is running.
"""

import threading
import time

from starlette.types import ASGIApp, Receive, Scope, Send

URGENT_PATH = "/api/v1/admission"
LONGEST_WAIT_SECONDS = 0.05
WAIT_IN_A_SECOND = 0.4  # in all, so that a flood of admissions cannot hold up reports for ever


class AdmissionPriority:
    """Counts the admission requests in progress, so that other work can wait for them."""

    def __init__(self) -> None:
        self._urgent, self._is_clear = 0, threading.Event()
        self._is_clear.set()
        self._waited, self._counted_at = 0.0, time.monotonic()

    def middleware(self, app: ASGIApp) -> ASGIApp:
        """Wrap an application so that its admission requests are counted."""

        async def first(scope: Scope, receive: Receive, send: Send) -> None:
            if scope.get("path") != URGENT_PATH:
                return await app(scope, receive, send)
            self._urgent += 1
            self._is_clear.clear()
            try:
                return await app(scope, receive, send)
            finally:
                self._urgent -= 1
                if not self._urgent:
                    self._is_clear.set()

        return first

    def give_way(self) -> None:
        """Wait briefly if an admission request is in progress. Call it between long steps."""
        if self._is_clear.is_set():
            return
        now = time.monotonic()
        if now - self._counted_at > 1:
            self._waited, self._counted_at = 0.0, now
        if self._waited < WAIT_IN_A_SECOND:
            self._is_clear.wait(LONGEST_WAIT_SECONDS)
            self._waited += time.monotonic() - now
