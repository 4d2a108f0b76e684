"""Builds an agent from the settings, and tells systemd when it is ready."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from preflight.checks.profiles.loading import load_node_profile, load_profile
from preflight.checks.runner import Inspector
from preflight.machine import open_machine
from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight.scheduler.factory import agent_scheduler_for
from preflight_agent.loop.agent import Agent
from preflight_agent.reporting.backend import ServerBackend
from preflight_agent.reporting.central_profile import CentralProfile
from preflight_agent.reporting.client import Client
from preflight_agent.reporting.local_backend import LocalBackend
from preflight_agent.reporting.node_drain import NodeDrain
from preflight_agent.reporting.spool import Spool


@contextmanager
def open_agent(settings: Settings, root: Path | None, is_daemon: bool = True) -> Iterator[Agent]:
    """Build an agent that reports to the server or, in local mode, decides by itself.

    Without `is_daemon` it is for one health check: no hook will ask it, so it does its own drains.
    """
    if settings.token is None and not settings.local:
        raise PreflightError(
            "the agent has no token; set PREFLIGHT_TOKEN to one from "
            "`preflight token create --role agent --nodes LIST`, or use --local for no server"
        )
    open_machine(root)  # rejects a wrong --root now, and not at every check run
    if settings.local and not root:
        profile = load_node_profile(settings)
    else:  # with a server, `CentralProfile` loads the cached copy
        profile = load_profile(settings.profile, root)
    state_dir = settings.state_dir
    inspector = Inspector(root, profile, settings.node, settings.scripts)
    marker = None if is_daemon else state_dir / "not-drained"
    drain = NodeDrain(agent_scheduler_for(settings, is_live=not root), marker)
    if settings.local:
        yield Agent(settings, inspector, LocalBackend(settings, drain), state_dir)
        return
    with closing(Client.of(settings)) as client:
        backend = ServerBackend(settings, client, drain, has_hooks=is_daemon)
        spool = Spool(state_dir / "spool", settings.spool_mib)
        central_profile = None if settings.profile else CentralProfile(client, state_dir, profile)
        if central_profile:
            inspector.profile = central_profile.profile
        yield Agent(settings, inspector, backend, state_dir, spool, central_profile)
