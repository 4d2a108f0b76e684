"""The command and the environment of the jobs in which Preflight runs itself on other nodes."""

import os
import sys
from urllib.parse import urlsplit

from preflight.fabric.startup import TORCH_VARIABLES
from preflight.machine.commands import environment_without_secrets
from preflight.model.settings import Settings
from preflight_agent.hooks.admission import LOOPBACK
from preflight_agent.reporting.client import read_token

# These are not passed on: they describe this machine, and would be wrong on a node.
LOCAL_VARIABLES = (
    *TORCH_VARIABLES,
    *(f"PREFLIGHT_{key}" for key in ("CA", "CONFIG", "NODE", "SERVER", "STATE_DIR", "TOKEN_FILE")),
)


def preflight_command() -> str:
    """Return the path of `preflight` on the nodes, which is usually the same as here."""
    program = sys.argv[0]
    own_path = os.path.abspath(program) if os.path.basename(program) == "preflight" else None
    return os.environ.get("PREFLIGHT_COMMAND") or own_path or "preflight"


def job_environment() -> dict[str, str]:
    """Return this process's variables, without secrets or those that describe this machine."""
    return {k: v for k, v in environment_without_secrets().items() if k not in LOCAL_VARIABLES}


def server_variables(settings: Settings) -> dict[str, str]:
    """Return the variables with which a job sends its results to the server."""
    source = settings.token_source
    variables = {"PREFLIGHT_TOKEN": read_token(source)} if source else {}
    # A node cannot reach this machine's loopback, and has the address in its own settings.
    if urlsplit(settings.server).hostname not in LOOPBACK:
        variables["PREFLIGHT_SERVER"] = settings.server
        if settings.ca:
            variables["PREFLIGHT_CA"] = str(settings.ca.absolute())
    return variables
