"""Drains the node in Slurm when a hook refuses a job. Installed as `preflight-hook-drain`.

When a prolog fails, Slurm drains the node as "Prolog error" unless it is drained already. That
explains nothing, and is a reason that we never clear. So we drain first, with our own reason.
"""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Callable
from typing import Any

MAX_REASON = 200


class DrainError(Exception):
    """The node could not be drained with our reason."""


def refuse(
    slurm: Any,
    hook: str,
    job_label: str,
    reason: str,
    settings: dict[str, str],
    deadline: float,
    log: Callable[[str], None],
) -> bool:
    """Drain the node, and return whether to refuse the job. `slurm` is `preflight-hook-node`.

    A fault always refuses the job, which would crash or crawl. A `pf:held` reason refuses it only
    if the drain was recorded: that drain should end by itself, and "Prolog error" would not.
    """
    reason = slurm.one_line(reason).replace('"', "'")[:MAX_REASON]
    failure = None
    cause = reason[len(slurm.REASON_PREFIX) :]
    try:
        _drain(slurm, reason, settings.get("scontrol", "scontrol"), deadline)
    except DrainError as error:
        failure = f"no drain reason was recorded ({error})"
    if not failure:
        outcome = "ended; drained" if hook == "epilog" else "refused"
        log(f"{job_label} {outcome} for {cause}")
    elif hook == "epilog":
        log(f"{job_label} ended; not drained despite [{cause}], because {failure}")
    elif reason.startswith(slurm.TEMPORARY_PREFIX):
        log(f"{job_label} admitted despite [{cause}], because {failure}")
        return False
    else:
        advice = "undrain the node yourself after the repair"
        log(f"{job_label} refused for {cause}; {failure}, so {advice}")
    return True


def _drain(slurm: Any, reason: str, scontrol: str, deadline: float) -> None:
    """Drain the node, unless that would replace a reason that must stay."""
    name = os.environ.get("SLURMD_NODENAME", "")
    if not re.fullmatch(r"\w[\w.-]{0,252}", name, re.A) or name.upper() == "ALL":
        raise DrainError("SLURMD_NODENAME does not name one node")
    node = slurm.parse_nodes(
        _run_scontrol([scontrol, "--all", "show", "node", name], deadline)
    ).get(name)
    if node is None:
        raise DrainError("scontrol did not show the node's state")
    if node.accepts(reason):
        _run_scontrol(
            [scontrol, "update", f"NodeName={name}", "State=DRAIN", f"Reason={reason}"], deadline
        )
    elif not node.is_drained:
        raise DrainError(f"someone else has set the node to {node.state}")


def _run_scontrol(command: list[str], deadline: float) -> str:
    environment = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("SCONTROL_", "PREFLIGHT_"))
    }
    try:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
        )
    except (OSError, ValueError) as error:
        raise DrainError(f"{error}; give its path as `scontrol` in the settings") from error
    try:
        stdout, stderr = process.communicate(timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired as error:
        process.kill()  # without a wait, which might never end
        raise DrainError("scontrol did not answer in time") from error
    if process.returncode:
        message = (stderr or stdout)[-200:].decode(errors="replace").strip()
        raise DrainError(f"scontrol failed: {message or process.returncode}")
    return stdout.decode(errors="replace")
