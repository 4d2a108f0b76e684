"""Checksums, drift and stragglers, through the server's routes."""

import json

import pytest

from preflight_server.ingest.reports import ingest_report
from preflight_server.store import nodes
from tests.support.processes import preflight, wait_for
from tests.support.reports import busbw, finding, report

GPUS = [f"0000:0{bus}:00.0" for bus in range(8)]


def inventory(gpus=8, mtu=9000, **software):
    return {
        "gpus": [{"pci": address, "model": "MI300X"} for address in GPUS[:gpus]],
        "nics": [{"name": "ionic_0", "mtu": mtu}],
        "software": {"amdgpu": "6.12"} | software,
    }


def compute(server, name, odd=None, **software):
    values = ["good"] * 7 + [odd or "good"]
    checksums = [
        {"component": gpu, "computation": "gemm", "value": value}
        for gpu, value in zip(GPUS, values, strict=True)
    ]
    server.post(name, checksums=checksums, inventory=inventory(**software))
    return server.get(f"nodes/{name}")


@pytest.mark.slow
def test_a_gpu_whose_checksum_differs_from_its_peers_is_retested_and_blocked(server):
    for name in ("n1", "n2", "n3"):
        compute(server, name)
    once = compute(server, "n4", odd="bad")
    assert (once["state"], once["retest"]) == ("degraded", True)
    twice = compute(server, "n4", odd="worse")
    assert twice["state"] == "blocked"
    problems = server.get("nodes/n4")["problems"]
    assert [(entry["code"], entry["component"]) for entry in problems] == [("checksum", GPUS[7])]
    assert compute(server, "n4")["state"] == "healthy"


def test_other_software_or_a_result_that_two_nodes_share_is_not_corruption(server):
    for name in ("n1", "n2", "n3"):
        compute(server, name)
    compute(server, "upgraded", odd="new", rocm="7.0")
    compute(server, "a", odd="shared")
    compute(server, "b", odd="shared")
    assert {node["state"] for node in server.get("nodes")["nodes"]} == {"healthy"}


def test_an_imported_log_is_history_and_changes_no_state(server):
    server.post(findings=[finding("pass")])
    old = {"findings": [finding("fail", event="e")], "measurements": [busbw(1)], "imported": True}
    assert server.post(**old)["state"] == "healthy"
    assert server.post("other", **old)["state"] == "unknown"
    assert len(server.get("nodes/n001/history")["history"]) == 2
    assert server.get("stragglers")["comparisons"] == []


def test_the_server_analyses_a_report_in_the_background(server):
    for name, value in {"n1": 300, "n2": 301, "n3": 299, "n4": 200}.items():
        ingest_report(server.fleet, report(name, measurements=[busbw(value)]))
    wait_for(lambda: server.state("n4") == "degraded", "the analysis")


@pytest.mark.slow
def test_drift_is_folded_into_host_ranges_within_each_kind_of_node(server):
    for index in range(1, 8):
        server.post(f"n{index}", inventory=inventory(amdgpu="6.14" if index > 5 else "6.12"))
    server.post("n8", inventory=inventory(gpus=7, mtu=1500))
    server.post("login", inventory={"software": {"kernel": "5.4"}})
    env = {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("reader")}
    drift = json.loads(preflight("drift", "--json", env=env).stdout)["drift"]
    assert [(d["subject"], d["expected"], d["found"], d["nodes"]) for d in drift] == [
        ("amdgpu", "6.12", "6.14", "n[6-7]"),
        ("gpu count", "8", "7", "n8"),
        ("nic mtu", "9000", "1500", "n8"),
    ]
    assert "n[6-7]" in preflight("drift", env=env).stdout


def test_drift_reads_one_inventory_of_each_configuration_and_follows_every_change(server):
    def drifted():
        return [(entry["found"], entry["nodes"]) for entry in server.get("drift")["drift"]]

    for index in range(1, 6):
        own_nics = {"nics": [{"name": "ionic_0", "mtu": 9000, "pci": GPUS[index]}]}
        server.post(f"n{index}", inventory=inventory() | own_nics)
    server.post("bare")
    with server.database.read() as connection:
        ((members, _),) = nodes.group_by_configuration(connection)
    assert (sorted(members), drifted()) == (["n1", "n2", "n3", "n4", "n5"], [])
    for name in ("n1", "n2"):
        server.post(name, inventory=inventory(amdgpu="6.14"))
    server.post("n2")  # a report without an inventory keeps the last one
    assert drifted() == [("6.14", "n[1-2]")]
    server.operator.post("/api/v1/nodes/n1/retire").raise_for_status()
    assert drifted() == [("6.14", "n2")]


def nics(*firmwares):
    return {"nics": [{"name": f"nic{i}", "firmware": each} for i, each in enumerate(firmwares)]}


