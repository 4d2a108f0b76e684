"""A node's own part of `preflight verify`: its checks and its quick benchmarks."""

import os
from collections.abc import Collection
from threading import Event, Thread

from preflight.analysis.stragglers.cohorts import select_measurements
from preflight.bench.outcome import unknown
from preflight.bench.plan import BenchRequest, torch_indices
from preflight.bench.runner import benchmark_node
from preflight.checks.base import NEEDS_ROOT
from preflight.checks.runner import Inspector
from preflight.fabric.local_nics import LocalNics
from preflight.model.benchmarks import CPU_BENCHMARKS
from preflight.model.remedy import FILE_A_BUG, Remedy
from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.model.verification import MAX_FINDINGS, VERIFY_CHECK, NodeResult
from preflight.policy.latched_faults import passed_cleanly

STOP_SECONDS = 10  # for a cancelled benchmark to end its processes


class NodeTests:
    """Tests this node in a thread, so that the node can answer the leader meanwhile."""

    def __init__(self, nics: LocalNics, settings: Settings) -> None:
        self._nics, self._settings = nics, settings
        self._threads: dict[int, Thread] = {}
        self._results: dict[int, NodeResult] = {}
        self._cancel = Event()

    def result(self, run: int, seconds: float) -> NodeResult | None:
        """Start this run unless it has begun, and return its result if it ends within `seconds`."""
        if run not in self._threads:
            self._threads[run] = Thread(target=self._run, args=(run,), daemon=True)
            self._threads[run].start()
        self._threads[run].join(seconds)
        return self._results.get(run)

    def close(self) -> None:
        """Stop any benchmark that is still running."""
        self._cancel.set()
        for thread in list(self._threads.values()):
            thread.join(STOP_SECONDS)

    def _run(self, run: int) -> None:
        cpus = len(os.sched_getaffinity(0))
        try:
            self._results[run] = self._test(cpus)
        except Exception as error:  # with no result, the node would be blamed for a hang
            bug = unknown(VERIFY_CHECK, f"a bug in preflight: {error!r}", FILE_A_BUG)
            self._results[run] = NodeResult(findings=[bug], cpus=cpus)

    def _test(self, cpus: int) -> NodeResult:
        node, settings = self._nics.node, self._settings
        # The site's scripts are left out: they are written for root, on an idle node.
        checks = Inspector(None, node.profile).inspect()
        only = settings.bench_only or (() if node.facts.known_gpus else CPU_BENCHMARKS)
        request = BenchRequest(only=only, allocated_only=True)
        bench = benchmark_node(Inspector(None, node.profile), settings, request, self._cancel)
        seen = torch_indices(node.facts, self._nics.visible)
        unseen = [gpu.address for gpu in node.facts.known_gpus if gpu.address not in seen]
        return summarise(checks, bench, unseen, cpus)


def summarise(checks: Report, bench: Report, unseen_gpus: Collection[str], cpus: int) -> NodeResult:
    """Return what the leader needs of a node's reports, which is a small part of them.

    The GPUs that torch does not see are taken for other jobs', and their findings are dropped,
    unless it sees none, or they lack their driver.
    """
    findings, passed = [*checks.findings, *bench.findings], passed_cleanly(bench.findings)
    not_run = {finding.check: finding.message for finding in findings if finding.code == NEEDS_ROOT}
    gpus = checks.inventory.gpus if checks.inventory else []
    if len(unseen_gpus) < len(gpus):
        findings = [
            f for f in findings if f.component not in unseen_gpus or f.check == "gpu.driver"
        ]
    elif unseen_gpus:
        remedy = Remedy(
            "configure",
            "Ask the scheduler for GPUs, and set bench_python to a PyTorch that is built for them.",
        )
        findings.append(unknown(VERIFY_CHECK, f"torch sees none of its {len(gpus)} GPUs", remedy))
        passed = set()  # a run on the CPUs says nothing about them
    problems = [f for f in findings if f.status.is_problem and f.code != NEEDS_ROOT]
    return NodeResult(
        findings=sorted(problems, key=lambda finding: finding.status.rank)[:MAX_FINDINGS],
        not_run=not_run,
        passed=sorted(passed),
        measurements=select_measurements(bench.measurements),
        checksums=bench.checksums,
        inventory=checks.inventory,
        simulated=checks.simulated,
        cpus=cpus,
        gpus=len(gpus) - len(unseen_gpus),
    )
