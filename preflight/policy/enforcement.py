"""Decides which checks are enforced and which are only observed, and validates their patterns."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from preflight.model.benchmarks import BENCHMARKS, CONDITION_CHECKS, COUNTER_CHECKS
from preflight.model.problems import BENCHMARK_DRAIN_CHECK, Problem
from preflight.model.settings import Settings
from preflight.model.toml_files import suggest
from preflight.policy.part_tracking import GPU_MISSING, NIC_MISSING

# The ids that problems can have, beyond those of the catalogue's checks and the site's scripts.
_OTHER_CHECKS = (
    *("gate.boot", "gate.liveness", "gate.operator", BENCHMARK_DRAIN_CHECK),
    *(GPU_MISSING, NIC_MISSING),
    *(f"bench.{name}" for name in (*BENCHMARKS, "fabric", "liveness", "straggler")),
    *(f"bench.{check}" for check in sorted(CONDITION_CHECKS | COUNTER_CHECKS)),
)
# The ids of problems that only describe a node's status, and that no setting can enforce.
STATUS_CHECKS = (
    *("agent.silent", "agent.unchecked", "agent.name"),
    *("gate.drain", "slurm.state", "kubernetes.state"),
)
METRICS = [metric for spec in BENCHMARKS.values() for metric in spec.metrics]


def is_enforced(check: str, node: str, settings: Settings) -> bool:
    """Return whether a check's failure may drain this node.

    The longest matching pattern in `observe` or `enforce` decides, and `observe` wins a tie. If no
    pattern matches, the node's mode decides.
    """
    observed = _longest_match(check, settings.observe)
    enforced = _longest_match(check, settings.enforce)
    return enforced > observed if observed or enforced else settings.mode_of(node) == "enforce"


def most_severe_cause(causes: Sequence[Problem], node: str, settings: Settings) -> Problem | None:
    """Return the drain cause to act on: the first that is enforced, or else the first."""
    enforced = (cause for cause in causes if is_enforced(cause.check, node, settings))
    return next(enforced, causes[0] if causes else None)


def known_checks() -> list[str]:
    """Return every check id, except those of the site's scripts."""
    from preflight.checks.catalogue import CATALOGUE  # slow to load, and few callers need it

    return [*(check.id for check in CATALOGUE), *_OTHER_CHECKS]


def validate_check_pattern(pattern: str, other_ids: Iterable[str] = ()) -> str:
    """Return the pattern if it is a check's id or matches one with `*`. Else raise ValueError."""
    known = [*known_checks(), *other_ids]
    if not re.fullmatch(r"[\w.*-]{1,80}", pattern, re.A):
        raise ValueError("write a check's id, or a pattern such as gpu.*")
    # The site names its scripts on each node, where the server cannot see them.
    if not pattern.startswith("site.") and not any(fnmatchcase(check, pattern) for check in known):
        hint = suggest(pattern, known) if "." in pattern else f"did you mean '{pattern}.*'?"
        if pattern in METRICS:
            hint = "every slow part is observed or enforced as 'bench.straggler'"
        raise ValueError(f"no check matches '{pattern}'; {hint}")
    return pattern


def _longest_match(check: str, patterns: Sequence[str]) -> int:
    """Return the length of the longest pattern that matches a check, or 0 if none does."""
    return max((len(pattern) for pattern in patterns if fnmatchcase(check, pattern)), default=0)
