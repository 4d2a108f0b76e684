"""Puts an agent together from the settings. This is the one place that picks who decides."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from preflight.errors import PreflightError
from preflight.inspection import Inspector
from preflight.machine import open_machine
from preflight.profile.loading import load_profile, own_profile
from preflight.scheduler.factory import agent_scheduler_for
from preflight.settings import Settings
from preflight_agent.agent import Agent
from preflight_agent.central_profile import CentralProfile
from preflight_agent.client import Client
from preflight_agent.decider import ServerDecider
from preflight_agent.local import LocalDecider
from preflight_agent.own_drain import OwnDrain
from preflight_agent.spool import Spool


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
