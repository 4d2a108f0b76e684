"""Runs `scontrol` and the commands installed beside it, and parses `scontrol show config`."""

import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from preflight.machine.commands import environment_without_secrets
from preflight.model.base_record import clip
from preflight.scheduler.protocol import SchedulerConfig, SchedulerError

# A user's own variables would change what the commands print, and which jobs they act on.
_DROPPED_VARIABLES = ("SCONTROL_", "SQUEUE_", "SCANCEL_", "SLURM_TOPO_LEN", "PREFLIGHT_")
_DENIED = re.compile("Invalid user id|Access/permission denied")

# From 24.05 on, a key that may be repeated is numbered: `Prolog[0]`.
_LINE = re.compile(r"^(\w+)(?:\[\d+\])? *= *(.*?) *$", re.M)


@dataclass(frozen=True)
class Scontrol:
    """Runs `scontrol` with a time limit. With no `path`, every call fails."""

    path: str | None
    timeout: float

    def run(self, *arguments: str, environment: Mapping[str, str] | None = None) -> str:
        """Return what the command prints, with times in seconds since the epoch.

        Unless it is given an `environment`, it gets ours without secrets.
        """
        if self.path is None:
            raise SchedulerError(
                "for a simulated node or a snapshot, Slurm is asked only if `scontrol` is set"
            )
        environment = environment or {
            name: value
            for name, value in environment_without_secrets().items()
            if not name.startswith(_DROPPED_VARIABLES)
        }
        try:
            process = subprocess.run(
                [self.path, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=self.timeout,
                env={**environment, "LC_ALL": "C", "SLURM_TIME_FORMAT": "%s"},
            )
        except OSError as error:
            cause = f"cannot run {self.path}: {error.strerror}; set `scontrol` to its path"
            is_missing = isinstance(error, FileNotFoundError)
            raise SchedulerError(cause, is_not_installed=is_missing) from error
        except subprocess.TimeoutExpired as error:
            cause = f"{Path(self.path).name} did not answer within {self.timeout:g} s"
            raise SchedulerError(cause, is_unavailable=True) from error
        if process.returncode:
            cause = (
                clip(process.stderr or process.stdout[-200:]) or f"exit code {process.returncode}"
            )
            if _DENIED.search(cause):
                cause += "; run as root, SlurmUser or a Slurm administrator"
            raise SchedulerError(f"{Path(self.path).name} failed: {cause}")
        return process.stdout

    def sibling(self, name: str) -> "Scontrol":
        """Return a runner of another Slurm command, with the same time limit."""
        return Scontrol(self.find_command(name), self.timeout)

    def find_command(self, name: str) -> str:
        """Return the path of another Slurm command: beside `scontrol`, or else on the PATH."""
        folder = os.path.dirname(self.path or "")
        if found := (folder and shutil.which(name, path=folder)) or shutil.which(name):
            return found
        raise SchedulerError(f"cannot find `{name}`; run this where Slurm's commands are installed")


def parse_config(output: str) -> SchedulerConfig:
    """Parse what `scontrol show config` printed."""
    entries = defaultdict(list)
    for key, value in _LINE.findall(output):
        if value not in ("", "(null)"):
            entries[key].append(value)
    if "SlurmUser" not in entries:  # otherwise a key that was not parsed would seem unset
        raise SchedulerError("cannot parse the output of `scontrol show config`")
    return SchedulerConfig(dict(entries))
