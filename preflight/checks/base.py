"""Defines a check, its possible outcomes, and how it is run.

A check is a pure function of one part and the node around it. It calls `need` on each reading that
it relies on, so that a missing reading becomes `unknown` and can never become `pass`. Its
keyword-only arguments are its thresholds, which a profile may change.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial, wraps
from itertools import takewhile
from typing import Any, TypeAlias, TypeVar, cast

from preflight.checks.facts import Facts
from preflight.machine.missing_readings import Gap, GapError, Reading, need
from preflight.model.base_record import MAX_TEXT, clip
from preflight.model.profile import Profile
from preflight.model.remedy import FILE_A_BUG, Remedy
from preflight.model.report import WHOLE_NODE, Finding, Status
from preflight.model.units import format_duration

Part = TypeVar("Part")
log = logging.getLogger(__name__)

NEEDS_ROOT = "needs-root"  # the code of a finding whose check only root can run

_GAP_REMEDIES = {
    "absent": Remedy(
        "configure", "If this node is not meant to have it, turn the check off in a profile."
    ),
    "unreadable": Remedy(
        "inspect",
        "Read the kernel log. If the node is healthy, file a bug and attach a "
        "`preflight snapshot`.",
    ),
    "hung": Remedy("inspect", "Look in the kernel log for a hung driver or mount."),
}


@dataclass(frozen=True)
class CounterGrowth:
    """How much a counter grew, and over what time. Its total says little about the present."""

    count: int
    seconds: float
    since_boot: bool

    @property
    def per_minute(self) -> float:
        """The rate. Less than a minute counts as a minute, so that one error is never a flood."""
        return self.count * 60 / max(self.seconds, 60)

    @property
    def span(self) -> str:
        """The time span in words, for a message."""
        return "since boot" if self.since_boot else f"in the last {format_duration(self.seconds)}"


@dataclass(frozen=True)
class Node:
    """A check's view of a node: its facts now, its profile, and its facts from earlier runs."""

    facts: Facts
    profile: Profile
    earlier: Sequence[Facts] = ()  # from about the last ten minutes of this boot, oldest first
    failures_only: bool = False  # a check may then return NO_FAILURE once it can at most warn
    _cache: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def seconds_since(self, facts: Facts) -> float:
        """Return the age of earlier facts, in seconds."""
        return (self.facts.sequence - facts.sequence) / 1e6

    def counter_growth(self, counter: Callable[[Facts], Reading[int]]) -> CounterGrowth:
        """Return how much a counter grew since its oldest recent reading, or else since boot."""
        total = need(counter(self.facts))
        for facts in self.earlier:
            before = _read_earlier(counter, facts)
            if before is not None and before <= total:  # otherwise the counter was reset
                return CounterGrowth(total - before, self.seconds_since(facts), since_boot=False)
        return CounterGrowth(total, need(self.facts.uptime) if total else 0, since_boot=True)

    def seconds_lasted(self, condition: Callable[[Facts], Reading[bool]]) -> float:
        """Return for how long a condition that is true now has been true at every check run."""
        held = list(takewhile(partial(_read_earlier, condition), reversed(self.earlier)))
        return self.seconds_since(held[-1]) if held else 0.0


def _read_earlier(read: Callable[[Facts], Reading[int]], facts: Facts) -> int | None:
    """Return a value from earlier facts, or None if the part was missing or unreadable then."""
    try:
        return need(read(facts))
    except (GapError, LookupError):
        return None


def once_per_node(compute: Callable[[Node], Part]) -> Callable[[Node], Part]:
    """Cache a function's result for each `Node`. Checks share it, and must not change it."""

    @wraps(compute)
    def cached(node: Node) -> Part:
        if compute not in node._cache:
            node._cache[compute] = compute(node)
        return cast(Part, node._cache[compute])

    return cached


@dataclass(frozen=True)
class Outcome:
    """A check's result for one part. Build it with `ok`, `warn`, `fail` or `unknown`."""

    status: Status
    message: str
    remedy: Remedy | None = None
    event: str | None = None
    code: str | None = None


def ok(message: str) -> Outcome:
    """Return a pass."""
    return Outcome(Status.PASS, message)


NO_FAILURE = ok("no failure")  # see `Node.failures_only`; it never reaches a report


def warn(message: str, remedy: Remedy) -> Outcome:
    """Return a warning: something is wrong, but jobs can run."""
    return Outcome(Status.WARN, message, remedy)


def fail(message: str, remedy: Remedy, event: object = None) -> Outcome:
    """Return a failure: a job would crash or crawl here.

    Passing `event` makes it a latched fault. The value must tell this occurrence from the next one
    in the same boot, as an error count or a log line's number does.
    """
    return Outcome(Status.FAIL, message, remedy, None if event is None else str(event))


def unknown(message: str, remedy: Remedy) -> Outcome:
    """Return the outcome of a check that cannot tell whether the part is healthy."""
    return Outcome(Status.UNKNOWN, message, remedy)


