"""Checks the versions of software and firmware against those that the profile accepts."""

from fnmatch import fnmatchcase

from preflight.checks.base import Node, Outcome, SkipError, Tested, check, ok, warn
from preflight.machine.missing_readings import need, optional
from preflight.model.remedy import Remedy


def each_pinned_component(node: Node) -> dict[str, str]:
    """Select each component whose versions the profile lists."""
    if not node.profile.software:
        raise SkipError("no profile lists any versions")
    return {name: name for name in node.profile.software}


@check(
    "software.version",
    each_pinned_component,
    reads="version files",
    tested=Tested.LIVE,
    before_job=False,
)
def version(name: str, node: Node) -> Outcome:
    """Check that each driver, library and firmware has a version that the profile accepts.

    A different version on one node is the usual cause of a job that fails only there.
    """
    accepted = node.profile.software[name]
    installed = optional(need(node.facts.software)[name]) or ["not installed"]
    if rejected := [v for v in installed if not any(v == p or fnmatchcase(v, p) for p in accepted)]:
        return warn(
            f"{name} is {', '.join(rejected)}, expected {' or '.join(accepted)}",
            Remedy(
                "configure",
                f"Install an accepted version, or add this one to software.{name} in the profile.",
            ),
        )
    return ok(f"{name} is {', '.join(installed)}")
