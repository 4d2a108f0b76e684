"""Reads a machine: the live node, a folder or a snapshot.

Every file, command and clock that a probe uses goes through `Machine`, so that the same checks run
on all three.
"""

import errno
import os
from pathlib import Path

from preflight.machine.base import Machine, ProbeState
from preflight.machine.commands import CommandOutput
from preflight.machine.host import HOST_PID_VARIABLE, HostMachine
from preflight.machine.live import KernelLogReader, LiveMachine
from preflight.machine.missing_readings import Gap
from preflight.machine.root_folder import FolderMachine, RootMachine
from preflight.model.errors import PreflightError

__all__ = ["CommandOutput", "Machine", "ProbeState", "open_machine", "open_root"]

_TOP_FOLDERS = ("/sys", "/proc", "/dev", "/.preflight")


def open_machine(
    root: Path | None,
    probe_state: ProbeState | None = None,
    quick: bool = False,
    log: KernelLogReader | None = None,
) -> Machine:
    """Open the machine under `root`, or the live one. With `quick`, it runs no commands."""
    state = probe_state or ProbeState()
    machine = open_root(root, state) if root else _open_live(state, log or KernelLogReader())
    machine.runs_commands = not quick
    return machine


def open_root(root: Path, probe_state: ProbeState | None = None) -> RootMachine:
    """Open a snapshot archive, or a folder that holds a copy of a machine's files."""
    machine: RootMachine
    if root.is_file():
        from preflight.machine.root_archive import ArchiveMachine  # tarfile is slow to import

        machine = ArchiveMachine(root, probe_state or ProbeState())
    elif root.is_dir() and not os.access(root, os.X_OK):
        raise PreflightError(f"cannot read {root}: {os.strerror(errno.EACCES)}")
    else:
        machine = FolderMachine(root, probe_state or ProbeState())
    if all(isinstance(machine.resolve(folder), Gap) for folder in _TOP_FOLDERS):
        raise PreflightError(f"{root} is neither a snapshot nor a folder that holds sys/ or proc/")
    return machine


def _open_live(state: ProbeState, log: KernelLogReader) -> LiveMachine:
    """Open the machine that we run on or, from a container that is told to, its host."""
    host_pid = os.environ.get(HOST_PID_VARIABLE)
    return HostMachine(host_pid, state, log) if host_pid else LiveMachine(state, log)
