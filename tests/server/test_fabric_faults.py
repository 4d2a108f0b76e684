"""What fabric runs do to nodes and alerts, through the real attribution."""

import pytest

from preflight.model import hostlist
from preflight.simulate.fabric import SimulatedFabric, node_names
from preflight_server.features.fabric import load_faulty_nodes
from tests.support.fabric_runs import run_json
from tests.support.messages import mentions
from tests.support.processes import preflight
from tests.support.reports import finding, report_json
from tests.support.server import Server

DAY = 24 * 3600
EARLIER = "2026-01-05T09:00:00Z"
LEAVES = {"a": "n[001-004]", "b": "n[005-008]", "c": "n[009-012]", "d": "n[013-016]"}
SWITCHES = {node: [leaf, "top"] for leaf in LEAVES for node in hostlist.expand(LEAVES[leaf])}


def post(server, run):
    answer = server.operator.post("/api/v1/fabric-runs", json=run)
    assert answer.status_code == 201, answer.text
    return answer.json()


def failed_components(server, node="n003"):
    findings = server.get(f"nodes/{node}")["findings"]
    return sorted(each["component"] for each in findings if each["status"] == "fail")


def leaves_json(nodes="n[001-016]", slow_leaf=None, **fields):
    def speed(first, second):
        return 0.5 if [SWITCHES[first][0], SWITCHES[second][0]].count(slow_leaf) == 1 else 1

    switches = {node: SWITCHES[node] for node in hostlist.expand(nodes)}
    return run_json(nodes, speed=speed, **{"switches": switches} | fields)


def alerts(server):
    return server.get("stragglers")["alerts"]


def test_a_retired_nodes_fault_is_on_no_page(server):
    server.post("n003", findings=[finding("pass")])
    post(server, run_json(slow=["n003:ib1"]))
    assert load_faulty_nodes(server.fleet) == {"n003"}
    server.operator.post("/api/v1/nodes/n003/retire")
    assert (load_faulty_nodes(server.fleet), server.get("stragglers")["fabric_nodes"]) == (
        set(),
        "",
    )


def test_a_slow_rail_blocks_its_node_with_the_message_of_the_verdict(server):
    server.post("n003", findings=[finding("pass")])
    (culprit,) = post(server, run_json(slow=["n003:ib1"]))["verdict"]["culprits"]
    node = server.get("nodes/n003")
    (reason,) = node["reasons"]
    assert mentions(reason, "bench.fabric ib1:", culprit["message"], "rccl")
    assert (node["findings"][0]["remedy"], node["simulated"]) == (culprit["remedy"], False)
    assert node["findings"][0]["action"] == "inspect"
    assert server.get("admission", nodes="n[001-008]", unknown="admit")["exclude"] == "n003"
    post(server, run_json())
    assert server.state("n003") == "healthy"


@pytest.mark.usefixtures("db")
def test_a_short_clean_run_clears_a_repair_on_a_noisy_fabric(server):
    def sweep(**faults):
        fabric = SimulatedFabric(node_names(32), ("ib0", "ib1"), spread=0.03, **faults)
        return post(server, fabric.run().model_dump(mode="json"))

    assert sweep(losses={("n003", "ib1"): 0.5, "n020": 1})["blocked"] == "n[003,020]"
    assert sweep(seed=1)["verdict"]["rounds"] == 2
    assert server.get("nodes")["nodes"] == []


def test_suspects_untested_nodes_and_fallbacks_block_nothing(server):
    run = run_json(rails="ib0", slow=["n003"])
    run["rails"][0]["tests"] = [test for test in run["rails"][0]["tests"] if test[0] <= 2]
    run["nodes"] += ["n3", "n4"]
    run["absences"] = [
        {"node": "n3", "reason": "never arrived"},
        {"node": "n4", "rail": "ib0", "reason": "used sockets", "is_fallback": True},
    ]
    receipt = post(server, run)
    assert all(receipt["verdict"][kind] for kind in ("inconclusive", "untested", "fallbacks"))
    assert (receipt["blocked"], server.get("nodes")["nodes"]) == ("", [])


def test_a_fabric_run_does_not_count_as_reporting(server):
    server.post("n003", findings=[finding("pass")])
    last_report = server.get("nodes/n003")["last_report"]
    server.run_for(310)
    post(server, run_json(slow=["n003"]))
    post(server, run_json())
    node = server.get("nodes/n003")
    assert (node["state"], node["last_report"]) == ("unknown", last_report)


