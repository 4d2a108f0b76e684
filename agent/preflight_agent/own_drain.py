"""Reads and changes this node's drain in Slurm, where the server does not."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from preflight.scheduler.slurm import Slurm, SlurmError
from preflight.scheduler.slurm_node import OURS, SlurmNode

SLURM_SECONDS = 5.0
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

    def __init__(self, scontrol: str | None, marker: Path | None = None) -> None:
        self._scontrol, self._marker = scontrol, marker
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

    def read(self, name: str, timeout: float = SLURM_SECONDS) -> SlurmNode:
        node = Slurm(self._scontrol, timeout).nodes([name]).get(name)
        if node is None:
            raise SlurmError(f"Slurm has no node {name}; set `node` to its NodeName")
        if not node.reason.startswith(OURS):
            self._settle()
        return node

    def drain(self, node: SlurmNode, reason: str) -> None:
        if node.accepts(reason):
            self._unsettle()
            Slurm(self._scontrol, SLURM_SECONDS).drain([node.name], reason)
            log.warning("drained: %s", reason)

    def undrain(self, node: SlurmNode) -> None:
        if node.is_ours and not self.awaits_hook:
            Slurm(self._scontrol, SLURM_SECONDS).undrain([node.name])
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