@pytest.mark.parametrize(
    ("fleet", "rows"),
    [
        (["11", "22"], [("n0", [], "1", "2", True), ("n1", [], "2", "1", True)]),
        (["11", "22", "22"], [("n0", [], "1", "2", False)]),
        (["2222", "2212"], [("n1", ["nic2"], "1", "2", False)]),
        (["9222", "9222", "9292"], [("n2", ["nic2"], "9", "2", False)]),
        (["9222", "9222"], []),
        (["9222", "9222", "222"], [("n2", ["nic0"], "2", "9", False)]),
    ],
)
def test_drift_names_ties_and_odd_nics(server, fleet, rows):
    for index, firmwares in enumerate(fleet):
        server.post(f"n{index}", inventory=inventory() | nics(*firmwares))
    drift = [each for each in server.get("drift")["drift"] if each["subject"] == "nic_firmware"]
    fields = "nodes", "parts", "found", "expected", "is_tie"
    assert [tuple(map(each.get, fields)) for each in drift] == rows


@pytest.mark.usefixtures("db")
def test_a_node_stays_in_its_group_without_gpus_or_with_an_odd_one(server):
    no_driver = {"software": {}}
    for name in ("n1", "n2", "n3"):
        server.post(name, inventory=inventory())
    server.post("lost", inventory=inventory() | no_driver)
    server.post("lost", inventory=inventory(gpus=0) | no_driver)
    server.post("login", inventory=inventory(gpus=0) | no_driver)
    server.post("dead-on-arrival", inventory=inventory(gpus=0))
    odd = inventory()
    odd["gpus"][3]["model"] = "MI325X"
    server.post("odd", inventory=odd)
    drift = [each for each in server.get("drift")["drift"] if each["subject"] != "amdgpu"]
    assert [(d["group"], d["subject"], d["found"], d["nodes"], d["parts"]) for d in drift] == [
        ("MI300X", "gpu count", "0", "dead-on-arrival,lost", []),
        ("MI300X", "gpu model", "MI325X", "odd", [GPUS[3]]),
    ]


@pytest.mark.parametrize(
    ("slow_as", "then_as", "state"),
    [
        ({"engine": "torch"}, {"engine": "rccl-tests"}, "healthy"),
        ({"params": {"level": "sustained"}}, {"params": {"level": "quick"}}, "blocked"),
    ],
)
def test_a_straggler_is_cleared_by_another_workload_for_its_purpose(
    server, slow_as, then_as, state
):
    for name, value in [("n1", 300), ("n2", 301), ("n3", 299), ("n4", 150), ("n4", 150)]:
        server.post(name, measurements=[busbw(value, **slow_as)])
    server.post("n4", measurements=[busbw(300, **then_as)])
    assert server.state("n4") == "blocked"  # no peers
    for name in ("n1", "n2"):
        server.post(name, measurements=[busbw(300, **then_as)])
    assert server.state("n4") == state


def test_a_straggler_does_not_escape_by_losing_its_peers(server):
    for name, value in [("n1", 300), ("n2", 301), ("n3", 299), ("n4", 150), ("n4", 150)]:
        server.post(name, measurements=[busbw(value)], inventory=inventory())
    unreadable = {"gpus": [{"pci": GPUS[0]}]}
    server.post("n4", measurements=[busbw(150)], inventory=unreadable)
    assert server.state("n4") == "blocked"
    server.post("n4", measurements=[busbw(300)], inventory=inventory())
    assert server.state("n4") == "healthy"


@pytest.mark.usefixtures("db")
def test_simulated_results_neither_block_nor_clear_a_real_node(server):
    def run(name, gbs, simulated=False):
        checksum = {"computation": "gemm", "value": "made up" if simulated else "real"}
        fields = {"measurements": [busbw(gbs)], "checksums": [checksum], "simulated": simulated}
        return server.post(name, **fields)["state"]

    for name in ("sim1", "sim2", "sim3", "sim4"):
        run(name, 900, simulated=True)
    assert [run(name, 300) for name in ("n1", "n2", "n3")] == ["healthy"] * 3
    assert [run("n4", 150), run("n4", 150)] == ["degraded", "blocked"]
    assert run("n4", 900, simulated=True) == "blocked"
    assert run("sim1", 450, simulated=True) == "degraded"
    answer = server.get("stragglers")
    slow = {entry["node"]: entry["simulated"] for entry in answer["stragglers"]}
    assert (slow, answer["simulated"]) == ({"n4": False, "sim1": True}, True)
    assert {entry["workload"] for entry in answer["comparisons"]} == {
        "1 GiB, ranks=8",
        "simulated, 1 GiB, ranks=8",
    }

    # A node that turns out to be real drops its simulated results, and ignores late ones.
    assert server.post("sim1", findings=[finding("pass")], boot_id="a", seq=2)["reasons"] == []
    server.post("sim1", measurements=[busbw(1)], simulated=True, boot_id="a", seq=1)
    assert server.get("nodes/sim1")["results"] == []
