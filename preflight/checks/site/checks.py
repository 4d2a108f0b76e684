"""The site's own scripts, judged by their Nagios exit codes."""

from preflight.checks.base import (
    Check,
    Node,
    Outcome,
    Tested,
    fail,
    ok,
    unknown,
    warn,
    with_severity,
)
from preflight.checks.scopes import whole
from preflight.checks.site.probe import ScriptResult
from preflight.machine.readings import Gap, need


def script_checks(node: Node) -> list[Check]:
    scripts = node.facts.scripts
    return [_check(name) for name in (["scripts"] if isinstance(scripts, Gap) else scripts)]


def _check(name: str) -> Check:
    def judge(result: ScriptResult, _: Node) -> Outcome:
        said = result.said or f"exit code {result.code}"
        remedy = f"Run the `{name}` script of this node's settings by hand for the details."
        if result.code == 0:
            return ok(said)
        if result.code not in (1, 2):
            return unknown(said, remedy)
        return with_severity((warn if result.code == 1 else fail)(said, remedy), result.severity)

    scope = whole(lambda facts: need(facts.scripts)[name])
    return Check(f"site.{name}", "the site's script", Tested.LIVE, scope, judge)
