"""Says whether a problem is enforced, or only recorded."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from preflight.model.benchmarks import BENCHMARKS
from preflight.model.problems import Problem
from preflight.model.settings import Settings
from preflight.model.toml_files import suggest
from preflight.policy.part_tracking import GPU_MISSING, NIC_MISSING

BENCH_CHECKS = (*BENCHMARKS, "fabric", "liveness", "straggler")
GATE_CHECKS = ("gate.boot", "gate.liveness", "gate.operator")


def is_enforced(check: str, settings: Settings) -> bool:
    """The longest pattern that matches decides, and `observe` wins a tie. Else `mode` does."""
    matches = [
        (len(pattern), is_observed)
        for is_observed, patterns in ((False, settings.enforce), (True, settings.observe))
        for pattern in patterns
        if fnmatchcase(check, pattern)
    ]
    return not max(matches)[1] if matches else settings.mode == "enforce"


def gravest(causes: Sequence[Problem], settings: Settings) -> Problem | None:
    """Return the first cause that is enforced, or else the first."""
    enforced = (cause for cause in causes if is_enforced(cause.check, settings))
    return next(enforced, next(iter(causes), None))


def known_checks() -> list[str]:
    """Every id but those of the site's scripts."""
    from preflight.checks.catalogue import CATALOGUE

    benchmarks = (f"bench.{name}" for name in BENCH_CHECKS)
    return [*(check.id for check in CATALOGUE), *GATE_CHECKS, GPU_MISSING, NIC_MISSING, *benchmarks]


def check_pattern(pattern: str) -> str:
    """Raises ValueError unless it is a check's id, or matches some with `*`."""
    known = known_checks()
    if not re.fullmatch(r"[\w.*-]{1,80}", pattern, re.A):
        raise ValueError("write a check's id, or a pattern such as gpu.*")
    # The site names its scripts on each node, where the server cannot see them.
    if not pattern.startswith("site.") and not any(fnmatchcase(id, pattern) for id in known):
        hint = f"did you mean '{pattern}.*'?" if "." not in pattern else suggest(pattern, known)
        raise ValueError(f"no check matches '{pattern}'; {hint}")
    return pattern
