"""Reads a machine: the live node, a folder or a snapshot.

Every file, command and clock that a probe uses goes through `Machine`, so that the same checks run
on all three.
"""

import errno
import os
from pathlib import Path

from preflight.machine.base import Machine, Memory
from preflight.machine.commands import Output
from preflight.machine.live import LiveMachine
from preflight.machine.readings import Gap
from preflight.machine.root import FolderMachine, RootMachine
from preflight.model.errors import PreflightError

__all__ = ["Machine", "Memory", "Output", "open_machine", "open_root"]

_TOP_FOLDERS = ("/sys", "/proc", "/dev", "/.preflight")


def open_machine(root: Path | None, memory: Memory | None = None, quick: bool = False) -> Machine:
    """Open the machine under `root`, or the live one, for one check run.

    With `quick`, the live machine still reads its files, but reuses the last result of each command
    and other query.
    """
    if root is None:
        return LiveMachine(memory or Memory(), quick)
    return open_root(root, memory)


def open_root(root: Path, memory: Memory | None = None) -> RootMachine:
    """Open a snapshot archive, or a folder that holds a copy of a machine's files."""
    machine: RootMachine
    if root.is_file():
        from preflight.machine.archive import ArchiveMachine  # tarfile is slow to import

        machine = ArchiveMachine(root, memory or Memory())
    elif root.is_dir() and not os.access(root, os.X_OK):
        raise PreflightError(f"cannot read {root}: {os.strerror(errno.EACCES)}")
    else:
        machine = FolderMachine(root, memory or Memory())
    if all(isinstance(machine.resolve(folder), Gap) for folder in _TOP_FOLDERS):
        raise PreflightError(f"{root} is neither a snapshot nor a folder that holds sys/ or proc/")
    return machine
