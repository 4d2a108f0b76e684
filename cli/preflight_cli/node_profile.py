"""Finds this node's profile for a command that any user may run.

Its imports wait until they are needed, since a spare task of a job exits at once.
"""

from contextlib import closing
from typing import TYPE_CHECKING

from preflight.model.settings import Settings

if TYPE_CHECKING:
    from preflight.model.profile import Profile

TIMEOUT_SECONDS = 5


def fetch_profile(settings: Settings) -> "Profile":
    """Return the node's profile. Raise PreflightError if the server is asked and does not answer.

    Only root can read the agent's copy of the server's profile, so other users ask the server.
    """
    from preflight.checks.profile_loading import load_node_profile, parse_profile
    from preflight.model.profile import Profile

    if (own := load_node_profile(settings)) != Profile() or not settings.token_source:
        return own
    from preflight.checks.facts import probe_identity
    from preflight.machine import open_machine
    from preflight.model.api import NodeProfile
    from preflight_agent.reporting.client import Client

    path = f"nodes/{settings.node or probe_identity(open_machine(None)).name}/profile"
    with closing(Client.of(settings)) as client:
        served = client.ask(NodeProfile, "GET", path, timeout=TIMEOUT_SECONDS)
    return parse_profile(served.profile, "the server's profile")
