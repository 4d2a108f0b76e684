"""Creates the scheduler that the settings call for."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight.model.tolerations import Tolerations
from preflight.scheduler.protocol import (
    AgentScheduler,
    BatchScheduler,
    JobQueue,
    Reservations,
    Scheduler,
    SchedulerConfig,
    TokenReviewer,
)
from preflight.scheduler.slurm.queue import SlurmQueue
from preflight.scheduler.slurm.reservations import SlurmReservations
from preflight.scheduler.slurm.scheduler import Slurm
from preflight.scheduler.slurm.scontrol import Scontrol, parse_config
from preflight.scheduler.slurm.topology import read_file
from preflight.scheduler.topology import Switches

if TYPE_CHECKING:
    from preflight.scheduler.kubernetes.api_server import ApiServer

DEFAULT_TIMEOUT = 20  # seconds, for one call


def server_scheduler_for(settings: Settings, timeout: float = DEFAULT_TIMEOUT) -> Scheduler:
    """Return the scheduler in which the server drains nodes."""
    if not settings.kubernetes:
        return Slurm(_scontrol(settings, timeout))
    api = _api_server(timeout)
    from preflight.scheduler.kubernetes.scheduler import Kubernetes

    return Kubernetes(api, settings.node_selector, settings.topology_labels)


def token_reviewer_for(settings: Settings, timeout: float) -> TokenReviewer | None:
    """Return what verifies the tokens that the scheduler gives to agents, if it gives any."""
    if not settings.kubernetes:
        return None
    api = _api_server(timeout)
    from preflight.scheduler.kubernetes.tokens import ServiceAccountTokens

    return ServiceAccountTokens(api)


def batch_scheduler_for(
    settings: Settings, timeout: float = DEFAULT_TIMEOUT, is_live: bool = True
) -> BatchScheduler:
    """Return the batch scheduler. `is_live` is false for simulated nodes and snapshots."""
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


def toleration_reader_for(settings: Settings, timeout: float) -> Callable[[], Tolerations] | None:
    """Return a function that reads which pods can run on a drained node, if drains are taints."""
    if not settings.kubernetes:
        return None
    api = _api_server(timeout)
    from preflight.scheduler.kubernetes.tolerations import read_tolerations

    return partial(read_tolerations, api)


def read_topology(path: Path) -> Switches:
    """Read a topology file that a user has named. Its format is Slurm's, on any cluster."""
    return read_file(path)


def _api_server(timeout: float) -> "ApiServer":
    """Load Kubernetes' client, which only a server needs to have installed."""
    if find_spec("kubernetes") is None:
        raise PreflightError("Kubernetes' client is not installed; install the extra `kubernetes`")
    from preflight.scheduler.kubernetes.api_server import ApiServer

    return ApiServer(timeout)


def _scontrol(settings: Settings, timeout: float, is_live: bool = True) -> Scontrol:
    # A snapshot or a simulated node may have a real node's name, so this machine's Slurm is asked
    # about it only if the settings name `scontrol`.
    is_allowed = is_live or "scontrol" in settings.model_fields_set
    return Scontrol(settings.scontrol if is_allowed else None, timeout)