def release(server, **body):
    return server.operator.post("/api/v1/nodes/n003/release", json=body).json()["state"]


def test_a_node_that_never_reported_is_blocked_listed_and_released(server):
    post(server, run_json(slow=["n003"]))
    (node,) = server.get("nodes")["nodes"]
    assert (node["name"], node["state"], node["last_report"]) == ("n003", "blocked", None)
    assert release(server, force=True) == "unknown"
    assert server.get("nodes")["nodes"] == []


def test_no_report_clears_a_fabric_fault(server):
    post(server, run_json(slow=["n003:ib1"]))
    agent = server.client(server.token("agent", "n003"))
    passes = [finding("pass", f"bench.{name}", "ib1") for name in ("fabric", "rdma", "allreduce")]
    for boot in "ab":
        report = report_json("n003", findings=passes, boot_id=boot, seq=1)
        assert agent.post("/api/v1/reports", json=report).json()["state"] == "blocked"
    assert (release(server), release(server, force=True)) == ("blocked", "healthy")


@pytest.mark.parametrize(
    "insufficient",
    [
        {"nodes": "n[003-004]", "slow": ["n003", "n004"]},
        {"gbs": 30.0},
        {"backend": "gloo"},
        {"simulated": True},
        {"rails": "ib0 ib2"},
        {"nodes": "n[004-008]"},
        {"time": EARLIER},
    ],
    ids=["two slow nodes", "all slow", "gloo", "simulated", "other rails", "others", "posted late"],
)
@pytest.mark.parametrize("slow", ["n003", "n003:ib1"])
def test_a_run_that_does_not_show_the_repair_clears_nothing(server, slow, insufficient):
    post(server, run_json(slow=[slow]))
    post(server, run_json(**insufficient))
    assert server.state("n003") == "blocked"
    post(server, run_json(gbs=38.0))
    assert server.state("n003") == "unknown"


def test_a_run_dated_years_ahead_does_not_make_a_fault_permanent(server):
    post(server, run_json(slow=["n003"], time="2099-01-01T00:00:00Z"))
    post(server, run_json(time="2030-01-01T00:00:00Z"))
    assert failed_components(server) == []


def test_each_backend_clears_only_its_own_fault(server):
    post(server, run_json(slow=["n003:ib1"]))
    post(server, run_json(slow=["n003:ib1"], backend="gloo", gbs=2.0))
    assert failed_components(server) == ["ib1", "ib1"]
    post(server, run_json(backend="gloo", gbs=2.0))
    assert mentions(server.get("nodes/n003")["reasons"][0], "rccl")


def test_a_second_fault_from_a_slower_run_does_not_lower_the_speed_needed_to_clear(server):
    post(server, run_json(slow=["n003:ib1"]))
    post(server, run_json(slow=["n003"], gbs=20.0))
    post(server, run_json(gbs=20.0))
    assert failed_components(server) == ["node"]


def test_a_whole_node_fault_narrows_once_its_other_rails_are_seen_to_work(server):
    post(server, run_json(slow=["n003"]))
    post(server, run_json(slow=["n003:ib1"], rails="ib0 ib1"))
    assert failed_components(server) == ["ib1", "node"]
    post(server, run_json(slow=["n003:ib1"]))
    assert failed_components(server) == ["ib1"]


def test_links_that_are_slow_by_design_do_not_keep_a_repaired_node_blocked(server):
    def speed(first, second):
        return 1 if SWITCHES[first] == SWITCHES[second] else 0.5

    tapered = {"switches": SWITCHES, "oversubscription": 2.0, "speed": speed}
    assert post(server, run_json("n[001-016]", slow=["n003"], **tapered))["blocked"] == "n003"
    post(server, run_json("n[001-016]", **tapered))
    assert failed_components(server) == []


def test_a_small_loss_is_not_cleared_by_a_run_that_is_nearly_as_slow(server):
    def speed(*pair):
        return 0.86 if "n003" in pair else 1

    post(server, run_json(speed=speed))
    post(server, run_json(gbs=40 * 0.92))
    assert failed_components(server) == ["node"]


