"""Runs `scontrol`, and the Slurm commands that are installed beside it."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from preflight.machine.commands import without_secrets
from preflight.model.report import clip
from preflight.scheduler.protocol import SchedulerError

# Users' own would change what the commands print, and which jobs they act on.
_DROPPED_VARIABLES = ("SCONTROL_", "SQUEUE_", "SCANCEL_", "PREFLIGHT_")
_DENIED = re.compile("Invalid user id|Access/permission denied")


@dataclass(frozen=True)
class Scontrol:
    """Runs `scontrol` with a time limit. With no `path`, every call fails."""

    path: str | None
    timeout: float

    def run(self, *arguments: str) -> str:
        """Returns what the command prints, with times in seconds since the epoch."""
        if self.path is None:
            raise SchedulerError(
                "for simulated or saved nodes, Slurm is asked only if `scontrol` is set"
            )
        kept = {k: v for k, v in without_secrets().items() if not k.startswith(_DROPPED_VARIABLES)}
        try:
            done = subprocess.run(
                [self.path, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=self.timeout,
                env=kept | {"LC_ALL": "C", "SLURM_TIME_FORMAT": "%s"},
            )
        except OSError as error:
            cause = f"cannot run {self.path}: {error.strerror}; give its path as `scontrol`"
            is_missing = isinstance(error, FileNotFoundError)
            raise SchedulerError(cause, is_not_installed=is_missing) from error
        except subprocess.TimeoutExpired as error:
            cause = f"scontrol did not answer within {self.timeout:g} s"
            raise SchedulerError(cause, is_timeout=True) from error
        if done.returncode:
            said = clip(done.stderr or done.stdout[-200:])
            fix = "; run as root, SlurmUser or a Slurm administrator" * bool(_DENIED.search(said))
            raise SchedulerError(f"{Path(self.path).name} failed: {said}{fix}")
        return done.stdout

    def find_command(self, name: str) -> str:
        """Returns the path of another Slurm command: beside `scontrol`, or else on the PATH."""
        folder = os.path.dirname(self.path or "")
        if found := (folder and shutil.which(name, path=folder)) or shutil.which(name):
            return found
        raise SchedulerError(f"there is no `{name}` here; run this where Slurm's commands are")
