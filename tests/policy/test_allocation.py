"""The rules by which `preflight verify` excludes a node, on made-up results."""

import pytest

from preflight.analysis.fabric.attribution import attribute_faults
from preflight.model.fabric import FabricRun
from preflight.model.report import UNFINISHED
from preflight.model.verification import NodeResult
from preflight.policy.allocation import compare_nodes, decide_allocation
from tests.support.fabric_runs import run_json
from tests.support.reports import busbw, finding

NODES = ["n1", "n2", "n3", "n4"]
GPUS = [{"pci": f"0000:0{slot}:00.0", "model": "MI300X"} for slot in range(8)]
HANG = finding("unknown", "bench.gemm", "node", code=UNFINISHED)


def results(nodes=NODES, **changes):
    """Return one run of healthy nodes. Each keyword gives one node's other fields."""
    usual = {"passed": ["bench.allreduce", "bench.gemm"], "measurements": [busbw(300)]}
    usual |= {"cpus": 96, "gpus": 8, "inventory": {"gpus": GPUS}}
    return {node: NodeResult(**usual | changes.get(node, {})) for node in nodes}


def speed(value, **fields):
    return {"measurements": [busbw(value, **fields)]}


def decide(*runs, nodes="n[1-4]", **fabric):
    run = FabricRun.model_validate(run_json(nodes, **fabric))
    return decide_allocation(compare_nodes(runs, 6), run, attribute_faults(run, 6))


def problems(verification):
    """Return the node, code and severity of each problem. The allocation's own have no node."""
    own = {(node.name, p.code, p.severity) for node in verification.nodes for p in node.problems}
    return own | {(None, problem.code, problem.severity) for problem in verification.problems}


def test_healthy_nodes_are_fit_after_one_run_whatever_needs_root():
    run = results(n2={"not_run": {"pcie.acs": "denied"}})
    verification = decide(run)
    assert (verification.fit, verification.exclude, problems(verification)) == (True, "", set())
    assert [list(node.not_run) for node in verification.nodes] == [[], ["pcie.acs"], [], []]
    assert compare_nodes([run], 6).suspects == ""


@pytest.mark.parametrize(
    ("found", "code", "state"),
    [
        (finding("fail"), "condition", "blocked"),
        (finding("warn"), "warning", "degraded"),
        (finding("unknown", "bench.hbm", code="inconclusive"), "unreadable", "unknown"),
        (finding("fail", "gpu.ecc", event="1"), "event", "degraded"),  # the GEMM has passed since
        (finding("fail", "kernel.nic", event="1"), "event", "blocked"),  # no NIC test has
        (finding("fail", "bench.gemm", event="1"), "event", "blocked"),
    ],
)
def test_only_a_failure_that_no_test_has_cleared_excludes_a_node(found, code, state):
    verification = decide(results(n2={"findings": [found]}))
    assert problems(verification) == {("n2", code, state)}
    assert verification.fit == (state != "blocked")
    assert verification.exclude == ("n2" if state == "blocked" else "")
    assert verification.unknown == ("n2" if state == "unknown" else "")


def test_a_problem_has_the_action_of_its_finding():
    verification = decide(results(n2={"findings": [finding("fail", action="reboot")]}))
    assert [p.action for node in verification.nodes for p in node.problems] == ["reboot"]


def test_a_check_that_fails_on_every_node_stops_the_job_but_excludes_none():
    failing = {node: {"findings": [finding("fail")]} for node in NODES}
    verification = decide(results(**failing))
    assert (verification.fit, problems(verification)) == (False, {(None, "condition", "blocked")})
    assert decide(results(**failing | {"n4": {}})).exclude == "n[1-3]"


def test_a_failure_in_the_first_run_outlasts_a_clean_second():
    wrong = finding("fail", "bench.checksum", event="1")
    assert decide(results(n2={"findings": [wrong]}), results()).exclude == "n2"


def test_with_nothing_measured_it_is_not_fit_and_no_node_is_at_fault():
    verification = decide(results(**{node: {"passed": [], "measurements": []} for node in NODES}))
    assert (verification.fit, verification.has_fault, verification.exclude) == (False, False, "")


def test_a_slow_node_is_excluded_only_if_a_second_run_agrees():
    slow = results(n3=speed(200))
    assert (compare_nodes([slow], 6).suspects, decide(slow).fit) == ("n3", True)
    assert problems(decide(slow, slow)) == {("n3", "slow", "blocked")}
    assert problems(decide(slow, results())) == set()
    assert decide(slow, results(n3={"measurements": []})).fit
    assert decide(slow, results(n1=speed(200))).fit


@pytest.mark.parametrize(("gbs", "exclude"), [(2, ""), (1.5, "n3")])
def test_cpus_may_differ_by_a_third_but_not_by_half(gbs, exclude):
    run = results(**{node: speed(gbs if node == "n3" else 3, backend="gloo") for node in NODES})
    assert decide(run, run).exclude == exclude


