"""Defines what Preflight needs of a scheduler.

Every scheduler implements `Scheduler`. The other protocols each serve one feature, and a scheduler
implements them only where that feature makes sense.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Protocol, runtime_checkable

from preflight.model.errors import PreflightError
from preflight.policy.drain_state import SchedulerNode
from preflight.scheduler.topology import Switches

UNLIMITED_SECONDS = 65534


class SchedulerError(PreflightError):
    """The scheduler could not be read, or refused a change. That is never the node's fault.

    `is_unavailable` means that it timed out or is overloaded, so more calls now would not help.
    """

    def __init__(
        self, message: str, *, is_unavailable: bool = False, is_not_installed: bool = False
    ) -> None:
        super().__init__(message)
        self.is_unavailable, self.is_not_installed = is_unavailable, is_not_installed


class TokenRefusedError(PreflightError):
    """A token is not valid, or is not an agent's. The message may be shown to its sender."""


@dataclass(frozen=True)
class JobPlacement:
    """Where and when a job ran."""

    id: str  # its own number, even if it is an array's task or a heterogeneous job's component
    nodes: str  # a host list
    start: datetime
    end: datetime | None


@dataclass(frozen=True)
class JobState:
    """Whether a job is still on its nodes, and whether others may be using its GPUs."""

    is_running: bool
    shares_gpus: bool


@dataclass(frozen=True)
class Reservation:
    """Nodes that are set aside from `start` to `end`, both in seconds since the epoch."""

    name: str
    start: float
    end: float
    nodes: frozenset[str]


@dataclass(frozen=True)
class SchedulerConfig:
    """The configuration that a batch scheduler is running with: the values of each key it sets."""

    entries: Mapping[str, list[str]]

    @property
    def release(self) -> tuple[int, ...]:
        """The scheduler's version, such as (23, 2)."""
        return tuple(map(int, re.findall(r"\d+", self.name("SLURM_VERSION"))[:2]))

    def values(self, key: str) -> list[str]:
        """Return a key's values. A key may be repeated, or not be set."""
        return self.entries.get(key, [])

    def words(self, key: str) -> list[str]:
        """Return the options in a key's comma-separated values."""
        return [word.strip() for value in self.values(key) for word in value.split(",")]

    def has(self, key: str, word: str) -> bool:
        """Return whether a key's list of options includes `word`."""
        return word.lower() in map(str.lower, self.words(key))

    def names(self, key: str) -> list[str]:
        """Return the users or hosts that a key names, without their ids and addresses."""
        return [value.partition("(")[0] for value in self.values(key)]  # as in slurm(2000)

    def name(self, key: str) -> str:
        """Return the first of `names`, or an empty string."""
        return next(iter(self.names(key)), "")

    def seconds(self, key: str) -> int | None:
        """Return a time limit, or None if it is not set or is unlimited."""
        found = re.match(r"\d{1,9}", self.name(key))
        return int(found[0]) if found and int(found[0]) < UNLIMITED_SECONDS else None


class Scheduler(Protocol):
    """Reads, drains and undrains nodes. This is all that the server needs.

    Here and in the other protocols, a call that fails raises `SchedulerError`.
    """

    def nodes(self, names: Collection[str] = ()) -> dict[str, SchedulerNode]:
        """Return the named nodes, or all that we watch. It is an error if there are none at all."""

    def drain(self, names: Collection[str], reason: str) -> None:
        """Keep new jobs off the nodes. It may replace any reason, so read the nodes first."""

    def undrain(self, names: Collection[str]) -> None:
        """End the nodes' drains, and nothing else that keeps them out of service."""

    def has_jobs(self, name: str) -> bool:
        """Return whether any job is on a node. With a suspended one, it may show as idle."""


@runtime_checkable
class Rebooter(Protocol):
    """A scheduler that can reboot nodes. With any other, the site's command does that."""

    def reboot(self, name: str, reason: str) -> None:
        """Reboot a drained node once it is idle. It stays drained, with `reason` as its reason."""


class TokenReviewer(Protocol):
    """Verifies the JWTs that a scheduler gives to agents, or raises `TokenRefusedError`."""

    def read_expiry(self, token: str) -> float:
        """Return the expiry that a token claims, if it claims to be for us. This makes no call."""

    def review(self, token: str) -> str:
        """Return the node whose agent has this token."""


class BatchScheduler(Scheduler, Protocol):
    """A scheduler that a user's command can ask about jobs, addresses and switches."""

    def find_job(self, job_id: str) -> JobPlacement:
        """Return where and when a job ran."""

    def node_address(self, name: str) -> str | None:
        """Return the host name or address at which the scheduler reaches a node, if it has one."""

    def find_switches(self, nodes: Iterable[str], file: Path | None) -> tuple[Switches, list[str]]:
        """Return the switches above each of `nodes` that has any, and notes for the user.

        Without a `file` it uses the scheduler's own topology, and errors in that become notes.
        """


class AgentScheduler(Scheduler, Protocol):
    """A scheduler that an agent can call from its node, to read jobs and to drain that node."""

    def with_timeout(self, seconds: float) -> "AgentScheduler":
        """Return the same scheduler with another time limit for each call."""

    def runs_jobs_here(self) -> bool:
        """Return whether the scheduler's node daemon is running on this machine."""

    def job_state(self, job_id: str) -> JobState:
        """Return a job's state. One that the scheduler has forgotten is not running."""

    def may_drain(self, node: SchedulerNode, reason: str) -> bool:
        """Return whether `reason` may replace the node's drain reason, by the hooks' rule."""

    def parse_node(self, name: str, state: str, reason: str) -> SchedulerNode:
        """Rebuild a node from the `state` and `reason` that its agent sent to the server."""


class Reservations(Protocol):
    """Sets nodes aside and starts jobs on them, for a burn-in."""

    def check_can_launch(self) -> None:
        """Raise an error unless this process can start and cancel jobs."""

    def by_name(self) -> dict[str, Reservation]:
        """Return every reservation, whoever made it."""

    def create(self, name: str, nodes: Collection[str], minutes: int | None) -> None:
        """Reserve idle nodes for this user, from now. With no `minutes` it never ends."""

    def set_nodes(self, name: str, nodes: Collection[str]) -> None:
        """Replace a reservation's nodes."""

    def delete(self, name: str) -> None:
        """Delete a reservation, if it exists."""

    def cancel_jobs(self, name: str) -> None:
        """Cancel the jobs in a reservation, and wait for them to end."""

    def launcher(
        self, name: str, nodes: Sequence[SchedulerNode], partitions: Collection[str], minutes: int
    ) -> list[str]:
        """Return a command prefix that runs a program once on each node, with all its hardware."""


class JobQueue(Protocol):
    """Queues jobs that each take one whole node, for a sweep."""

    def check_preempts_nothing(self) -> None:
        """Raise an error if the jobs might end others that are running."""

    def can_run_on(self, node: SchedulerNode) -> bool:
        """Return whether a job for this node could start, once the node is free."""

    def nodes_with_job(self, name: str) -> set[str]:
        """Return the nodes for which a job of this name is waiting or running."""

    def submit(self, name: str, node: SchedulerNode, command: Sequence[str], minutes: int) -> None:
        """Queue a job that runs a command on this node, as soon as its present jobs have ended."""