class SkipError(Exception):
    """Raised to skip a check, because the node neither has nor should have what it checks."""


class Tested(Enum):
    """The best evidence that a check reads its source correctly."""

    LIVE = "a live machine"
    CAPTURES = "real captures"
    FIXTURES = "our fixtures only"


# A scope returns the parts of a node that a check applies to, by component name. For a part that
# needs no checking, such as a spare port, it gives the outcome instead.
Scope: TypeAlias = Callable[[Node], Mapping[str, Part | Outcome]]


@dataclass(frozen=True)
class Check:
    """One check: the parts that it applies to, and the function that evaluates each of them."""

    id: str
    reads: str
    tested: Tested
    scope: Scope[Any]
    evaluate: Callable[..., Outcome]
    before_job: bool = True

    @property
    def area(self) -> str:
        return self.id.partition(".")[0]

    @property
    def why(self) -> str:
        """What is checked and why it matters: the function's docstring, on one line."""
        return " ".join((self.evaluate.__doc__ or "").split())

    @property
    def thresholds(self) -> dict[str, float]:
        """The default thresholds, which are the function's keyword-only arguments."""
        return dict(self.evaluate.__kwdefaults__ or {})

    def runs_before_job(self, profile: Profile) -> bool:
        """Return whether the hooks run it. A profile adds it with `fail`, or turns it off."""
        severity = profile.severity_for(self.id)
        return severity == "fail" or (self.before_job and severity != "off")

    def thresholds_for(self, profile: Profile) -> dict[str, float]:
        """Return the thresholds with the profile's overrides applied."""
        override = profile.checks.get(self.id)
        return self.thresholds | (override.model_extra or {}) if override else self.thresholds


def check(
    check_id: str,
    scope: Scope[Part],
    *,
    reads: str,
    tested: Tested = Tested.FIXTURES,
    before_job: bool = True,
) -> Callable[[Callable[[Part, Node], Outcome]], Check]:
    """Register a function as a check, to be called once for each part that `scope` returns.

    Its docstring is its catalogue entry. It says what is checked, and then why that matters.
    Set `before_job` to False if it can only warn, or cannot fail without a command's output.
    """
    return lambda evaluate: Check(check_id, reads, tested, scope, evaluate, before_job)


def run_check(check: Check, node: Node) -> list[Finding]:
    """Run one check on each of its parts. An exception becomes a finding, and is never raised."""
    return [_make_finding(check, *result, node) for result in evaluate_check(check, node).items()]


def evaluate_check(check: Check, node: Node) -> dict[str, Outcome]:
    """Return the outcome for each of a check's parts, by component."""
    severity = node.profile.severity_for(check.id)
    thresholds = check.thresholds_for(node.profile)
    try:
        if severity == "off":
            raise SkipError("turned off in the profile")
        parts = check.scope(node)
    except Exception as error:
        return {WHOLE_NODE: _error_outcome(error)}
    outcomes = {}
    for component, part in parts.items():
        try:
            result = part if isinstance(part, Outcome) else check.evaluate(part, node, **thresholds)
            outcomes[component] = with_severity(result, severity)
        except Exception as error:
            outcomes[component] = _error_outcome(error)
    return outcomes


def with_severity(outcome: Outcome, severity: str | None) -> Outcome:
    """Apply a configured severity to a warning or failure. `unknown` always stays `unknown`."""
    if severity and outcome.status in (Status.FAIL, Status.WARN):
        return replace(outcome, status=Status(severity))
    return outcome


def _error_outcome(error: Exception) -> Outcome:
    cause = error.__cause__ or error  # a check may skip because of a gap
    code = NEEDS_ROOT if isinstance(cause, GapError) and cause.gap.needs_root else None
    if isinstance(error, SkipError):
        return Outcome(Status.SKIP, str(error), code=code)
    if isinstance(error, GapError):
        return Outcome(Status.UNKNOWN, str(error), _gap_remedy(error.gap), code=code)
    log.debug("a check crashed", exc_info=error)
    return unknown(f"a bug in preflight: {error!r}", FILE_A_BUG)


def _gap_remedy(gap: Gap) -> Remedy:
    usual = _GAP_REMEDIES[gap.kind]
    action = "none" if gap.needs_root else gap.action or usual.action
    return Remedy(action, gap.fix or usual.text)


def _make_finding(check: Check, component: str, outcome: Outcome, node: Node) -> Finding:
    return Finding(
        check=check.id,
        status=outcome.status,
        component=clip(component),
        message=clip(outcome.message, MAX_TEXT),
        remedy=clip(outcome.remedy.text, MAX_TEXT) if outcome.remedy else None,
        action=outcome.remedy.action if outcome.remedy else None,
        event=outcome.event and clip(f"{node.facts.identity.boot_id}:{outcome.event}"),
        code=outcome.code,
    )