def test_a_fault_follows_the_device_and_not_the_rails_name(server):
    def renamed(run, devices):
        for rail, device in zip(run["rails"], devices.split(), strict=True):
            rail["devices"] = {"n003": device}
        return run

    post(server, renamed(run_json(slow=["n003:ib1"], rails="ib0 ib1"), "ib1 ib2"))
    post(server, run_json(rails="ib0 ib1"))
    assert failed_components(server) == ["ib2"]
    post(server, renamed(run_json(rails="x y"), "ib1 ib2"))
    assert failed_components(server) == []


def test_what_a_simulated_run_causes_is_labelled(server):
    post(server, run_json(slow=["n003"], simulated=True))
    server.post("n003", findings=[finding("pass")])
    node = server.get("nodes/n003")
    assert (node["simulated"], mentions(node["reasons"][0], "simulated", "rccl")) == (True, True)
    post(server, leaves_json(slow_leaf="b", simulated=True))
    assert mentions(alerts(server)[0]["message"], "simulated", "rccl")


@pytest.mark.slow
def test_a_slow_uplink_is_one_alert_and_blocks_no_node(server, monkeypatch):
    for _ in range(2):
        assert post(server, leaves_json(slow_leaf="b"))["blocked"] == ""
    (alert,) = alerts(server)
    assert (alert["nodes"], alert["message"][:9]) == ("n[005-008]", "switch b:")
    assert server.get("nodes")["nodes"] == []
    assert "preflight_alerts 1.0" in server.operator.get("/metrics").text
    monkeypatch.setenv("PREFLIGHT_TOKEN", server.token("reader"))
    assert "switch b:" in preflight("stragglers", "--server", server.url).stdout


@pytest.mark.parametrize(
    "insufficient",
    [
        {"nodes": "n[005-008]"},
        {"nodes": "n[001-005]"},
        {"gbs": 20.0},
        {"rails": "ib0"},
        {"backend": "gloo"},
        {"time": EARLIER},
    ],
    ids=["within the leaf", "few of its nodes", "all slow", "one rail", "gloo", "posted late"],
)
def test_a_switch_alert_ends_only_when_a_run_crosses_the_switch_at_full_speed(server, insufficient):
    def is_raised():
        return any(alert["message"].startswith("switch b:") for alert in alerts(server))

    post(server, leaves_json(slow_leaf="b"))
    post(server, leaves_json(**insufficient))
    assert is_raised()
    post(server, leaves_json())
    assert not is_raised()


@pytest.mark.usefixtures("db")
def test_a_switch_seen_without_a_topology_is_still_one_alert(server):
    post(server, leaves_json(slow_leaf="b"))
    post(server, leaves_json(slow_leaf="b", switches={}))
    assert [alert["nodes"] for alert in alerts(server)] == ["n[005-008]"]


def test_a_link_between_two_leaves_is_not_tested_by_the_larger_alone(server):
    post(server, leaves_json("n[001-007]", slow_leaf="b"))
    post(server, leaves_json("n[001-004]"))
    assert len(alerts(server)) == 1
    post(server, leaves_json("n[001-007]"))
    assert alerts(server) == []


def test_a_fabric_alert_covers_its_nodes_and_a_smaller_run_does_not_shrink_it(server):
    def post_baseline(nodes, **result):
        count = len(hostlist.expand(nodes))
        baseline = {"nodes": count, "ranks": count, "bytes": 2**30, "gbs": None} | result
        post(server, run_json(nodes, baseline=baseline))

    for nodes in ("n[1-8]", "m[1-8]", "n[1-3]"):
        post_baseline(nodes, error="hung")
    post_baseline("n[1-3]", gbs=40.0)
    post(server, run_json("n[1-8]"))  # it had no all-reduce across them
    assert [alert["nodes"] for alert in alerts(server)] == ["n[1-8]", "m[1-8]"]
    post_baseline("n[1-6]", gbs=40.0)
    assert [alert["nodes"] for alert in alerts(server)] == ["m[1-8]"]


@pytest.mark.usefixtures("db")
def test_an_alert_outlasts_a_restart_but_not_a_week(tmp_path):
    with Server(tmp_path, now=2e9) as server:
        post(server, leaves_json(slow_leaf="b"))
    for days, count in ((6.9, 1), (7.1, 0)):
        with Server(tmp_path, now=2e9 + days * DAY) as server:
            assert len(alerts(server)) == count
