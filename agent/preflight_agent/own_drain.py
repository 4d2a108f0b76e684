"""Reads and changes this node's drain in Slurm, where the server does not."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from preflight.policy.drain_state import OURS
from preflight.policy.scheduler_node import SchedulerNode
from preflight.scheduler.protocol import AgentScheduler, SchedulerError

SCHEDULER_SECONDS = 5.0
# A hook that has permission drains its node, and Slurm then acts on its exit code. An undrain in
# between would be undone, with a reason that is not ours.
HOOK_SECONDS = 5.0
TRUSTED_SECONDS = 3600

log = logging.getLogger(__name__)


class OwnDrain:
    """Remembers when there is nothing to undo, so that a healthy node never calls Slurm.

    A process that lasts only one pass remembers that in `marker`. Forgetting then means removing
    a file, which works on a full disk.
    """

    def __init__(self, scheduler: AgentScheduler, marker: Path | None = None) -> None:
        self._scheduler, self._marker = scheduler.with_timeout(SCHEDULER_SECONDS), marker
        self.is_settled, self._hook_until = False, 0.0
        with suppress(OSError):
            age = time.time() - marker.stat().st_mtime if marker else -1
            self.is_settled = 0 <= age < TRUSTED_SECONDS

    @property
    def awaits_hook(self) -> bool:
        return time.monotonic() < self._hook_until

    def expect_hook(self) -> None:
        self._hook_until = time.monotonic() + HOOK_SECONDS
        self._unsettle()

    def read(self, name: str, timeout: float = SCHEDULER_SECONDS) -> SchedulerNode:
        """Returns this node as the scheduler has it now."""
        node = self._scheduler.with_timeout(timeout).nodes([name]).get(name)
        if node is None:
            raise SchedulerError(f"Slurm has no node {name}; set `node` to its NodeName")
        if not node.reason.startswith(OURS):
            self._settle()
        return node

    def may_drain(self, node: SchedulerNode, reason: str) -> bool:
        """Returns whether `reason` may replace the one that the node has."""
        return self._scheduler.may_drain(node, reason)

    def drain(self, node: SchedulerNode, reason: str) -> None:
        """Drains the node, unless that would replace a reason that must stay."""
        if self.may_drain(node, reason):
            self._unsettle()
            self._scheduler.drain([node.name], reason)
            log.warning("drained: %s", reason)

    def undrain(self, node: SchedulerNode) -> None:
        """Undrains the node, if the drain is ours and no hook is about to drain it."""
        if node.is_ours and not self.awaits_hook:
            self._scheduler.undrain([node.name])
            log.warning("undrained, after %s", node.reason)
            self._settle()

    def _settle(self) -> None:
        self.is_settled = not self.awaits_hook
        if self._marker and self.is_settled:
            with suppress(OSError):
                self._marker.touch()

    def _unsettle(self) -> None:
        self.is_settled = False
        if self._marker:
            with suppress(OSError):
                self._marker.unlink()
