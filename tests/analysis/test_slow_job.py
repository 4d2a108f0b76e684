"""Ranking a job's nodes, on made-up figures."""

import math
import random
from dataclasses import replace
from statistics import NormalDist

import pytest

from preflight.analysis.slow_job.diagnosis import shared_switch
from preflight.analysis.slow_job.evidence import Look, Told, Watched, runs_of
from preflight.model.problems import STRAGGLER, Problem
from preflight.model.report import Finding, Inventory, PortFigures, Telemetry
from preflight.policy.problems import silence_problem
from preflight.simulate.fabric import leaves_of, node_names
from preflight.simulate.jobs import SPAN, Noise, made_up_job
from tests.support.messages import mentions
from tests.support.reports import finding
from tests.support.slow_jobs import diagnosis

SLOW_ONCE = Problem(code="slow", check=STRAGGLER, severity="degraded", message="slow once")


def node(name, before=None, *during, problems=()):
    """Each look is given as the fields in which it differs from a quiet one."""
    looks = [
        Look(600 * place, "boot")._replace(**fields)
        for place, fields in enumerate([before or {}, *(during or [{}])])
    ]
    return Watched(name, looks[0], looks[1:], problems)


def seen(status, check):
    return {"problems": [Finding(**finding(status, check))]}


def counts(parts, **columns):
    figures = {"names": ["part"]} | {name: [count] for name, count in columns.items()}
    return {"telemetry": Telemetry(**{parts: figures})}


def quiet(count, *looks):
    return [node(f"q{number}", *looks) for number in range(count)]


def test_what_changed_ranks_above_what_was_already_so():
    rocm = [{"inventory": Inventory(software={"rocm": version})} for version in "67"]
    nodes = [
        node("rebooted", {}, {"boot_id": "another", "booted_at": 300}),
        node("failed", {}, seen("fail", "rdma.link")),
        node("throttles", {}, seen("warn", "gpu.throttling")),
        node("flapped", counts("ports", flaps=4), counts("ports", flaps=5)),
        node("upgraded", *rocm),
        node("blocked", seen("fail", "pcie.width"), seen("fail", "pcie.width")),
        node("straggler", problems=[SLOW_ONCE]),
        node("was_hot", {}, seen("warn", "gpu.temperature"), {}),
        node("untuned", seen("warn", "host.governor"), seen("warn", "host.governor")),
    ]
    harmless = [
        node("booted_for_it", {}, {"boot_id": "another", "booted_at": -5}),
        node("mended", seen("fail", "rdma.link"), {}),
        node("blind", {}, seen("unknown", "gpu.ecc")),
    ]
    found = diagnosis([*harmless, *reversed(nodes)])
    assert [each.node for each in found.suspects] == [each.name for each in nodes]
    assert [each.excluded for each in found.suspects] == [True] * 7 + [False] * 2
    assert any(mentions(each, "blind", "gpu.ecc") for each in found.basis.unseen)


@pytest.mark.parametrize(("before", "stands_out"), [({}, True), (seen("warn", "gpu.ecc"), False)])
def test_what_most_nodes_share_singles_none_out(before, stands_out):
    found = diagnosis([*quiet(3, before, seen("warn", "gpu.ecc")), node("well")])
    assert (found.suspects, found.exclude, found.stands_out) == ([], "", stands_out)
    assert [(each.check, each.nodes) for each in found.shared] == [("gpu.ecc", "q[0-2]")]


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
def test_retransmits_count_by_their_rate_beside_the_others(others, before, after, exclude):
    odd = node("odd", counts("ports", timeouts=before), counts("ports", timeouts=after))
    rest = quiet(3, counts("ports", timeouts=0), counts("ports", timeouts=others))
    assert diagnosis([odd, *rest]).exclude == exclude


def test_a_long_job_does_not_dilute_a_new_flood_of_errors():
    recent = [counts("gpus", ecc_errors=90 * n) | {"time": 10**6 + 60 * n} for n in range(5)]
    (suspect,) = diagnosis([node("odd", counts("gpus", ecc_errors=0), *recent)]).suspects
    assert mentions(suspect.signs[0].message, "part", "ECC", 360, "4 min")


def test_errors_are_not_counted_from_a_report_long_before_the_job():
    old = counts("ports", flaps=0) | {"time": -9000}
    assert not diagnosis([node("n1", old, *[counts("ports", flaps=3)] * 2)]).stands_out


def test_silence_is_by_state_while_the_job_runs_and_by_the_others_reports_after_it():
    silent = node("gone", problems=[silence_problem(900, 0, 300)])
    nodes = [silent, *quiet(2, {}, {}, {}, {})]
    assert diagnosis(nodes).exclude == "gone"
    assert diagnosis(nodes, SPAN._replace(end=1800)).exclude == "gone"
    assert diagnosis(nodes, SPAN._replace(end=9000)).exclude == ""  # the rest were pruned
    never = replace(silent, before=None, during=[])
    assert mentions(diagnosis([never]).summary, "no report")


def test_a_low_clock_is_blamed_and_the_peers_that_wait_at_low_power_are_not():
    found = diagnosis(made_up_job(random.Random(1), 8, 15, Noise(), clock_loss=0.3))
    (suspect,) = found.suspects
    assert (suspect.node, found.exclude) == ("n001", "n001")
    assert [sign.check for sign in suspect.signs] == ["gpu.clock", "gpu.power"]


@pytest.mark.slow
def test_noisy_healthy_jobs_seldom_blame_a_node():
    luck = random.Random(2)
    jobs = (made_up_job(luck, size, 5, Noise()) for size in (1, 2, 4, 8, 32) * 20)
    assert sum(diagnosis(nodes).stands_out for nodes in jobs) <= 3


def test_the_long_tail_of_low_error_rates_is_not_blamed_in_a_large_job():
    def watched(number):
        rate = math.exp(NormalDist(-0.5, 1.2).inv_cdf((number + 0.5) / 1000))
        ports = (PortFigures(names=["ionic_0"], timeouts=[round(rate * t)]) for t in (0, 60))
        looks = [
            Look(t, "boot", telemetry=Telemetry(ports=p))
            for t, p in zip((0, 3600), ports, strict=True)
        ]
        return Watched(f"n{number}", looks[0], looks[1:])

    assert diagnosis([watched(number) for number in range(1000)]).exclude == ""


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
    switches = leaves_of(names, per_leaf)
    found = shared_switch([names[place] for place in suspects], names, switches)
    assert (found and found.name) == (switches["n001"][0] if is_shared else None)


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        ("a+0 b+1", [("ab", None)]),
        ("a+0 b!1 c+2 a-3 b-3 c-3 d+9 a+10 c+10", [("abc", 3), ("acd", None)]),  # refused
        ("a+0 b+0 c+0 a-50 c-50 d+200 a+200", [("abc", 50), ("ad", None)]),  # b crashed
        ("a+0 b+0 c+0 c-50", [("abc", None)]),  # it gave one node up
        ("a+0 b+900000", [("a", None), ("b", None)]),  # the id came round again, with no epilog
        ("a-5", []),
    ],
)
def test_runs_under_one_id_are_told_apart(story, expected):
    kinds = {"+": "start", "-": "end", "!": "refused"}
    runs = runs_of(Told(int(word[2:]), word[0], kinds[word[1]], 0) for word in story.split())
    assert [("".join(sorted(run.starts)), run.end) for run in runs] == expected
