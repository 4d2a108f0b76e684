"""Admission, and how benchmark results change it."""

import random

import pytest

from preflight_server.features.admission import decide_admission
from tests.support.draining import DrainingCluster
from tests.support.messages import numbers
from tests.support.reports import busbw, finding

PEERS = {"n001": 318.0, "n002": 317.2, "n003": 319.1, "n004": 318.4}


def measure(server, values, inventory=None, **fields):
    for name, value in values.items():
        receipt = server.post(name, measurements=[busbw(value, **fields)], inventory=inventory)
    return receipt


def test_one_blocked_node_refuses_the_set(server):
    for name, status in {"n006": "pass", "n007": "fail", "n008": "warn"}.items():
        server.post(name, findings=[finding(status)])
    answer = server.get("admission", nodes="n[006-008]")
    assert (answer["admit"], answer["exclude"]) == (False, "n007")
    assert answer["nodes"]["n007"]["reasons"] == ["rdma.link ionic_3: fail"]
    assert server.get("admission", nodes="n006,n008")["admit"]
    assert server.operator.post("/api/v1/admission", json={"nodes": "n[006-008]"}).json() == answer


def test_a_node_never_seen_is_unknown_and_refused_unless_asked(server):
    decision = server.get("admission", nodes="ghost")["nodes"]["ghost"]
    assert (decision["state"], decision["admit"]) == ("unknown", False)
    assert server.get("admission", nodes="ghost", unknown="admit")["admit"]


@pytest.mark.usefixtures("db")
def test_a_name_that_slurm_lacks_is_refused_but_not_in_the_list_for_sbatch(tmp_path):
    with DrainingCluster(tmp_path) as site:
        site.post("n002", "fail")
        names = ["n001", "n002", "n02"]
        assert decide_admission(site.fleet, names, False).exclude == "n[02,002]"
        site.wait()  # until Slurm has been read
        answer = decide_admission(site.fleet, names, False)
        assert (answer.exclude, answer.admitted) == ("n002", ["n001"])
        assert not decide_admission(site.fleet, ["n001", "n02"], False).admit


@pytest.mark.parametrize("nodes", ["", "n[1-", "n[1-999999999]"])
def test_a_bad_host_list_is_refused(server, nodes):
    answer = server.operator.get("/api/v1/admission", params={"nodes": nodes})
    assert (answer.status_code, answer.json()["detail"][:7]) == (422, "nodes: ")


def test_slow_once_is_degraded_twice_is_blocked_and_a_good_run_clears(server):
    measure(server, PEERS)
    once = measure(server, {"n005": 280})
    assert (once["state"], once["admit"], once["retest"]) == ("degraded", True, True)
    twice = measure(server, {"n005": 280})
    assert (twice["state"], twice["retest"]) == ("blocked", False)
    (reason,) = twice["reasons"]
    assert (reason.startswith("allreduce.busbw"), numbers(reason)) == (True, [12, 4, 280, 318.2])
    assert server.get("admission", nodes="n[001-005]")["exclude"] == "n005"
    (straggler,) = server.get("stragglers")["stragglers"]
    assert (straggler["node"], straggler["loss_pct"]) == ("n005", 12.0)

    assert server.post("n005", findings=[finding("pass")])["state"] == "blocked"
    assert measure(server, {"n005": 318})["state"] == "healthy"


def test_a_straggler_that_reported_before_its_peers_is_found(server):
    measure(server, {"n005": 280} | PEERS)
    assert server.state("n005") == "degraded"


def test_one_report_cannot_confirm_itself(server):
    measure(server, PEERS)
    assert server.post("n005", measurements=[busbw(280), busbw(280)])["state"] == "degraded"


def test_a_late_run_neither_confirms_nor_clears(server):
    measure(server, PEERS)
    for seq, value in [(9, 280), (8, 280), (7, 318)]:
        receipt = server.post("n005", measurements=[busbw(value)], boot_id="a", seq=seq)
        assert receipt["state"] == "degraded"


@pytest.mark.parametrize(
    "difference",
    [
        {"backend": "gloo"},
        {"params": {"bytes": 2**30, "ranks": 4}},
        {"inventory": {"gpus": [{"pci": "0000:05:00.0", "device_id": "740f"}]}},
    ],
)
def test_only_the_same_hardware_and_workload_are_compared(server, difference):
    measure(server, PEERS)
    assert measure(server, {"n005": 30}, **difference)["state"] == "healthy"


def test_a_small_loss_in_an_even_fleet_is_harmless(server):
    assert measure(server, PEERS | {"n005": 308})["state"] == "healthy"


@pytest.mark.slow
def test_a_noisy_fleet_gets_a_wider_margin(server):
    generator = random.Random(1)
    measure(server, {f"n{index}": generator.gauss(300, 12) for index in range(40)})
    assert server.get("stragglers")["stragglers"] == []
    assert measure(server, {"slow": 200})["state"] == "degraded"


@pytest.mark.parametrize(("busbw", "state"), [(305, "healthy"), (100, "degraded")])
def test_two_nodes_are_enough_to_show_only_a_large_loss(server, busbw, state):
    assert measure(server, {"a": 318, "b": busbw})["state"] == state


def test_for_times_lower_is_better(server):
    measure(server, PEERS | {"quick": 200, "slow": 400}, better="lower")
    assert [found["node"] for found in server.get("stragglers")["stragglers"]] == ["slow"]


def test_only_a_forced_release_forgets_failures_and_slow_runs(server):
    measure(server, PEERS | {"n005": 100})
    server.post("n005", measurements=[busbw(100)], findings=[finding("fail", event="e1")])
    for force, state in [(False, "blocked"), (True, "healthy")]:
        server.operator.post("/api/v1/nodes/n005/release", json={"force": force})
        assert server.post("n005", findings=[finding("pass")])["state"] == state
    assert server.operator.post("/api/v1/nodes/ghost/release").status_code == 404