@pytest.mark.parametrize(
    ("limit", "exclude"), [({"cpus": 16}, "n3"), ({"gpus": 4}, "n3"), ({"cpus": 4}, "")]
)
def test_the_jobs_limits_excuse_a_slow_node_or_link_and_only_too_few_cpus_a_gpu(limit, exclude):
    run = results(n3=speed(200) | limit)
    assert compare_nodes([run], 6).suspects == ""
    assert problems(decide(run, run, slow=["n3"])) == {
        ("n3", "slow", "degraded"),
        ("n3", "fabric", "degraded"),
    }
    gemms = {node: speed(600, metric="gemm.bf16") for node in NODES}
    run = results(**gemms | {"n3": speed(400, metric="gemm.bf16") | limit})
    assert decide(run, run).exclude == exclude


@pytest.mark.parametrize(("others", "exclude"), [(300, ""), (306, "n1")])
def test_a_missed_floor_excludes_a_node_unless_most_miss_it(others, exclude):
    work = {"engine": "rccl-tests", "backend": "rccl", "params": {"bytes": 2**33, "ranks": 8}}
    speeds = dict.fromkeys(NODES, others) | {"n1": 300}
    run = results(**{n: speed(speeds[n], **work) for n in NODES})
    verification = decide(run, run)
    assert verification.exclude == exclude
    assert {code for _, code, _ in problems(verification)} == {"under-floor"}


def checksums(seed, odd=None):
    """Return a run with two computations on each node. The first differs on the `odd` node."""
    values = {node: {"fp8": "b" if node == odd else "a", "bf16": "c"} for node in NODES}
    return results(
        **{
            node: {"checksums": [{"computation": f"{c} {seed}", "value": v} for c, v in by.items()]}
            for node, by in values.items()
        }
    )


def test_a_checksum_that_is_outvoted_twice_excludes_its_node_even_if_the_seed_changed():
    first = checksums(1, odd="n2")
    assert compare_nodes([first], 6).suspects == "n2"
    assert problems(decide(first, checksums(2, odd="n2"))) == {("n2", "checksum", "blocked")}
    assert problems(decide(first, checksums(2))) == {("n2", "checksum", "degraded")}


def test_a_benchmark_that_hangs_twice_excludes_its_node_unless_it_hangs_on_most():
    hung = {"findings": [HANG], "passed": ["bench.allreduce"]}
    one, most = results(n1=hung), results(n1=hung, n2=hung, n3=hung)
    assert compare_nodes([one], 6).suspects == "n1"
    assert problems(decide(one, one)) == {("n1", "unfinished", "blocked")}
    assert problems(decide(one, results())) == set()
    assert (decide(most, most).exclude, decide(most, most).unknown) == ("", "n[1-3]")


@pytest.mark.parametrize(
    ("absent", "cause", "fit", "exclude"),
    [
        (["n4"], {"is_fault": True}, False, "n4"),
        (["n4"], {"is_fallback": True, "rail": "ib0"}, False, "n4"),
        (["n4"], {}, True, ""),
        (NODES, {"is_fallback": True, "rail": "ib0"}, False, ""),
    ],
)
def test_an_untested_node_is_excluded_only_for_a_fault_of_its_own(absent, cause, fit, exclude):
    absences = [{"node": node, "reason": "gone"} | cause for node in absent]
    verification = decide(results(), absences=absences)
    assert (verification.fit, verification.has_fault) == (fit, not fit)
    assert verification.exclude == exclude


@pytest.mark.parametrize(("nodes", "state"), [("n[1-4]", "degraded"), ("n[1-8]", "blocked")])
def test_a_slow_rail_excludes_its_node_once_enough_partners_have_shown_it(nodes, state):
    assert problems(decide(results(), nodes=nodes, slow=["n2:ib1"])) == {("n2", "fabric", state)}


def test_a_slow_uplink_excludes_the_nodes_behind_it():
    switches = {f"n{number}": [f"leaf{(number - 1) // 3}", "spine"] for number in range(1, 10)}

    def crossing(first, second):
        return 0.5 if ("leaf0" in switches[first]) != ("leaf0" in switches[second]) else 1

    verification = decide(results(switches), nodes="n[1-9]", switches=switches, speed=crossing)
    assert verification.exclude == "n[1-3]"


def test_the_whole_fabric_refuses_a_job_if_it_fails_and_warns_if_it_is_slow():
    slow = decide(results(), slow=[f"{node}:ib1" for node in NODES])
    assert (slow.fit, problems(slow)) == (True, {(None, "fabric", "degraded")})
    failed = decide(results(), baseline={"nodes": 4, "ranks": 32, "bytes": 2**30, "gbs": None})
    assert (failed.fit, problems(failed)) == (False, {(None, "fabric", "blocked")})
