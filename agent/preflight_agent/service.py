"""Puts an agent together from the settings. This is the one place that picks who decides."""

import ctypes
import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from preflight.checks.profiles.loading import load_profile, own_profile
from preflight.checks.runner import Inspector
from preflight.machine import open_machine
from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight.scheduler.factory import agent_scheduler_for
from preflight_agent.agent import Agent
from preflight_agent.central_profile import CentralProfile
from preflight_agent.decider import ServerDecider
from preflight_agent.local_decider import LocalDecider
from preflight_agent.own_drain import OwnDrain
from preflight_agent.server_client import Client
from preflight_agent.spool import Spool

# MERGED: Tells systemd that the agent is ready, for a unit of `Type=notify`.


log = logging.getLogger(__name__)


def readiness_signal() -> Callable[[], None]:
    """Takes the address out of the environment, where the site's scripts would inherit it."""
    address = os.environ.pop("NOTIFY_SOCKET", "")

    def signal() -> None:
        if not address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
                systemd.settimeout(1)
                systemd.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
        except OSError as error:
            log.error("cannot tell systemd that the agent is ready: %s", error)

    return signal


# MERGED: Keeps a resident agent small. It sits on every node for months, in memory that jobs could
# use.


M_ARENA_MAX = -8


def stay_small() -> None:
    """Call it before httpx is imported, and before any thread starts."""
    # httpx loads its own command line, and with it rich and pygments, unless that fails: 4 MB.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    # glibc gives threads up to eight heaps per core, and a pass starts some fifty threads.
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


@contextmanager
def assembled(settings: Settings, root: Path | None, is_resident: bool = True) -> Iterator[Agent]:
    if settings.token is None and not settings.local:
        raise PreflightError(
            "the agent has no token; set PREFLIGHT_TOKEN to one from "
            "`preflight token create --role agent --nodes LIST`, or use --local for no server"
        )
    open_machine(root)  # a wrong --root is refused now, not at every pass
    is_this_node = settings.local and not root  # with a server, the copy is looked after below
    profile = own_profile(settings) if is_this_node else load_profile(settings.profile, root)
    folder = settings.state_dir
    inspector = Inspector(root, profile, settings.node, settings.scripts)
    marker = None if is_resident else folder / "not-drained"
    drain = OwnDrain(agent_scheduler_for(settings, is_live=not root), marker)
    if settings.local:
        yield Agent(settings, inspector, LocalDecider(settings, drain), folder)
        return
    with closing(Client.of(settings)) as client:
        decider = ServerDecider(settings, client, drain, has_no_hooks=not is_resident)
        spool = Spool(folder / "spool", settings.spool_mib)
        central = None if settings.profile else CentralProfile(client, folder, profile)
        inspector.profile = central.profile if central else profile
        yield Agent(settings, inspector, decider, folder, spool, central)
