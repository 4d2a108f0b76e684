"""What several of the doctor's checks need, asked for once."""

import socket
from dataclasses import dataclass

from pydantic import ValidationError

from preflight.checks.facts import probe_identity
from preflight.machine import open_machine
from preflight.model.settings import Settings
from preflight.policy.scheduler_node import SchedulerNode
from preflight.scheduler.factory import read_scheduler_config, scheduler_for
from preflight.scheduler.protocol import SchedulerConfig, SchedulerError
from preflight_agent.hooks.client import ask_agent
from preflight_agent.introduction import Introduction
from preflight_cli.doctor.config import Config

AGENT_SECONDS = 3
SLURM_SECONDS = 12  # scontrol gives up by itself after 10, and says more than a time-out would
RUN_AS_ROOT = "Run this as root."


@dataclass(frozen=True)
class SlurmView:
    config: SchedulerConfig
    nodes: dict[str, SchedulerNode]


@dataclass(frozen=True)
class Situation:
    config: Config
    name: str  # by the settings
    agent: Introduction | OSError
    slurm: SlurmView | SchedulerError

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def running(self) -> Introduction | None:
        return self.agent if isinstance(self.agent, Introduction) else None

    @property
    def node(self) -> str:
        """The name under which this machine reports."""
        return (self.running and self.running.node) or self.name

    @property
    def in_slurm(self) -> str | None:
        """The name under which Slurm runs jobs here, if that can be told."""
        nodes = self.slurm.nodes if isinstance(self.slurm, SlurmView) else {}
        host = _short(socket.gethostname())
        here = [n.name for n in nodes.values() if _short(n.host_name or n.name) == host]
        exact = [name for name in (self.node, self.name) if name in (here or nodes)]
        alike = (name for name in nodes if _short(name) == _short(self.node))
        return next(iter([*exact, *here, *alike]), None)

    @property
    def is_node(self) -> bool | None:
        """Whether jobs run here, unlike on a head or login node. None if nothing tells."""
        has_had_agent = not isinstance(self.agent, FileNotFoundError | PermissionError)
        if self.in_slurm or has_had_agent or self.settings.node or self.settings.local:
            return True
        return False if isinstance(self.slurm, SlurmView) else None

    @property
    def is_controller(self) -> bool:
        hosts = (
            self.slurm.config.names("SlurmctldHost") if isinstance(self.slurm, SlurmView) else []
        )
        return _short(socket.gethostname()) in map(_short, hosts)


def own_name(settings: Settings) -> str:
    return settings.node or probe_identity(open_machine(None, quick=True)).name


def ask_who(settings: Settings) -> Introduction | OSError:
    try:
        answer = ask_agent(str(settings.state_dir), "who\n", AGENT_SECONDS)
        return Introduction.model_validate_json(answer)
    except ValidationError:
        return OSError("it does not answer like an agent of this release")
    except OSError as error:
        return error


def ask_slurm(settings: Settings) -> SlurmView | SchedulerError:
    try:
        config = read_scheduler_config(settings, SLURM_SECONDS)
        return SlurmView(config, scheduler_for(settings, SLURM_SECONDS).nodes())
    except SchedulerError as error:
        return error


def _short(host: str) -> str:
    return host.partition(".")[0].lower()
