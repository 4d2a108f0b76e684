"""Reads what several of the doctor's checks need: the settings, the agent and the scheduler."""

import os
import socket
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight.model.tolerations import Tolerations
from preflight.policy.drain_state import SchedulerNode
from preflight.scheduler.factory import (
    batch_scheduler_for,
    read_scheduler_config,
    toleration_reader_for,
)
from preflight.scheduler.protocol import SchedulerConfig, SchedulerError
from preflight_agent.hook_listener import AgentInfo
from preflight_agent.hooks.client import ask_agent, read_settings
from preflight_agent.reporting.client import Client
from preflight_cli.doctor.findings import PODS, SYSTEMD, ServiceAdvice
from preflight_cli.settings import load_settings

AGENT_SECONDS = 3
SLURM_SECONDS = 12  # scontrol gives up after 10, with a better message than our timeout's
KUBERNETES_SECONDS = 10
# What is still taken from a settings file that does not load.
SALVAGED_SETTINGS = ("state_dir", "server", "token", "token_file", "ca", "node", "scontrol")


@dataclass(frozen=True)
class Config:
    """The settings file, and why it does not load, if it does not."""

    path: Path
    settings: Settings
    error: str | None = None

    @property
    def needs_root(self) -> bool:
        """Whether this user lacks permission to read the file."""
        try:
            self.path.open("rb").close()
        except OSError as error:
            return isinstance(error, PermissionError)
        return False


@dataclass(frozen=True)
class SlurmInfo:
    """Slurm's configuration and nodes, as `scontrol` shows them."""

    config: SchedulerConfig
    nodes: dict[str, SchedulerNode]


@dataclass(frozen=True)
class Context:
    """What is known of this machine. Whatever did not answer is an error."""

    config: Config
    configured_name: str  # from the settings, or else the host name
    agent: AgentInfo | OSError
    slurm: SlurmInfo | SchedulerError | None  # None on Kubernetes
    kubernetes: Tolerations | PreflightError | None  # None anywhere else
    has_health_check: bool  # Slurm runs our HealthCheckProgram

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def running_agent(self) -> AgentInfo | None:
        return self.agent if isinstance(self.agent, AgentInfo) else None

    @property
    def reported_name(self) -> str:
        """The name under which this machine reports."""
        return (self.running_agent and self.running_agent.node) or self.configured_name

    @property
    def slurm_name(self) -> str | None:
        """The name under which Slurm runs jobs on this machine, if that can be told."""
        nodes = self.slurm.nodes if isinstance(self.slurm, SlurmInfo) else {}
        host = _short_name(socket.gethostname())
        here = [n.name for n in nodes.values() if _short_name(n.host_name or n.name) == host]
        our_names = (self.reported_name, self.configured_name)
        exact = [name for name in our_names if name in (here or nodes)]
        similar = [name for name in nodes if _short_name(name) == _short_name(self.reported_name)]
        return next(iter([*exact, *here, *similar]), None)

    @property
    def is_compute_node(self) -> bool | None:
        """Whether jobs run here, unlike on a head or login node. None if we cannot tell."""
        has_had_agent = not isinstance(self.agent, FileNotFoundError | PermissionError)
        if self.slurm_name or has_had_agent or self.settings.node or self.settings.local:
            return True
        return None if isinstance(self.slurm, SchedulerError) else False

    @property
    def advice(self) -> ServiceAdvice:
        return PODS if self.kubernetes else SYSTEMD

    @property
    def is_controller(self) -> bool:
        """Whether slurmctld runs on this machine."""
        if not isinstance(self.slurm, SlurmInfo):
            return False
        controllers = self.slurm.config.names("SlurmctldHost")
        return _short_name(socket.gethostname()) in map(_short_name, controllers)


def read_config(path: Path, **flags: str | None) -> Config:
    """Load the settings or, if that fails, those of them that can still be read."""
    try:
        return Config(path, load_settings(**flags))
    except PreflightError as error:
        # The hooks' own parser reads what it can from any file.
        values = read_settings(str(path)) | {key: value for key, value in flags.items() if value}
        valid = {}
        for key in values.keys() & SALVAGED_SETTINGS:
            with suppress(ValidationError):
                Settings.model_validate({key: values[key]})
                valid[key] = values[key]
        return Config(path, Settings.model_validate(valid), str(error))


def query_agent(settings: Settings) -> AgentInfo | OSError:
    """Ask the running agent how it is set up. Return the error if it does not answer."""
    try:
        reply = ask_agent(str(settings.state_dir), "who\n", AGENT_SECONDS)
        return AgentInfo.model_validate_json(reply)
    except ValidationError:
        return OSError("it does not answer like an agent of this release")
    except OSError as error:
        return error


def query_slurm(settings: Settings) -> SlurmInfo | SchedulerError:
    """Read Slurm's configuration and nodes. Return the error if it does not answer."""
    try:
        config = read_scheduler_config(settings, SLURM_SECONDS)
        return SlurmInfo(config, batch_scheduler_for(settings, SLURM_SECONDS).nodes())
    except SchedulerError as error:
        return error


def query_kubernetes(settings: Settings) -> Tolerations | PreflightError:
    """Read tolerations from the API server if the settings allow that, or else from our server."""
    if settings.local:
        return Tolerations(scheduler=None)
    errors = []
    try:
        if read := toleration_reader_for(settings, KUBERNETES_SECONDS):
            return read()
    except PreflightError as error:  # the server may have the credentials that this shell lacks
        errors.append(error)
    try:
        with closing(Client.of(settings)) as client:
            return client.ask(Tolerations, "GET", "tolerations", timeout=KUBERNETES_SECONDS)
    except PreflightError as error:
        errors.append(PreflightError(str(error).partition("; ")[0]))
    return errors[0]


def is_on_kubernetes(
    settings: Settings, slurm: SlurmInfo | SchedulerError, answer: Tolerations | PreflightError
) -> bool:
    """Go by the settings, or else the server. Being in a pod counts last: Slurm may run in pods."""
    served = answer.scheduler if isinstance(answer, Tolerations) else None
    if scheduler := settings.scheduler or served:
        return scheduler == "kubernetes"
    return is_in_pod() and isinstance(slurm, SchedulerError) and slurm.is_not_installed


def is_in_pod() -> bool:
    """Return whether this process runs in a Kubernetes pod."""
    return "KUBERNETES_SERVICE_HOST" in os.environ


def _short_name(host: str) -> str:
    return host.partition(".")[0].lower()
