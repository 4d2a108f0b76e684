"""Reads the host from inside a privileged container that shares its PID and network namespaces.

A container has its own files, mounts and programs, which say nothing about the node. So every file
is read through the root of one of the host's processes, and every command runs in that process's
mount namespace. Unlike a bind mount of `/`, this misses no later mount, and keeps none busy.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from preflight.machine.base import ProbeState
from preflight.machine.commands import CommandOutput
from preflight.machine.live import KernelLogReader, LiveMachine
from preflight.machine.missing_readings import Gap, Reading
from preflight.machine.root_folder import FolderMachine
from preflight.model.errors import PreflightError

HOST_PID_VARIABLE = "PREFLIGHT_HOST_PID"
_NOT_FOUND = 127  # nsenter's exit code, as in a shell


class HostMachine(LiveMachine):
    """The live machine, as the process `pid` sees it."""

    def __init__(self, pid: str, probe_state: ProbeState, log: KernelLogReader) -> None:
        super().__init__(probe_state, log)
        root = Path(f"/proc/{pid}/root")
        if not (pid.isdecimal() and os.access(root, os.X_OK)):
            raise PreflightError(
                f"{HOST_PID_VARIABLE}: cannot open {root}; set it to 1, and run as root in a "
                "privileged container that has the host's PID namespace"
            )
        self._pid, self._files = pid, FolderMachine(root, probe_state)
        self.own_cgroups = Path("/proc/self/cgroup").read_text()

    def read_bytes(self, path: str) -> Reading[bytes]:
        # Whichever /proc it is in, this file lists its reader's mounts.
        is_mount_table = path == "/proc/mounts"
        return self._files.read_bytes(f"/proc/{self._pid}/mounts" if is_mount_table else path)

    def list_dir(self, path: str) -> Reading[list[str]]:
        return self._files.list_dir(path)

    def resolve(self, path: str) -> Reading[str]:
        return self._files.resolve(path)

    def execute(self, name: str, command: Sequence[str], timeout: float) -> Reading[CommandOutput]:
        if command[0] == sys.executable:  # our own code, which only the container has
            return super().execute(name, command, timeout)
        on_host = ["nsenter", f"--target={self._pid}", "--mount", "--", *command]
        output = super().execute(name, on_host, timeout)
        if isinstance(output, Gap) or not (output.code and output.stderr.startswith("nsenter: ")):
            return output
        # The command never ran, so this exit code must not be taken for its verdict.
        if output.code == _NOT_FOUND:
            return Gap("absent", command[0], "is not installed")
        return Gap("unreadable", name, f"{command[0]} did not start ({output.complaint})")
