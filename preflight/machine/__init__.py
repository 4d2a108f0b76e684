"""The one door to a machine: every file, command and clock that a probe uses goes through it."""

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


def open_machine(root: Path | None, memory: Memory | None = None, quick: bool = False) -> Machine:
    """Good for one pass. A quick one reads files afresh, and repeats the last other answers."""
    if root is None:
        return LiveMachine(memory or Memory(), quick)
    return open_root(root, memory)


def open_root(root: Path, memory: Memory | None = None) -> RootMachine:
    machine: RootMachine
    if root.is_file():
        from preflight.machine.archive import ArchiveMachine  # tarfile is slow to import

        machine = ArchiveMachine(root, memory or Memory())
    elif root.is_dir() and not os.access(root, os.X_OK):
        raise PreflightError(f"cannot read {root}: {os.strerror(errno.EACCES)}")
    else:
        machine = FolderMachine(root, memory or Memory())
    if all(
        isinstance(machine.resolve(top), Gap) for top in ("/sys", "/proc", "/dev", "/.preflight")
    ):
        raise PreflightError(
            f"{root} is not a root: expected a snapshot, or a folder that holds sys/ or proc/"
        )
    return machine
