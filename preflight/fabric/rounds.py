"""The fabric test, as the leader runs it: rounds of all-reduces in pairs, then the baseline."""

import time
from collections.abc import Mapping
from statistics import median

from preflight.analysis.fabric.attribution import attribute_faults
from preflight.analysis.fabric.planner import plan_next_round
from preflight.fabric.baseline import measure_baseline
from preflight.fabric.dispatch import Dispatcher
from preflight.fabric.startup import FabricRequest
from preflight.model.fabric import FabricRun, FabricVerdict, PairTest
from preflight.model.hostlist import natural_sort_key
from preflight.model.units import format_count, format_number


def run_fabric_test(
    dispatcher: Dispatcher, request: FabricRequest, min_loss_pct: float
) -> tuple[FabricRun, FabricVerdict]:
    """Run the rounds and the baseline, and return what they measured and what that shows."""
    record = dispatcher.record
    ready = dispatcher.prepare(dispatcher.hellos, record.header.bytes, request.timeout)
    record.add_results(ready)
    while pairs := plan_next_round(run := record.to_run(), request.rounds, min_loss_pct):
        _run_round(dispatcher, run.rounds + 1, pairs, request.timeout)
    verdict = attribute_faults(run, min_loss_pct)
    # Nodes behind a slow switch take part, since a job may have no others to move to.
    left_out = {*verdict.untested, *(p.node for p in (*verdict.culprits, *verdict.inconclusive))}
    if names := sorted(set(run.nodes) - left_out, key=natural_sort_key):
        baseline = measure_baseline(dispatcher, {n: ready[n] for n in names}, request.timeout)
        run = record.to_run().with_changes(baseline=baseline)
        verdict = attribute_faults(run, min_loss_pct)
    dispatcher.channel.check_still_leader()  # or two nodes would print a result
    return run, verdict.with_changes(notes=[*record.membership.notes, *verdict.notes])


def _run_round(
    dispatcher: Dispatcher, number: int, pairs: Mapping[str, list[tuple[str, str]]], timeout: float
) -> None:
    """Test the pairs of one round, which are given by rail."""
    start = time.monotonic()
    record = dispatcher.record
    # With gloo the CPUs move the data, so rails run one at a time and do not compete for them.
    batches = [[rail] for rail in pairs] if record.header.backend == "gloo" else [[*pairs]]
    tests = []
    for rails in batches:
        planned = [(rail, pair) for rail in rails for pair in pairs[rail]]
        planned = [(rail, pair) for rail, pair in planned if all(map(record.is_present, pair))]
        groups = [[(node, rail) for node in pair] for rail, pair in planned]
        results = dispatcher.measure(
            groups, "allreduce", record.header.bytes, timeout, f"in round {number}"
        )
        record.add_results(results)
        for rail, pair in planned:
            ends = {node: results.get(node, {}).get(rail) for node in pair}
            if test := record.add_test(number, rail, ends):
                tests.append((rail, test))
    seconds = time.monotonic() - start
    dispatcher.progress(f"round {number}: {_summarise_round(tests)} ({seconds:.1f} s)")


def _summarise_round(tests: list[tuple[str, PairTest]]) -> str:
    parts = [format_count(len(tests), "test")]
    if passed := [(rail, test) for rail, test in tests if test.outcome == "ok"]:
        rail, slowest = min(passed, key=lambda rail_test: rail_test[1].gbs)
        parts.append(f"median {format_number(median(test.gbs for _, test in passed), 3)} GB/s")
        pair = f"{slowest.first} with {slowest.second}"
        parts.append(f"slowest {format_number(slowest.gbs, 3)} ({pair}, {rail})")
    if len(passed) < len(tests):
        parts.append(f"{len(tests) - len(passed)} failed")
    return ", ".join(parts)
