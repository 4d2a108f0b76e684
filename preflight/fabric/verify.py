"""`preflight verify`, as the leader runs it: the tests of each node, and then the fabric's."""

import time

from preflight.fabric.dispatch import Dispatcher
from preflight.fabric.rounds import run_fabric_test
from preflight.fabric.startup import FabricRequest
from preflight.model.settings import Settings
from preflight.model.units import format_count
from preflight.model.verification import NodeResult, Verification
from preflight.policy.allocation import compare_nodes, decide_allocation, min_loss_for


def verify_allocation(
    dispatcher: Dispatcher, request: FabricRequest, settings: Settings
) -> Verification:
    """Test the nodes and the links between them, and return whether they are fit for the job."""
    header = dispatcher.record.header
    dispatcher.prepare((), header.bytes, request.timeout)  # which names the leader's successors
    runs = [run_node_tests(dispatcher, 1, request.timeout, settings.bench_timeout)]
    comparison = compare_nodes(runs, settings.min_loss_pct)
    if suspects := comparison.suspects:
        # All nodes wait anyway, and a lucky run of one must not set the standard twice.
        dispatcher.progress(f"{suspects} may be slow or faulty, so all nodes run again")
        runs.append(run_node_tests(dispatcher, 2, request.timeout, settings.bench_timeout))
        comparison = compare_nodes(runs, settings.min_loss_pct)
    min_loss_pct = min_loss_for(header.backend, settings.min_loss_pct)
    return decide_allocation(comparison, *run_fabric_test(dispatcher, request, min_loss_pct))


def run_node_tests(
    dispatcher: Dispatcher, run: int, timeout: float, bench_timeout: float
) -> dict[str, NodeResult]:
    """Have every node that still answers test itself, and return the results.

    Nodes are asked again until they finish, so that a dead one costs only one `timeout`.
    """
    start, limit = time.monotonic(), bench_timeout + 2 * timeout  # the checks take time too
    results: dict[str, NodeResult] = {}
    while waiting := [node for node in dispatcher.listening if node not in results]:
        if time.monotonic() - start > limit:
            reason = f"its tests hung for over {limit:g} s; read its kernel log"
            for node in waiting:
                dispatcher.drop(node, reason, is_fault=True)
        else:
            results |= dispatcher.test_nodes(waiting, run, timeout)
    nodes, seconds = format_count(len(results), "node"), time.monotonic() - start
    dispatcher.progress(f"checks and benchmarks: {nodes} ({seconds:.1f} s)")
    return results
