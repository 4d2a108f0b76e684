"""The record of one attempt to repair a node."""

from typing import Literal

from pydantic import Field

from preflight.model.base_record import Record
from preflight.model.report import Action

# These interrupt the node, and may cure it with nobody there.
RESTART_ACTIONS: tuple[Action, ...] = ("reset", "reboot", "power-cycle")
MAX_RESTARTS = 2  # for one fault

# docs/reference/repair.md explains each one.
RepairStatus = Literal["requested", "started", "testing", "done", "failed", "timed-out", "aborted"]


class RepairAttempt(Record):
    """One reboot, or one call of the site's repair command."""

    id: str
    action: Action
    status: RepairStatus
    message: str = Field("", description="How it ended.")
    started_at: float = Field(description="In seconds since the epoch, like the next two.")
    restarted_at: float | None = Field(None, description="When the node was back, to be tested.")
    ended_at: float | None = None
    boot_id: str | None = Field(None, description="The node's, when the attempt began.")
    deadline: float = Field(0, description="Of its present step, in seconds of server uptime.")

    def __str__(self) -> str:
        return f"{self.action if self.is_restart else f'ticket to {self.action}'} {self.id}"

    def ended(self, status: RepairStatus, message: str, now: float) -> "RepairAttempt":
        """Return the attempt with its final status."""
        return self.with_changes(status=status, message=message, ended_at=now)

    @property
    def is_restart(self) -> bool:
        """Whether it acts on the node. Otherwise it only opens a ticket."""
        return self.action in RESTART_ACTIONS

    @property
    def is_active(self) -> bool:
        return self.status in ("requested", "started", "testing")
