"""Tests the ranking of a slow job's nodes, on simulated reports."""

import math
import random
from dataclasses import replace
from statistics import NormalDist

import pytest

from preflight.analysis.slow_job.diagnosis import shared_switch
from preflight.analysis.slow_job.evidence import CheckReport, HookEvent, JobNode, split_into_runs
from preflight.model.problems import STRAGGLER_CHECK, Problem
from preflight.model.report import Finding, Inventory, PortTelemetry, Telemetry
from preflight.policy.problems import not_reporting_problem
from preflight.simulate.fabric import leaf_switches, node_names
from preflight.simulate.job_telemetry import SPAN, simulate_job
from tests.support.messages import mentions
from tests.support.reports import finding
from tests.support.slow_jobs import diagnose_nodes

SLOW_ONCE = Problem(code="slow", check=STRAGGLER_CHECK, severity="degraded", message="slow once")


def node(name, before=None, *during, problems=()):
    """Return a node. Each report is given as the fields in which it differs from a quiet one."""
    reports = [
        CheckReport(600 * index, "boot")._replace(**fields)
        for index, fields in enumerate([before or {}, *(during or [{}])])
    ]
    return JobNode(name, reports[0], reports[1:], problems)


def with_finding(status, check):
    return {"problems": [Finding(**finding(status, check))]}


def with_counters(parts, **columns):
    figures = {"names": ["part"]} | {name: [count] for name, count in columns.items()}
    return {"telemetry": Telemetry(**{parts: figures})}


def similar_nodes(count, *reports):
    return [node(f"q{number}", *reports) for number in range(count)]


def test_new_problems_rank_above_old_ones():
    rocm = [{"inventory": Inventory(software={"rocm": version})} for version in "67"]
    nodes = [
        node("rebooted", {}, {"boot_id": "another", "booted_at": 300}),
        node("failed", {}, with_finding("fail", "rdma.link")),
        node("throttles", {}, with_finding("warn", "gpu.throttling")),
        node("flapped", with_counters("ports", flaps=4), with_counters("ports", flaps=5)),
        node("upgraded", *rocm),
        node("blocked", with_finding("fail", "pcie.width"), with_finding("fail", "pcie.width")),
        node("straggler", problems=[SLOW_ONCE]),
        node("was_hot", {}, with_finding("warn", "gpu.temperature"), {}),
        node(
            "untuned", with_finding("warn", "host.governor"), with_finding("warn", "host.governor")
        ),
    ]
    harmless = [
        node("booted_for_it", {}, {"boot_id": "another", "booted_at": -5}),
        node("repaired", with_finding("fail", "rdma.link"), {}),
        node("blind", {}, with_finding("unknown", "gpu.ecc")),
    ]
    result = diagnose_nodes([*harmless, *reversed(nodes)])
    assert [item.node for item in result.suspects] == [item.name for item in nodes]
    assert [item.excluded for item in result.suspects] == [True] * 7 + [False] * 2
    assert any(mentions(item, "blind", "gpu.ecc") for item in result.basis.unseen)


@pytest.mark.parametrize(
    ("before", "stands_out"), [({}, True), (with_finding("warn", "gpu.ecc"), False)]
)
def test_a_problem_that_most_nodes_share_excludes_none(before, stands_out):
    result = diagnose_nodes(
        [*similar_nodes(3, before, with_finding("warn", "gpu.ecc")), node("well")]
    )
    assert (result.suspects, result.exclude, result.stands_out) == ([], "", stands_out)
    assert [(item.check, item.nodes) for item in result.shared] == [("gpu.ecc", "q[0-2]")]


@pytest.mark.parametrize(
    ("others", "before", "after", "exclude"),
    [
        (5, 0, 5000, "odd"),
        (5, 10**9, 10**9 + 5, ""),  # a large total from before the job
        (5, 10**9, 5000, "odd"),  # the counter was reset
        (3000, 0, 5000, ""),  # a crowded fabric
        (0, 0, 50, ""),  # under the floor
    ],
)
def test_retransmit_rates_are_compared_with_the_other_nodes(others, before, after, exclude):
    odd = node(
        "odd", with_counters("ports", timeouts=before), with_counters("ports", timeouts=after)
    )
    rest = similar_nodes(
        3, with_counters("ports", timeouts=0), with_counters("ports", timeouts=others)
    )
    assert diagnose_nodes([odd, *rest]).exclude == exclude


