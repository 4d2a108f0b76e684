"""Describes a node as its scheduler sees it, in terms that hold for any scheduler."""

from dataclasses import dataclass

from preflight.policy.drain_state import TEMPORARY_PREFIX


@dataclass(frozen=True)
class SchedulerNode:
    """What the scheduler has just reported about one node.

    `state` and `description` are in the scheduler's own words, for people. No rule reads them.
    """

    name: str
    state: str
    reason: str = ""  # the drain reason, whoever set it
    boot_time: float | None = None
    is_drained: bool = False  # by anybody
    is_out_of_service: bool = False  # drained or down, so that no job will start on it
    is_someone_elses: bool = False  # someone else has it drained, down, rebooting or powering off
    description: str = ""  # what someone else has done with it
    is_busy: bool = False  # it has a job

    # Only the agent, burn-in and doctor read the rest.
    is_idle: bool = False  # it has no job and is not in maintenance, but may be drained
    is_available: bool = False  # a job could start on it now
    is_fully_allocated: bool = False
    is_responding: bool = True
    gpus: int = 0  # how many the scheduler can allocate
    host_name: str = ""
    partitions: frozenset[str] = frozenset()

    @property
    def is_ours(self) -> bool:
        """Whether it is drained, and Preflight may undrain it."""
        return self.is_drained and not self.is_someone_elses

    @property
    def is_temporarily_drained(self) -> bool:
        """Whether it is under one of Preflight's temporary drains, as for a retest."""
        return self.is_ours and self.reason.startswith(TEMPORARY_PREFIX)
