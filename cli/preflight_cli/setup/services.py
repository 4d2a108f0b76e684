"""Installs and starts the systemd units, the server's user and the `preflight` command."""

import os
import pwd
import re
import shlex
import sys
from pathlib import Path

import click

from preflight.machine.commands import CommandRunner
from preflight.machine.missing_readings import Gap
from preflight.model.errors import PreflightError
from preflight_cli import shipped
from preflight_cli.doctor.permissions import can_access, find_writable_by_others
from preflight_cli.setup.files import Installation, make_folder

USUAL_COMMAND = "/opt/preflight/bin/preflight"  # as in the shipped units
COMMAND_LINK = Path("/usr/local/bin/preflight")
HOME_FOLDERS = ("/home", "/root", "/run/user")  # which the server's unit hides
COMMAND_SECONDS = 1900  # more than either unit may take to stop and to start
INSTALL_ADVICE = "install Preflight as root, with umask 022, in /opt/preflight"


def require_root() -> None:
    """Refuse to go on without root, or from a command that another user could change."""
    if os.geteuid():
        raise PreflightError("this needs root; or give --prefix DIR, to only write files there")
    if unsafe := find_writable_by_others([shipped.command_path()]):
        raise PreflightError(f"a user other than root can change {unsafe}; {INSTALL_ADVICE}")


def create_user(name: str) -> pwd.struct_passwd:
    """Create a system user if there is none, and check that its service can run this Preflight."""
    try:
        pwd.getpwnam(name)
    except KeyError:
        no_login = "--home-dir", "/nonexistent", "--shell", "/usr/sbin/nologin"
        _run("useradd", "--system", "--user-group", *no_login, name)
        click.echo(f"Created the user {name}")
    for program in (shipped.command_path(), Path(sys.executable).resolve()):
        if any(map(program.is_relative_to, HOME_FOLDERS)) or not can_access(name, program, os.X_OK):
            raise PreflightError(f"the server's service could not run {program}; {INSTALL_ADVICE}")
    return pwd.getpwnam(name)


def install_unit(installation: Installation, service: str) -> None:
    """Write a service's unit, for this Preflight."""
    text = (shipped.FOLDER / f"{service}.service").read_text()
    text = text.replace(USUAL_COMMAND, shlex.quote(str(shipped.command_path())).replace("%", "%%"))
    unit = installation.path(f"/etc/systemd/system/{service}.service")
    installation.write(unit, text.encode(), 0o644)


def link_command() -> None:
    """Put `preflight` on everybody's PATH, unless something of that name is there."""
    if not os.path.lexists(COMMAND_LINK):
        make_folder(COMMAND_LINK.parent)
        COMMAND_LINK.symlink_to(shipped.command_path())
        click.echo(f"Wrote {COMMAND_LINK}")


def restart(service: str) -> bool:
    """Enable and restart a service. Return False if systemd is not running, as in a chroot."""
    _run("systemctl", "enable", service)
    if not Path("/run/systemd/system").is_dir():
        click.echo(f"Enabled {service}, which will start when systemd does")
        return False
    _run("systemctl", "daemon-reload")
    try:
        _run("systemctl", "restart", service)
    except PreflightError as error:
        log = _run("journalctl", "--unit", service, "--lines=20", "--output=cat")
        cause = ["it gave no reason", *re.findall("^preflight: (.*)", log, re.M)][-1]
        raise PreflightError(
            f"{service} did not start: {cause} (see `journalctl -u {service}`)"
        ) from error
    click.echo(f"Enabled and restarted {service}")
    return True


def _run(*command: str) -> str:
    output = CommandRunner().run(command[0], command, COMMAND_SECONDS)
    if isinstance(output, Gap):
        raise PreflightError(f"cannot run {command[0]}; give --prefix DIR, to only write files")
    if output.code != 0:
        cause = f"no answer in {COMMAND_SECONDS} s" if output.hung else output.complaint
        raise PreflightError(
            f"`{shlex.join(command)}` failed ({cause}); correct that, and run this again"
        )
    return output.stdout
