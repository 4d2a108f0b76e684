"""Reads and changes the state of nodes through `scontrol`."""

import re
import subprocess
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from preflight import hostlist
from preflight.environment import without_secrets
from preflight.errors import PreflightError
from preflight.model import NODE_NAME, clip
from preflight.scheduler.slurm_node import SlurmNode, parse_nodes
from preflight.settings import Settings

SECONDS = 20
# Users' own would change what the commands print, and which jobs they act on.
_DROPPED_VARIABLES = ("SCONTROL_", "SQUEUE_", "SCANCEL_", "PREFLIGHT_")
_DENIED = re.compile("Invalid user id|Access/permission denied")


class SlurmError(PreflightError):
    """Slurm could not be read or told. That is never the node's fault."""

    @property
    def is_timeout(self) -> bool:
        return isinstance(self.__cause__, subprocess.TimeoutExpired)


def scontrol_for(settings: Settings, is_live: bool) -> str | None:
    """A snapshot or a made-up node may have a real one's name, so this machine's Slurm hears of
    it only if the settings name `scontrol`.
    """
    return settings.scontrol if is_live or "scontrol" in settings.model_fields_set else None


@dataclass(frozen=True)
class Slurm:
    scontrol: str | None
    timeout: float = SECONDS

    def nodes(self, names: Collection[str] = ()) -> dict[str, SlurmNode]:
        """Those named, or all. Never an empty answer, which could be taken for good news."""
        shown = self.run("--all", "show", "node", *([_listed(names)] if names else []))
        if not (found := parse_nodes(shown)):
            raise SlurmError(f"`scontrol show node` listed no node: {clip(shown, 100)}")
        return found

    def drain(self, names: Collection[str], reason: str) -> None:
        """Replaces any reason, so look first."""
        self.run("update", f"NodeName={_listed(names)}", "State=DRAIN", f"Reason={reason}")

    def undrain(self, names: Collection[str]) -> None:
        """Not RESUME, which would also clear DOWN and a pending reboot."""
        self.run("update", f"NodeName={_listed(names)}", "State=UNDRAIN")

    def run(self, *arguments: str) -> str:
        if self.scontrol is None:
            raise SlurmError(
                "for simulated or saved nodes, Slurm is asked only if `scontrol` is set"
            )
        kept = {k: v for k, v in without_secrets().items() if not k.startswith(_DROPPED_VARIABLES)}
        try:
            done = subprocess.run(
                [self.scontrol, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=self.timeout,
                env=kept | {"LC_ALL": "C", "SLURM_TIME_FORMAT": "%s"},
            )
        except OSError as error:
            cause = f"cannot run {self.scontrol}: {error.strerror}; give its path as `scontrol`"
            raise SlurmError(cause) from error
        except subprocess.TimeoutExpired as error:
            raise SlurmError(f"scontrol did not answer within {self.timeout:g} s") from error
        if done.returncode:
            said = clip(done.stderr or done.stdout[-200:])
            fix = "; run as root, SlurmUser or a Slurm administrator" * bool(_DENIED.search(said))
            raise SlurmError(f"{Path(self.scontrol).name} failed: {said}{fix}")
        return done.stdout


def _listed(names: Collection[str]) -> str:
    for name in names:
        if not re.match(NODE_NAME, name) or name.upper() == "ALL":  # which means every node
            raise SlurmError(f"'{clip(name, 60)}' is not the name of one node")
    return hostlist.fold(names)
