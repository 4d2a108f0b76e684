"""`preflight setup`: installs the server, or a node's agent and hooks, on a Slurm cluster."""

import os
import re
import time
from collections.abc import Collection, Sequence, Set
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import click
from rich.text import Text

from preflight.checks.facts import probe_identity
from preflight.machine import open_machine
from preflight.model import hostlist
from preflight.model.base_record import NODE_NAME
from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight_cli import options
from preflight_cli.doctor.context import SlurmInfo, query_slurm
from preflight_cli.doctor.diagnosis import diagnose, show_findings
from preflight_cli.settings import load_settings
from preflight_cli.setup import services, slurm_conf
from preflight_cli.setup.bundle import STANDARD_INPUT, read_bundle
from preflight_cli.setup.files import Installation
from preflight_cli.setup.node import set_up_node
from preflight_cli.views.console import STYLES, say, working

HELP_SECTION = "install", 10

SLURM_LINES = "slurm-lines.conf"
SETTLE_SECONDS = 15  # for a new agent to report, or a new server to read the scheduler
HOST_NAME = re.compile(r"(?=.{1,253}$)(\w[\w-]{0,62}\.)*\w[\w-]{0,62}", re.A)

prefix_option = click.option(
    "--prefix",
    type=options.PATH,
    metavar="DIR",
    help="Only write files, under this folder. It needs no root, and starts nothing.",
)


def _host_names(ctx: click.Context, param: click.Parameter, names: Sequence[str]) -> Sequence[str]:
    for name in names:
        with suppress(ValueError):
            ip_address(name)
            continue
        if not HOST_NAME.fullmatch(name):
            raise click.BadParameter(f"'{name}' is no host name or address; write it like head")
    return names


@click.group()
def setup() -> None:
    """Install the server, or a node's agent and hooks.

    Both can be run again, and keep any file that you have edited. They end with the checks of
    `preflight doctor`, and exit 1 if one fails.
    """


@setup.command()
@click.option(
    "--name",
    "names",
    required=True,
    multiple=True,
    metavar="HOST",
    callback=_host_names,
    help="The name by which nodes reach this machine. Repeat it for its other names.",
)
@click.option(
    "--nodes", required=True, metavar="LIST", help="The nodes to add, by their names in Slurm."
)
@prefix_option
def server(names: Sequence[str], nodes: str, prefix: Path | None) -> int:
    """Install and start the server with TLS, and write the bundle for the nodes.

    Run it again to add nodes, or to renew the certificate.
    """
    from preflight_cli.setup.server import BUNDLE, set_up_server  # slow, and no node needs it

    expanded = hostlist.expand(nodes)
    if wrong := [node for node in expanded if not re.fullmatch(NODE_NAME, node)]:
        raise PreflightError(f"--nodes: '{wrong[0]}' cannot be a node's name; write it like n001")
    installation = _open_installation(prefix)
    done = set_up_server(installation, names, expanded)
    slurm = _ask_slurm(installation)
    lines = dict(slurm_conf.missing_lines(installation, slurm.config if slurm else None))
    if slurm or prefix:  # otherwise they could replace values that the site has set
        content = "\n".join(["", *lines.values(), ""])  # slurm.conf may lack its last newline
        installation.write(installation.etc / SLURM_LINES, content.encode(), 0o644)
    if slurm:
        _warn_of_other_nodes(slurm.nodes.keys(), expanded, done.nodes)
    # The hooks and the nodes' reports come with `setup node`.
    code = _check_installation({"nodes", *lines}) if done.is_started else 0
    if done.waiting and not code:
        bundle, waiting = installation.etc / BUNDLE, hostlist.fold(done.waiting)
        say(f"Next, run `preflight setup node` with {bundle} on {waiting}")
    return code


@setup.command()
@click.argument("bundle", type=options.PATH)
@options.node
@click.option(
    "--bench-python",
    metavar="COMMAND",
    help="A Python whose PyTorch sees the GPUs. Benchmarks are off without one.",
)
@prefix_option
def node(bundle: Path, node: str | None, bench_python: str | None, prefix: Path | None) -> int:
    """Install and start the agent, install the hooks, and print the lines for slurm.conf.

    BUNDLE is the file that `setup server` wrote, or - for standard input. The node keeps only its
    own token from it.
    """
    node = node or os.environ.get("PREFLIGHT_NODE")
    installation = _open_installation(prefix)
    contents, host = read_bundle(bundle), probe_identity(open_machine(None, quick=True)).name
    config = installation.etc / "preflight.toml"
    name = load_settings(config if config.exists() else Path(os.devnull), node=node).node
    is_started = set_up_node(installation, contents, name or host, host, bench_python)
    if bundle != STANDARD_INPUT and not (installation.etc / "server.toml").exists():
        say(f"Leave no copy of {bundle} on a node, since it holds every node's token")
    slurm = _ask_slurm(installation)
    if lines := dict(slurm_conf.missing_lines(installation, slurm.config if slurm else None)):
        say("\nOnce every node is set up, end slurm.conf with this, and reconfigure Slurm.")
        if slurm is None:
            say("Slurm's settings were not read, so keep any values that these keys have.")
        say("\n".join(["", *lines.values()]))
    return _check_installation(lines) if is_started else 0


def _open_installation(prefix: Path | None) -> Installation:
    """Return the installation. Also unset this shell's settings, which no service would have."""
    for key in ("config", *Settings.model_fields):
        os.environ.pop(f"PREFLIGHT_{key.upper()}", None)
    if not prefix:
        services.require_root()
    return Installation(prefix)


def _ask_slurm(installation: Installation) -> SlurmInfo | None:
    slurm = None if installation.prefix else query_slurm(load_settings())
    return slurm if isinstance(slurm, SlurmInfo) else None


def _warn_of_other_nodes(
    in_slurm: Set[str], given: Sequence[str], in_bundle: Collection[str]
) -> None:
    """Name a difference from Slurm's nodes. It is no error, as new ones are set up first."""
    if unknown := hostlist.fold(set(given) - in_slurm):
        say(Text(f"Slurm has no {unknown}. If they are not new, check --nodes", STYLES["warn"]))
    if left_out := hostlist.fold(in_slurm - set(in_bundle)):
        say(Text(f"Slurm also has {left_out}, which will need the hooks too", STYLES["warn"]))


def _check_installation(pending: Collection[str]) -> int:
    """Run the doctor's checks, but for parts that await a later step, and return the exit code.

    Only problems are listed, so that `clush -b` can fold the output of nodes that have none.
    """
    deadline = time.monotonic() + SETTLE_SECONDS
    with working("Checking the installation"):
        while True:
            findings = [finding for finding in diagnose().findings if finding.part not in pending]
            has_failed = any(finding.status == "fail" for finding in findings)
            if not has_failed or time.monotonic() > deadline:
                break
            time.sleep(1)
    passed = dict.fromkeys(finding.part for finding in findings if finding.status == "pass")
    say(Text.assemble("\n", ("Passed", "green"), f": {', '.join(passed)}"))
    if problems := [finding for finding in findings if finding.status.is_problem]:
        show_findings(problems)
    return int(has_failed)
