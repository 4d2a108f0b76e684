"""Turns each of the site's own scripts into a check, which goes by its Nagios exit code."""

from preflight.checks.base import Check, Node, Outcome, Tested, ok, unknown, with_severity
from preflight.checks.part_selection import whole_node
from preflight.checks.site.probe import ScriptResult
from preflight.machine.missing_readings import Gap, need
from preflight.model.remedy import Remedy
from preflight.model.report import Status

NAGIOS_PROBLEMS = {1: Status.WARN, 2: Status.FAIL}  # by exit code


def script_checks(node: Node) -> list[Check]:
    """Return one check, named `site.NAME`, for each script that was run."""
    scripts = node.facts.scripts
    if isinstance(scripts, Gap):  # their names are unknown, so one `site.scripts` reports the gap
        return [_make_check("scripts")]
    return [_make_check(name) for name in scripts]


def _make_check(name: str) -> Check:
    def evaluate(result: ScriptResult, _: Node) -> Outcome:
        message = result.said or f"exit code {result.code}"
        text = f"For details, run the `{name}` script by hand. Its command is in the settings."
        remedy = Remedy("inspect", text)
        if result.code not in NAGIOS_PROBLEMS:
            return ok(message) if result.code == 0 else unknown(message, remedy)
        outcome = Outcome(NAGIOS_PROBLEMS[result.code], message, remedy)
        return with_severity(outcome, result.severity)

    scope = whole_node(lambda facts: need(facts.scripts)[name])
    return Check(f"site.{name}", "the site's script", Tested.LIVE, scope, evaluate)
