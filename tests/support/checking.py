"""Checks a simulated node, and picks findings out of the report."""

import re
from dataclasses import replace

from preflight.checks.profile_loading import parse_profile
from preflight.checks.runner import Inspector


def is_bug(finding):
    """Return whether the finding reports an exception in our own code."""
    return bool(re.search(r"\bbug\b|\w+(Error|Exception)\(", finding.message))


def make_inspector(node, **profile):
    """Return an inspector of the node. Each keyword argument is a table of its profile."""
    return Inspector(node.root, parse_profile(profile, "the test's profile"))


def inspect(node, **profile):
    """Check the node once. Each keyword argument is a table of its profile."""
    return make_inspector(node, **profile).inspect()


def advance_time(inspector, seconds):
    """Pretend that time has passed, by making the inspector's earlier check runs older."""
    inspector.earlier = [
        replace(facts, sequence=facts.sequence - int(seconds * 1e6)) for facts in inspector.earlier
    ]


def assert_actions(findings):
    """Assert that every problem has an action and a remedy, and that no other finding has."""
    for finding in findings:
        assert bool(finding.action) == bool(finding.remedy) == finding.status.is_problem, finding


def problems(report):
    """Return {(check, component): status} for each finding that is neither a pass nor a skip."""
    assert_actions(report.findings)
    return {
        (finding.check, finding.component): finding.status.value
        for finding in report.findings
        if finding.status.is_problem
    }


def statuses(report, check):
    """Return the set of statuses that a check gave."""
    return {finding.status.value for finding in report.findings if finding.check == check}


def only_finding(report, check, component=None):
    """Return the finding of a check, or of one component of it. There must be exactly one."""
    assert_actions(report.findings)
    (finding,) = (
        finding
        for finding in report.findings
        if finding.check == check and component in (None, finding.component)
    )
    return finding