def test_a_long_job_does_not_dilute_a_new_flood_of_errors():
    recent = [with_counters("gpus", ecc_errors=90 * n) | {"time": 10**6 + 60 * n} for n in range(5)]
    (suspect,) = diagnose_nodes(
        [node("odd", with_counters("gpus", ecc_errors=0), *recent)]
    ).suspects
    assert mentions(suspect.signs[0].message, "part", "ECC", 360, "4 min")


def test_errors_are_not_counted_from_a_report_long_before_the_job():
    old = with_counters("ports", flaps=0) | {"time": -9000}
    assert not diagnose_nodes([node("n1", old, *[with_counters("ports", flaps=3)] * 2)]).stands_out


def test_a_node_that_stopped_reporting_is_found_during_and_after_the_job():
    silent = node("gone", problems=[not_reporting_problem(900, 0, 300)])
    nodes = [silent, *similar_nodes(2, {}, {}, {}, {})]
    assert diagnose_nodes(nodes).exclude == "gone"
    assert diagnose_nodes(nodes, SPAN._replace(end=1800)).exclude == "gone"
    assert diagnose_nodes(nodes, SPAN._replace(end=9000)).exclude == ""  # the rest were pruned
    never = replace(silent, before=None, during=[])
    assert mentions(diagnose_nodes([never]).summary, "no report")


def test_a_low_clock_is_blamed_and_the_peers_that_wait_at_low_power_are_not():
    result = diagnose_nodes(simulate_job(random.Random(1), 8, 15, clock_loss=0.3))
    (suspect,) = result.suspects
    assert (suspect.node, result.exclude) == ("n001", "n001")
    assert [sign.check for sign in suspect.signs] == ["gpu.clock", "gpu.power"]


@pytest.mark.slow
def test_noisy_healthy_jobs_seldom_blame_a_node():
    rng = random.Random(2)
    jobs = (simulate_job(rng, size, 5) for size in (1, 2, 4, 8, 32) * 20)
    assert sum(diagnose_nodes(nodes).stands_out for nodes in jobs) <= 3


def test_the_long_tail_of_low_error_rates_is_not_blamed_in_a_large_job():
    def job_node(number):
        rate = math.exp(NormalDist(-0.5, 1.2).inv_cdf((number + 0.5) / 1000))
        ports = (PortTelemetry(names=["ionic_0"], timeouts=[round(rate * t)]) for t in (0, 60))
        reports = [
            CheckReport(t, "boot", telemetry=Telemetry(ports=p))
            for t, p in zip((0, 3600), ports, strict=True)
        ]
        return JobNode(f"n{number}", reports[0], reports[1:])

    assert diagnose_nodes([job_node(number) for number in range(1000)]).exclude == ""


@pytest.mark.parametrize(
    ("suspects", "per_leaf", "is_shared"),
    [
        ((0, 1, 2, 3, 4), 16, True),
        ((0, 1), 16, False),
        ((0, 16, 32), 16, False),
        ((0, 1, 2), 64, False),
    ],
)
def test_a_switch_is_named_only_beyond_chance(suspects, per_leaf, is_shared):
    names = node_names(64)
    switches = leaf_switches(names, per_leaf)
    result = shared_switch([names[index] for index in suspects], names, switches)
    assert (result and result.name) == (switches["n001"][0] if is_shared else None)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ("a+0 b+1", [("ab", None)]),
        ("a+0 b!1 c+2 a-3 b-3 c-3 d+9 a+10 c+10", [("abc", 3), ("acd", None)]),  # refused
        ("a+0 b+0 c+0 a-50 c-50 d+200 a+200", [("abc", 50), ("ad", None)]),  # b crashed
        ("a+0 b+0 c+0 c-50", [("abc", None)]),  # it gave one node up
        ("a+0 b+900000", [("a", None), ("b", None)]),  # the id came round again, with no epilog
        ("a-5", []),
    ],
)
def test_runs_under_one_id_are_told_apart(events, expected):
    kinds = {"+": "start", "-": "end", "!": "refused"}
    runs = split_into_runs(
        HookEvent(int(word[2:]), word[0], kinds[word[1]], 0) for word in events.split()
    )
    assert [("".join(sorted(run.starts)), run.end) for run in runs] == expected
