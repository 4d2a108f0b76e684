"""Sets up a compute node: its settings, its own token, the agent's service and Slurm's hooks."""

import json
import shutil
import stat
from importlib.util import find_spec
from pathlib import Path

import click

from preflight.machine.commands import can_run
from preflight.model import hostlist
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight.model.toml_files import validate
from preflight_agent.hooks.client import STATE_DIR
from preflight_cli import shipped
from preflight_cli.settings import load_settings
from preflight_cli.setup import services
from preflight_cli.setup.bundle import Bundle
from preflight_cli.setup.files import Installation

SERVICE = "preflight-agent"
NODE_TOKEN = "node.token"
USUAL_FOLDERS = "/usr/local/bin:/usr/bin:/bin"  # which both services and hooks search


def set_up_node(
    installation: Installation, bundle: Bundle, name: str, host: str, bench_python: str | None
) -> bool:
    """Install the agent and the hooks on the node `name`, and return whether it was started."""
    etc, node = installation.etc, _find_node(bundle, name)
    _write_settings(installation, bundle, node, host, bench_python)
    if bundle.ca:
        installation.write(etc / "ca.pem", bundle.ca.encode(), 0o644)
    installation.write(etc / NODE_TOKEN, f"{bundle.tokens[node]}\n".encode(), 0o600)
    for file, source in (shipped.HOOK_HELPERS | shipped.HOOKS).items():
        hook = installation.path(shipped.HOOK_FOLDER / file)
        installation.write(hook, source.read_bytes(), 0o755)
        if file in shipped.HOOKS and not (hook.is_file() and hook.stat().st_mode & stat.S_IXUSR):
            raise PreflightError(f"Slurm could not run {hook}; make it executable, or delete it")
    services.install_unit(installation, SERVICE)
    if installation.prefix:
        return False
    services.link_command()
    return services.restart(SERVICE)


def _write_settings(
    installation: Installation, bundle: Bundle, node: str, host: str, bench_python: str | None
) -> None:
    """Write the node's settings. If the site's are kept, say where they differ from the flags."""
    token_file = installation.etc / NODE_TOKEN
    values = client_settings(bundle, token_file) | {"node": None if node == host else node}
    if installation.prefix:
        values["state_dir"] = installation.path(STATE_DIR)
    is_first_run = not token_file.exists()
    if bench_python:
        values |= {"bench": True, "bench_python": bench_python}
    elif is_first_run and not find_spec("torch"):
        values["bench"] = False
    wanted = validate(Settings, values, lambda _: "the bundle or the command line")
    if "/" in (python := wanted.bench_python[0]) and not python.startswith("/"):
        raise PreflightError(f"--bench-python: write {python} as an absolute path")
    if bench_python and not (installation.prefix or can_run(python)):
        raise PreflightError(f"--bench-python: this node has no program {python}; check the path")

    path = installation.write_settings("preflight.toml", values, 0o600)
    settings = load_settings(path)
    if (settings.node or host) != node:
        raise PreflightError(f'{path} is for {settings.node or host}; set node = "{node}" in it')
    if bench_python and not (settings.bench and settings.bench_python == wanted.bench_python):
        line = f"bench_python = {json.dumps(bench_python)}"
        click.echo(f"To use that Python, set bench = true and {line} there")
    elif not (settings.bench or installation.is_edited(path)):
        click.echo("Benchmarks are off until --bench-python names a Python that has PyTorch")


def client_settings(bundle: Bundle, token_file: Path) -> dict[str, object]:
    """Return the settings with which a machine reaches the server, and Slurm."""
    ca = token_file.with_name("ca.pem") if bundle.ca else None
    connection = {"server": bundle.server, "ca": ca, "token": None, "token_file": token_file}
    return {**connection, **unusual_scontrol()}


def unusual_scontrol() -> dict[str, str]:
    """Return the `scontrol` setting if this shell finds the command and a service would not."""
    found = shutil.which("scontrol")
    is_unusual = found and not shutil.which("scontrol", path=USUAL_FOLDERS)
    return {"scontrol": str(Path(found).absolute())} if found and is_unusual else {}


def _find_node(bundle: Bundle, name: str) -> str:
    """Return the bundle's name for this node, which may differ in case or have a domain."""
    found = hostlist.match([name], bundle.tokens).nodes
    if len(found) != 1:
        raise PreflightError(
            f"the bundle has no token for {clip(name)}, only for "
            f"{clip(hostlist.fold(bundle.tokens))}; give this node's name in Slurm with --node, "
            "or add it to the --nodes of `preflight setup server`"
        )
    return found[0]
