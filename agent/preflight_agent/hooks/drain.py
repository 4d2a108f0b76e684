"""Drains the node and tells the user of a refused job. Installed as `preflight-hook-drain`.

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
    """Slurm did not take our drain, or our message."""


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
    cause, node = reason[len(slurm.REASON_PREFIX) :], os.environ.get("SLURMD_NODENAME", "")
    is_one_node = re.fullmatch(r"\w[\w.-]{0,252}", node, re.A) and node.upper() != "ALL"
    try:
        if not is_one_node:
            raise DrainError("SLURMD_NODENAME does not name one node")
        _drain(slurm, node, reason, settings.get("scontrol", "scontrol"), deadline)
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
    if hook == "prolog" and is_one_node:
        tell_user(f"{node}: {cause}", node, settings, deadline, log)
    return True


def tell_user(
    why: str, nodes: str, settings: dict[str, str], deadline: float, log: Callable[[str], None]
) -> None:
    """Have the job's `srun` or `salloc` print why it is refused, and which nodes to exclude.

    Slurm shows the user none of a prolog's output, and passes this on only until the prolog fails.
    """
    job = os.environ.get("SLURM_JOB_ID", "")
    message = f"Preflight refused job {job}. {why}. Run it again with --exclude={nodes}"
    try:
        if job.isdecimal():
            _run_scontrol([settings.get("scontrol", "scontrol"), "notify", job, message], deadline)
    except DrainError as error:
        log(f"its user was not told ({error})")


def _drain(slurm: Any, name: str, reason: str, scontrol: str, deadline: float) -> None:
    """Drain the node, unless that would replace a reason that must stay."""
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
