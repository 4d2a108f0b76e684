"""Records a hook's refusal in Slurm. Like `hook_client`, which loads it, it stands alone.

When a prolog fails, Slurm drains the node as "Prolog error" unless it is drained already. That says
nothing, and is a reason that we never clear. So we drain first, with our own.
"""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Callable
from typing import Any

MAX_REASON = 200


class NotRecordedError(Exception):
    """The node is not known to be drained."""


def refuse(
    slurm: Any,
    hook: str,
    who: str,
    reason: str,
    settings: dict[str, str],
    deadline: float,
    tell: Callable[[str], None],
) -> bool:
    """Drains the node, and returns whether the job is refused. `slurm` is `preflight-hook-node`.

    A fault always refuses it, since it would crash or crawl. A hold needs its reason recorded:
    it is meant to end by itself, and under "Prolog error" it would wait for an administrator.
    """
    reason, trouble = slurm.one_line(reason).replace('"', "'")[:MAX_REASON], None
    why = reason[len(slurm.OURS) :]
    try:
        _drain(slurm, reason, settings.get("scontrol", "scontrol"), deadline)
    except NotRecordedError as error:
        trouble = f"no drain reason was recorded ({error})"
    if not trouble:
        tell(f"{who} ended; drained for {why}" if hook == "epilog" else f"{who} refused for {why}")
    elif hook == "epilog":
        tell(f"{who} ended; not drained despite [{why}], because {trouble}")
    elif reason.startswith(slurm.HELD):
        tell(f"{who} admitted despite [{why}], because {trouble}")
        return False
    else:
        tell(f"{who} refused for {why}; {trouble}, so undrain the node yourself once it is mended")
    return True


def _drain(slurm: Any, reason: str, scontrol: str, deadline: float) -> None:
    """Drain the node, unless that would replace a reason that must stay."""
    name = os.environ.get("SLURMD_NODENAME", "")
    if not re.fullmatch(r"\w[\w.-]{0,252}", name, re.A) or name.upper() == "ALL":
        raise NotRecordedError("SLURMD_NODENAME does not name one node")
    node = slurm.parse_nodes(_run([scontrol, "--all", "show", "node", name], deadline)).get(name)
    if node is None:
        raise NotRecordedError("scontrol did not show the node's state")
    if node.accepts(reason):
        _run([scontrol, "update", f"NodeName={name}", "State=DRAIN", f"Reason={reason}"], deadline)
    elif not node.is_drained:
        raise NotRecordedError(f"somebody else has the node as {node.state}")


def _run(command: list[str], deadline: float) -> str:
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("SCONTROL_", "PREFLIGHT_"))}
    try:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=kept
        )
    except (OSError, ValueError) as error:
        raise NotRecordedError(f"{error}; give its path as `scontrol` in the settings") from error
    try:
        out, complaint = process.communicate(timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired as error:
        process.kill()  # and no wait, which could be for ever
        raise NotRecordedError("scontrol did not answer in time") from error
    if process.returncode:
        said = (complaint or out)[-200:].decode(errors="replace").strip()
        raise NotRecordedError(f"scontrol failed: {said or process.returncode}")
    return out.decode(errors="replace")
