"""Receiving reports: storing each once, rejecting malformed ones, and noticing their absence."""

import json

import pytest

from tests.support.reports import busbw, finding, report_json
from tests.support.server import Server

pytestmark = pytest.mark.usefixtures("db")

JSON = {"Content-Type": "application/json"}


def test_a_node_that_stops_reporting_becomes_unknown(server):
    server.post(findings=[finding("pass")])
    server.run_for(310)
    assert server.state() == "unknown"


def test_server_downtime_does_not_change_which_nodes_are_unknown(tmp_path):
    with Server(tmp_path, now=1e9) as before:
        before.post("dead", findings=[finding("pass")])
        before.run_for(310)
        before.post("alive", findings=[finding("pass")])
    with Server(tmp_path, now=1e9 + 86400) as after:
        assert (after.state("alive"), after.state("dead")) == ("healthy", "unknown")


def test_a_report_is_stored_once(server):
    report = report_json(findings=[finding("pass")])
    codes = [server.operator.post("/api/v1/reports", json=report).status_code for _ in range(2)]
    assert codes == [201, 200]
    assert len(server.get("nodes/n001/history")["history"]) == 1
    assert server.operator.post("/api/v1/reports", json=report | {"node": "n2"}).status_code == 409


def test_the_server_derives_the_verdict(server):
    assert server.post(findings=[finding("fail")], verdict="pass")["state"] == "blocked"
    assert server.get("nodes/n001/history")["history"][0]["report"]["verdict"] == "fail"


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"schema": 2}, "schema"),
        ({"schema": True}, "schema"),
        ({"id": "7"}, "id"),
        ({"node": "n1; reboot"}, "node"),
        ({"node": "n1\n"}, "node"),
        ({"time": "yesterday"}, "time"),
        ({"seq": 2**63}, "seq"),
        ({"findings": [finding("fine")]}, "findings.0.status"),
        ({"findings": [finding("pass", check="link")]}, "findings.0.check"),
        ({"findings": [finding("pass", message="a\0b")]}, "findings.0.message"),
        ({"inventory": {"nics": [{"name": "a", "rate_gbps": -1}]}}, "inventory.nics.0.rate_gbps"),
        ({"measurements": [busbw(1, samples=[])]}, "measurements.0.samples"),
        ({"measurements": [busbw(1, samples=[-1])]}, "measurements.0.samples.0"),
        ({"measurements": [busbw(1, samples=[1, float("nan")])]}, "measurements.0.samples.1"),
        ({"measurements": [busbw(1, samples=[float("inf")])]}, "measurements.0.samples.0"),
    ],
)
def test_a_malformed_report_is_refused_by_field_and_not_stored(server, change, field):
    body = json.dumps(report_json() | change)
    response = server.operator.post("/api/v1/reports", content=body, headers=JSON)
    assert response.status_code == 422
    assert response.json()["detail"].startswith(f"{field}: ")
    assert server.get("nodes")["nodes"] == []
    assert server.get("nodes/n001/history")["history"] == []


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (b"{}", 422, "schema: Field required; id: Field required"),
        (b"{", 422, "JSON"),
        (b"\xff", 422, "JSON"),
        (b'{"node": "\\ud800"}', 422, "JSON"),
        (b"[" * 100_000, 422, "200"),
        (b" " * (5 << 20), 413, "4 MiB"),
    ],
    ids=["empty", "cut short", "binary", "half a character", "deep", "huge"],
)
def test_a_body_that_is_not_a_report_is_rejected(server, body, code, cause):
    response = server.operator.post("/api/v1/reports", content=body, headers=JSON)
    assert (response.status_code, cause in response.json()["detail"]) == (code, True)


def test_lists_are_paged(server):
    ids = [server.post("a")["id"] for _ in range(3)]
    server.post("b")
    first = server.get("nodes/a/history", limit=2)
    second = server.get("nodes/a/history", limit=2, cursor=first["next"])
    assert [entry["report"]["id"] for entry in first["history"] + second["history"]] == ids[::-1]
    assert second["next"] is None
    rest = server.get("nodes", limit=1, cursor=server.get("nodes", limit=1)["next"])
    assert ([node["name"] for node in rest["nodes"]], rest["next"]) == (["b"], None)
