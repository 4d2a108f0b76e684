"""Finds every function in this package that is marked `@check`, and runs them."""

from collections.abc import Collection
from dataclasses import replace

from preflight.checks.base import Check, Node, evaluate_check, run_check
from preflight.checks.site.checks import script_checks
from preflight.model.discovery import import_submodules
from preflight.model.report import AREAS, Finding, Status


def _discover_checks() -> list[Check]:
    """Import every module of each area's folder, and return its checks in the order of `AREAS`."""
    areas = (area for area in AREAS if area != "bench")  # benchmarks are not checks
    modules = (module for area in areas for module in import_submodules(f"{__package__}.{area}"))
    members = (member for module in modules for member in vars(module).values())
    checks = {member.id: member for member in members if isinstance(member, Check)}
    return sorted(checks.values(), key=lambda check: AREAS.index(check.area))


CATALOGUE = _discover_checks()


def run_checks(node: Node, areas: Collection[str] = ()) -> list[Finding]:
    """Run the checks of the named areas, or of all areas if none is named."""
    checks = (*CATALOGUE, *script_checks(node))
    selected = (check for check in checks if not areas or check.area in areas)
    return [finding for check in selected for finding in run_check(check, node)]


def run_checks_before_job(node: Node, suspects: Collection[str]) -> list[Finding]:
    """Run the checks that run before a job, and return the findings of those that fail or warn.

    The checks named in `suspects` give their findings even if they pass, to clear earlier failures.
    One that can tell nothing, as when it needs a command, gives none, and so keeps its last result.
    """
    failures_only, findings = replace(node, failures_only=True), []
    for check in (check for check in CATALOGUE if check.runs_before_job(node.profile)):
        warnings_fail = node.profile.severity_for(check.id) == "fail"
        outcomes = evaluate_check(check, node if warnings_fail else failures_only).values()
        if check.id in suspects or any(o.status in (Status.FAIL, Status.WARN) for o in outcomes):
            found = run_check(check, node)
            if any(finding.status is not Status.UNKNOWN for finding in found):
                findings += found
    return findings
