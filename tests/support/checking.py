"""Checks a made-up node and picks findings out of the report."""

import re
from dataclasses import replace

from preflight.checks.profiles.loading import parse_profile
from preflight.checks.runner import Inspector


def is_bug(finding):
    """Returns whether the finding reports an exception in our own code."""
    return bool(re.search(r"\bbug\b|\w+(Error|Exception)\(", finding.message))


def inspector(node, **profile):
    return Inspector(node.root, parse_profile(profile, "the test's profile"))


def inspect(node, **profile):
    return inspector(node, **profile).inspect()


def wait(inspector, seconds):
    """Makes the inspector's earlier passes that much older."""
    older = (replace(f, sequence=f.sequence - int(seconds * 1e6)) for f in inspector.earlier)
    inspector.earlier = list(older)


def problems(report):
    """{(check, component): status} for everything that is neither a pass nor a skip."""
    return {(f.check, f.component): f.status.value for f in report.findings if f.status.is_problem}


def statuses(report, check):
    return {finding.status.value for finding in report.findings if finding.check == check}


def only(report, check, component=None):
    (finding,) = (
        f for f in report.findings if f.check == check and component in (None, f.component)
    )
    return finding
