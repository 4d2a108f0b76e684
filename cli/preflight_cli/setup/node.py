"""Sets up a compute node: its settings, its own token, the agent's service and Slurm's hooks."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import click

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
    values = client_settings(bundle, etc / NODE_TOKEN) | {"node": None if node == host else node}
    if installation.prefix:
        values["state_dir"] = installation.path(STATE_DIR)
    if bench_python:
        values |= {"bench": True, "bench_python": bench_python}
    elif not ((etc / NODE_TOKEN).exists() or find_spec("torch")):
        values["bench"] = False
    validate(Settings, values, lambda _: "the bundle or the command line")

    if bundle.ca:
        installation.write(etc / "ca.pem", bundle.ca.encode(), 0o644)
    settings = load_settings(installation.write_settings("preflight.toml", values, 0o600))
    installation.write(etc / NODE_TOKEN, f"{bundle.tokens[node]}\n".encode(), 0o600)
    hook_folder = installation.path(shipped.HOOK_FOLDER)
    for file, source in (shipped.HOOK_HELPERS | shipped.HOOKS).items():
        installation.write(hook_folder / file, source.read_bytes(), 0o755)
    services.install_unit(installation, SERVICE)
    if not settings.bench and not installation.is_edited(etc / "preflight.toml"):
        click.echo("Benchmarks are off until --bench-python names a Python that has PyTorch")
    if installation.prefix:
        return False
    services.link_command()
    return services.restart(SERVICE)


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
