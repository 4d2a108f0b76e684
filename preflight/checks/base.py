"""What a check is, and how one is run.

A check is a pure function of one part and the node around it. It calls `need` on each reading that
it relies on, so that a gap becomes `unknown` and can never become `pass`. Its keyword-only
arguments are its thresholds, which a profile may change.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import wraps
from typing import Any, TypeAlias, TypeVar, cast

from preflight.checks.facts import Facts
from preflight.machine.readings import GapError
from preflight.model.profile import Profile
from preflight.model.report import MAX_TEXT, WHOLE_NODE, Finding, Status, clip

Part = TypeVar("Part")
log = logging.getLogger(__name__)

_GAP_REMEDIES = {
    "absent": "If this node has no such thing, turn the check off in a profile.",
    "unreadable": "Look at the kernel log; if the node is fine, send us a `preflight snapshot`.",
    "hung": "Look in the kernel log for a stuck driver or mount.",
}


@dataclass(frozen=True)
class Node:
    """All that a check may look at."""

    facts: Facts
    profile: Profile
    earlier: Sequence[Facts] = ()  # from about the last ten minutes of this boot, oldest first
    _worked_out: dict[object, object] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def seconds_since(self, facts: Facts) -> float:
        return (self.facts.sequence - facts.sequence) / 1e6


def once_per_node(work_out: Callable[[Node], Part]) -> Callable[[Node], Part]:
    """For what many checks ask of the same node. They share the result, and must not change it."""

    @wraps(work_out)
    def remembered(node: Node) -> Part:
        if work_out not in node._worked_out:
            node._worked_out[work_out] = work_out(node)
        return cast(Part, node._worked_out[work_out])

    return remembered


@dataclass(frozen=True)
class Outcome:
    status: Status
    message: str
    remedy: str | None = None
    event: str | None = None


def ok(message: str) -> Outcome:
    return Outcome(Status.PASS, message)


def warn(message: str, remedy: str) -> Outcome:
    return Outcome(Status.WARN, message, remedy)


def fail(message: str, remedy: str, event: object = None) -> Outcome:
    """Only for what would make a job crash or crawl.

    `event` marks something that happened, and latches. It must tell this occurrence from the next
    within one boot: an error count, or a log line's number.
    """
    return Outcome(Status.FAIL, message, remedy, None if event is None else str(event))


def unknown(message: str, remedy: str) -> Outcome:
    return Outcome(Status.UNKNOWN, message, remedy)


class NotApplicableError(Exception):
    """The node neither has nor should have what the check is about. Becomes `skip`."""


class Tested(Enum):
    """The best evidence that a check reads its source correctly."""

    LIVE = "a live machine"
    CAPTURES = "real captures"
    FIXTURES = "our fixtures only"


# The parts that a check applies to, by component name.
Scope: TypeAlias = Callable[[Node], Mapping[str, Part]]


@dataclass(frozen=True)
class Check:
    id: str
    reads: str
    tested: Tested
    scope: Scope[Any]
    judge: Callable[..., Outcome]

    @property
    def area(self) -> str:
        return self.id.partition(".")[0]

    @property
    def why(self) -> str:
        """The first paragraph of the function's docstring."""
        return " ".join((self.judge.__doc__ or "").partition("\n\n")[0].split())

    @property
    def thresholds(self) -> dict[str, float]:
        return dict(self.judge.__kwdefaults__ or {})

    def thresholds_under(self, profile: Profile) -> dict[str, float]:
        adjustment = profile.checks.get(self.id)
        return self.thresholds | ((adjustment and adjustment.model_extra) or {})


def check(
    check_id: str, scope: Scope[Part], *, reads: str, tested: Tested = Tested.FIXTURES
) -> Callable[[Callable[[Part, Node], Outcome]], Check]:
    """Make a function a check. Its docstring says why the check matters."""
    return lambda judge: Check(check_id, reads, tested, scope, judge)


def run_check(check: Check, node: Node) -> list[Finding]:
    severity, thresholds = node.profile.severity_of(check.id), check.thresholds_under(node.profile)
    try:
        if severity == "off":
            raise NotApplicableError("turned off in the profile")
        parts = check.scope(node)
    except Exception as error:
        return [_finding(check, WHOLE_NODE, _outcome_of(error), node)]
    findings = []
    for component, part in parts.items():
        try:
            outcome = with_severity(check.judge(part, node, **thresholds), severity)
        except Exception as error:
            outcome = _outcome_of(error)
        findings.append(_finding(check, component, outcome, node))
    return findings


def with_severity(outcome: Outcome, severity: str | None) -> Outcome:
    """Not being able to look stays `unknown`, whatever the severity."""
    if severity and outcome.status in (Status.FAIL, Status.WARN):
        return replace(outcome, status=Status(severity))
    return outcome


def _outcome_of(error: Exception) -> Outcome:
    if isinstance(error, NotApplicableError):
        return Outcome(Status.SKIP, str(error))
    if isinstance(error, GapError):
        return unknown(str(error), error.gap.fix or _GAP_REMEDIES[error.gap.kind])
    log.debug("a check crashed", exc_info=error)
    return unknown(f"a bug in preflight: {error!r}", "Please report it; the node is not at fault.")


def _finding(check: Check, component: str, outcome: Outcome, node: Node) -> Finding:
    return Finding(
        check=check.id,
        status=outcome.status,
        component=clip(component),
        message=clip(outcome.message, MAX_TEXT),
        remedy=outcome.remedy and clip(outcome.remedy, MAX_TEXT),
        event=outcome.event and clip(f"{node.facts.identity.boot_id}:{outcome.event}"),
    )
