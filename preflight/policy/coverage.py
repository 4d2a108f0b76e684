"""Decides whether a node's last benchmark is recent enough, and which runs count as one."""

from preflight.model.report import CPU_BACKENDS, WHOLE_NODE, Measurement, Report
from preflight.model.settings import Settings
from preflight.policy.node_evidence import Evidence


def is_overdue(benchmarked_at: float | None, now: float, settings: Settings) -> bool:
    """Return whether a node has had no benchmark within `overdue_after`."""
    return benchmarked_at is None or now - benchmarked_at > settings.overdue_after


def is_due(benchmarked_at: float | None, now: float, settings: Settings) -> bool:
    """Return whether a node is half way to overdue. It may have to wait days for a job to end."""
    return benchmarked_at is None or now - benchmarked_at > settings.overdue_after / 2


def covers_node(report: Report, evidence: Evidence) -> bool:
    """Return whether a run measured every GPU of the node, or anything on a node with none."""
    inventory, measurements = evidence.inventory or report.inventory, report.measurements
    gpus = {gpu.pci for gpu in (*(inventory.gpus if inventory else ()), *evidence.missing.gpus)}
    if not gpus:
        return bool(measurements)
    on_gpus = [each for each in measurements if each.backend not in CPU_BACKENDS]
    return gpus <= {each.component for each in on_gpus} or any(
        each.component == WHOLE_NODE and _uses_at_least(each, len(gpus)) for each in on_gpus
    )


def _uses_at_least(collective: Measurement, gpus: int) -> bool:
    ranks = collective.params.get("ranks", gpus)
    return not isinstance(ranks, str) and ranks >= gpus
