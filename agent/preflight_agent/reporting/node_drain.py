"""Drains and undrains this node in Slurm, in the cases where the server does not."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from preflight.policy.drain_state import REASON_PREFIX
from preflight.policy.scheduler_node import SchedulerNode
from preflight.scheduler.protocol import AgentScheduler, SchedulerError

SCHEDULER_SECONDS = 5.0
# A hook that has permission drains its node, and Slurm then acts on its exit code. An undrain in
# between would be undone, with a reason that is not ours.
HOOK_SECONDS = 5.0
MARKER_MAX_AGE_SECONDS = 3600

log = logging.getLogger(__name__)


class NodeDrain:
    """This node's drain in the scheduler.

    `is_known_clear` remembers that we have no drain to undo, so that a healthy node never calls
    Slurm. A health check, which exits after one run, remembers that in the file `marker`.
    Forgetting then means removing a file, which works on a full disk.
    """

    def __init__(self, scheduler: AgentScheduler, marker: Path | None = None) -> None:
        self._scheduler, self._marker = scheduler.with_timeout(SCHEDULER_SECONDS), marker
        self.is_known_clear, self._hook_deadline = False, 0.0
        with suppress(OSError):
            age = time.time() - marker.stat().st_mtime if marker else -1
            self.is_known_clear = 0 <= age < MARKER_MAX_AGE_SECONDS

    @property
    def awaits_hook(self) -> bool:
        """Whether a hook has drain permission and may not have used it yet."""
        return time.monotonic() < self._hook_deadline

    def expect_hook(self) -> None:
        """Note that a hook is about to drain the node."""
        self._hook_deadline = time.monotonic() + HOOK_SECONDS
        self._set_clear(False)

    def read(self, name: str, timeout: float = SCHEDULER_SECONDS) -> SchedulerNode:
        """Return this node's current status in the scheduler."""
        node = self._scheduler.with_timeout(timeout).nodes([name]).get(name)
        if node is None:
            raise SchedulerError(f"Slurm has no node {name}; set `node` to its NodeName")
        if not node.reason.startswith(REASON_PREFIX):
            self._set_clear(True)
        return node

    def may_drain(self, node: SchedulerNode, reason: str) -> bool:
        """Return whether `reason` may replace the one that the node has."""
        return self._scheduler.may_drain(node, reason)

    def drain(self, node: SchedulerNode, reason: str) -> None:
        """Drain the node, unless that would replace a reason that must stay."""
        if self.may_drain(node, reason):
            self._set_clear(False)
            self._scheduler.drain([node.name], reason)
            log.warning("drained the node: %s", reason)

    def undrain(self, node: SchedulerNode) -> None:
        """Undrain the node, if the drain is ours and no hook is about to drain it."""
        if node.is_ours and not self.awaits_hook:
            self._scheduler.undrain([node.name])
            log.warning("undrained the node; the drain reason was %s", node.reason)
            self._set_clear(True)

    def _set_clear(self, is_clear: bool) -> None:
        self.is_known_clear = is_clear and not self.awaits_hook
        with suppress(OSError):
            if self._marker and self.is_known_clear:
                self._marker.touch()
            elif self._marker:
                self._marker.unlink()
