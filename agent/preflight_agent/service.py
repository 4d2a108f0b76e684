"""Builds an agent from the settings, and tells systemd when it is ready."""

import logging
import os
import socket
from collections.abc import Callable, Iterator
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

log = logging.getLogger(__name__)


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


def systemd_notifier() -> Callable[[], None]:
    """Return a function that tells systemd that the agent is ready, for a `Type=notify` unit.

    NOTIFY_SOCKET is removed from the environment, so that the site's scripts do not inherit it.
    """
    address = os.environ.pop("NOTIFY_SOCKET", "")
    if address.startswith("@"):  # an abstract socket
        address = "\0" + address[1:]

    def notify() -> None:
        if not address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
                systemd.settimeout(1)
                systemd.sendto(b"READY=1", address)
        except OSError as error:
            log.error("cannot tell systemd that the agent is ready: %s", error)

    return notify
