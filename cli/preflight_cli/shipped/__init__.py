"""Finds the files that are installed outside the Python environment: hooks, units and settings.

The files beside this one are links into `deploy/`, which a wheel turns into copies.
"""

import sys
from pathlib import Path

import preflight
from preflight_agent import hooks

FOLDER = Path(__file__).parent
HOOK_FOLDER = Path("/usr/local/libexec/preflight")
# The source of each file, by its installed name.
HOOK_HELPERS = {
    **{
        f"preflight-hook-{part}": Path(hooks.__file__).with_name(f"{part}.py")
        for part in ("client", "drain", "admission")
    },
    "preflight-hook-node": Path(preflight.__file__).parent / "scheduler/slurm/node.py",
}
HOOKS = {
    "preflight-prolog": FOLDER / "preflight-prolog",
    "preflight-epilog": FOLDER / "preflight-prolog",
    "preflight-prolog-slurmctld": FOLDER / "preflight-prolog",
    "preflight-healthcheck": FOLDER / "preflight-healthcheck",
}


def command_path() -> Path:
    """Return the path of the `preflight` command in its Python environment."""
    command = Path(sys.argv[0]).resolve()
    return command if command.name == "preflight" else Path(sys.executable).with_name("preflight")
