"""Creates the scheduler that the settings call for. No other module knows which ones exist."""

from collections.abc import Mapping
from pathlib import Path

from preflight.model.settings import Settings
from preflight.scheduler.protocol import (
    AgentScheduler,
    JobQueue,
    Reservations,
    Scheduler,
    SchedulerConfig,
)
from preflight.scheduler.slurm.queue import SlurmQueue
from preflight.scheduler.slurm.reservations import SlurmReservations
from preflight.scheduler.slurm.scheduler import Slurm
from preflight.scheduler.slurm.scontrol import Scontrol, parse_config
from preflight.scheduler.slurm.topology import read_file
from preflight.scheduler.topology import Switches

DEFAULT_TIMEOUT = 20  # seconds, for one call


def scheduler_for(
    settings: Settings, timeout: float = DEFAULT_TIMEOUT, is_live: bool = True
) -> Scheduler:
    """Return the cluster's scheduler. `is_live` is false for simulated nodes and snapshots."""
    return Slurm(_scontrol(settings, timeout, is_live))


def agent_scheduler_for(
    settings: Settings, timeout: float = DEFAULT_TIMEOUT, is_live: bool = True
) -> AgentScheduler:
    """Return the scheduler as an agent calls it from its node."""
    return Slurm(_scontrol(settings, timeout, is_live))


def reservations_for(settings: Settings, timeout: float = DEFAULT_TIMEOUT) -> Reservations:
    """Return the scheduler's reservations."""
    return SlurmReservations(_scontrol(settings, timeout))


def queue_for(settings: Settings, environment: Mapping[str, str]) -> JobQueue:
    """Return the scheduler's queue. The jobs that are submitted to it get these variables."""
    return SlurmQueue(_scontrol(settings, DEFAULT_TIMEOUT), environment)


def read_scheduler_config(settings: Settings, timeout: float) -> SchedulerConfig:
    """Ask the scheduler for the configuration that it is running with."""
    return parse_config(_scontrol(settings, timeout).run("show", "config"))


def read_topology(path: Path) -> Switches:
    """Read a topology file that a user has named. Its format is Slurm's, on any cluster."""
    return read_file(path)


def _scontrol(settings: Settings, timeout: float, is_live: bool = True) -> Scontrol:
    # A snapshot or a simulated node may have a real node's name, so this machine's Slurm is asked
    # about it only if the settings name `scontrol`.
    is_allowed = is_live or "scontrol" in settings.model_fields_set
    return Scontrol(settings.scontrol if is_allowed else None, timeout)
