"""Finds the rails on which each node of a delivery has passed its latest fabric runs."""

from collections.abc import Iterable
from typing import NamedTuple

from preflight.model import hostlist
from preflight.model.api import FabricRunSummary
from preflight.model.fabric import FabricVerdict
from preflight.model.report import Inventory


class _NodeRun(NamedTuple):
    summary: FabricRunSummary
    rails: set[str]  # by the node's own names for its NICs
    why_not_passed: str  # empty if the node passed


class FabricCoverage:
    """The recent fabric runs of a delivery's nodes."""

    def __init__(self, names: Iterable[str]) -> None:
        self._runs: dict[str, list[_NodeRun]] = {name: [] for name in names}

    def add(self, summary: FabricRunSummary, verdict: FabricVerdict) -> None:
        """Add a run, which must be older than all that were added before.

        Runs are many and large, so a node keeps none that a newer run of the same kind covers.
        """
        everyone = hostlist.expand(summary.nodes)
        if len(everyone) == 1 or not (names := self._runs.keys() & everyone):
            return  # a run of one node tests no link
        reasons = _why_not_passed(verdict)
        for name in names:
            runs = self._runs[name]
            rails = {rail.devices.get(name, rail.name) for rail in verdict.rails}
            if not any(rails <= run.rails and _is_same_kind(run.summary, summary) for run in runs):
                runs.append(_NodeRun(summary, rails, reasons.get(name, "")))

    def evaluate(
        self, name: str, inventory: Inventory, is_simulated: bool
    ) -> tuple[list[FabricRunSummary], list[str], str]:
        """Return the runs that count for a node, the rails that passed, and what is untested.

        The newest run that tested a rail decides whether it passed.
        """
        used_runs: list[FabricRunSummary] = []
        rail_passed: dict[str, bool] = {}
        gap, why_no_run = "", "no recent fabric run"
        for summary, rails, why_not_passed in self._runs[name]:
            if summary.simulated and not is_simulated:
                continue
            if summary.backend == "gloo" and inventory.gpus:
                why_no_run = "its fabric runs used gloo, which tests neither RDMA nor the GPUs"
                continue
            if new_rails := rails - rail_passed.keys():
                used_runs.append(summary)
                rail_passed |= dict.fromkeys(new_rails, not why_not_passed)
                gap = gap or why_not_passed
        passed = sorted(rail for rail, has_passed in rail_passed.items() if has_passed)
        # A node may have more NICs than rails, for storage, but seldom more rails than GPUs.
        expected = min(len(inventory.nics), len(inventory.gpus))
        if not rail_passed:
            gap = why_no_run
        elif not gap and len(passed) < expected:
            gap = f"tested on {len(passed)} rails, expected {expected}"
        return used_runs, passed, gap


def _is_same_kind(one: FabricRunSummary, other: FabricRunSummary) -> bool:
    return (one.backend, one.simulated) == (other.backend, other.simulated)


def _why_not_passed(verdict: FabricVerdict) -> dict[str, str]:
    """Return the reason for each node that did not pass the run."""
    reasons = {
        name: f"it did not pass its fabric run: {verdict.why_untested.get(name, reason)}"
        for nodes, reason in verdict.excluded_groups
        for name in hostlist.expand(nodes)
    }
    return reasons | {each.node: "its fabric run fell back to TCP" for each in verdict.fallbacks}
