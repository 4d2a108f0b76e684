"""Versions, against those that the profile accepts."""

from fnmatch import fnmatchcase

from preflight.checks.base import Node, NotApplicableError, Outcome, Tested, check, ok, warn
from preflight.machine.readings import need, optional


def each_pinned(node: Node) -> dict[str, str]:
    if not node.profile.software:
        raise NotApplicableError("no profile names any versions")
    return {name: name for name in node.profile.software}


@check("software.version", each_pinned, reads="version files", tested=Tested.LIVE)
def version(name: str, node: Node) -> Outcome:
    """One node on another driver or firmware is the usual cause of a job that fails only there."""
    accepted = node.profile.software[name]
    found = optional(need(node.facts.software)[name]) or ["not installed"]
    odd = [v for v in found if v not in accepted and not any(fnmatchcase(v, p) for p in accepted)]
    if odd:
        return warn(
            f"{name} is {', '.join(odd)}, expected {' or '.join(accepted)}",
            f"Bring it into line, or add this version to software.{name} in the profile.",
        )
    return ok(f"{name} is {', '.join(found)}")
