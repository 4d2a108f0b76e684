"""What is stored of each report, and for how long."""

import json

import pytest
from sqlalchemy import func, select, update

from preflight import check_node
from preflight.simulate.node import make_node
from preflight_server.store import reports, tables
from preflight_server.tasks.retention import DAY, prune
from tests.support.fabric_runs import run_json
from tests.support.reports import busbw, finding, report_json

pytestmark = pytest.mark.usefixtures("db")

JOB = {"job": "7", "event": "start", "time": "2026-01-05T10:00:00Z"}


@pytest.fixture(scope="module")
def full_report(tmp_path_factory):
    return json.loads(check_node(root=make_node(tmp_path_factory.mktemp("n001")).root).to_json())


def stored(server, column):
    with server.database.read() as connection:
        return connection.scalars(select(column).order_by(tables.reports.c.position)).all()


def stored_reports(server, node="n001"):
    entries = server.get(f"nodes/{node}/history", limit=1000)["history"]
    return [entry["report"] for entry in reversed(entries)]


def advance_and_prune(server, days):
    with server.database.write() as connection:
        older = tables.uptime.c.seconds_up + days * DAY
        connection.execute(update(tables.uptime).values(seconds_up=older))
    while prune(server.fleet):
        pass


@pytest.mark.slow
def test_routine_reports_are_stored_as_differences_and_read_back_unchanged(server, full_report):
    sent = []
    for number in range(20):
        findings = [dict(each) for each in full_report["findings"]]
        findings[0]["message"] = f"{2000 + number} GiB available"
        sent.append(full_report | {"id": report_json()["id"], "seq": number, "findings": findings})
        assert server.operator.post("/api/v1/reports", json=sent[-1]).status_code == 201
    assert stored_reports(server) == sent
    first, *rest = stored(server, func.length(tables.reports.c.body))
    assert max(rest) < 150 < first < len(json.dumps(full_report)) / 5


def test_retention_keeps_changes_and_benchmarks_longer(server):
    statuses = "pass", "pass", "fail", "fail", "pass", "pass"
    ids = [server.post(findings=[finding(status)], jobs=[JOB])["id"] for status in statuses]
    benchmark = server.post(measurements=[busbw(300)])["id"]
    run = run_json(baseline={"nodes": 8, "ranks": 64, "bytes": 2**30, "gbs": 310.0})
    server.operator.post("/api/v1/fabric-runs", json=run)
    server.post("broken", findings=[finding("fail")])

    advance_and_prune(server, 6.9)
    assert len(stored_reports(server)) == 7
    advance_and_prune(server, 0.2)
    assert [report["id"] for report in stored_reports(server)] == [*ids[::2], ids[-1], benchmark]
    assert len(server.get("jobs")["jobs"]) == len(server.get("fabric-runs")["runs"]) == 1
    advance_and_prune(server, 360)
    assert (
        stored_reports(server)
        == server.get("jobs")["jobs"]
        == server.get("fabric-runs")["runs"]
        == []
    )
    assert server.state("broken") == "blocked"
    assert server.post(findings=[finding("pass")])["state"] == "healthy"


def test_a_node_that_stopped_reporting_keeps_its_last_report(server):
    readings = [finding("pass", message=f"{degrees} C") for degrees in (40, 41, 42)]
    ids = [server.post(findings=[each])["id"] for each in readings]
    advance_and_prune(server, 30)
    assert [report["id"] for report in stored_reports(server)] == ids[::2]
    assert server.get("nodes/n001")["findings"][0]["message"] == "42 C"


@pytest.mark.slow
def test_a_base_outlives_the_reports_compressed_against_it(server):
    server.fleet.settings = server.fleet.settings.model_copy(update={"keep_days": 1})
    for _ in range(30):
        last = server.post(findings=[finding("pass")])["id"]
        advance_and_prune(server, 0.4)
        assert stored_reports(server)[-1]["id"] == last  # and none fails to unpack
    assert 17 <= len(stored_reports(server)) <= 19


def test_a_wrong_date_on_the_server_deletes_nothing(server):
    for _ in range(3):
        server.post(findings=[finding("pass")])
    server.set_date_ahead(1000 * DAY)
    advance_and_prune(server, 0)
    assert len(stored_reports(server)) == 3


def test_a_page_of_large_reports_ends_early_and_the_next_continues(server, monkeypatch):
    monkeypatch.setattr(reports, "PAGE_BYTES", 3000)
    ids = [server.post(findings=[finding("pass", message="x" * 2000)])["id"] for _ in range(3)]
    first = server.get("nodes/n001/history")
    second = server.get("nodes/n001/history", cursor=first["next"])
    assert (len(first["history"]), second["next"]) == (2, None)
    assert [entry["report"]["id"] for entry in first["history"] + second["history"]] == ids[::-1]


def test_a_node_shows_the_latest_finding_of_each_check_across_reports(server):
    memory, gemm = finding("pass", "host.memory", "node"), finding("pass", "bench.gemm", "node")
    server.post(findings=[finding("pass"), finding("pass", component="gone"), memory])
    server.post(findings=[gemm, finding("skip", "bench.rdma", "node")])
    server.post(findings=[finding("fail"), finding("pass", component="ionic_0")])
    server.post(findings=[finding("skip"), finding("pass", component="ionic_0", message="new")])
    shown = server.get("nodes/n001")["findings"]
    assert [(each["check"], each["component"], each["message"]) for each in shown] == [
        ("rdma.link", "ionic_3", "fail"),
        ("bench.gemm", "node", "pass"),
        ("host.memory", "node", "pass"),
        ("rdma.link", "ionic_0", "new"),
        ("bench.rdma", "node", "skip"),
    ]


@pytest.mark.parametrize(
    "place",
    [{"boot_id": "now", "seq": 4}, {"boot_id": "never heard of", "seq": 99}, {}],
    ids=["this boot", "an earlier boot", "no order"],
)
def test_a_backlog_report_replaces_no_evidence_and_does_not_count_as_reporting(server, place):
    server.post("well", findings=[finding("pass")], boot_id="now", seq=5)
    server.post("ill", findings=[finding("fail")], boot_id="now", seq=5)
    late = {"backlog": True, "time": "2999-01-01T00:00:00Z", **place}
    assert server.post("well", findings=[finding("fail")], **late)["state"] == "healthy"
    assert server.post("ill", findings=[finding("pass")], **late)["state"] == "blocked"
    server.run_for(310)
    assert server.post("well", findings=[finding("pass")], **late)["state"] == "unknown"
    assert server.post("well", findings=[finding("pass")], boot_id="now", seq=6)["reasons"] == []
    assert len(stored_reports(server, "well")) == 4


def test_an_event_in_the_backlog_still_latches(server):
    server.post(findings=[finding("pass")], boot_id="now", seq=5)
    event = finding("fail", "gpu.ecc", "0000:05:00.0", event="before:1")
    assert server.post(findings=[event], boot_id="before", seq=9, backlog=True)["admit"] is False


def test_a_repeated_report_does_not_count_as_reporting(server):
    report = report_json(findings=[finding("pass")])
    server.operator.post("/api/v1/reports", json=report)
    server.run_for(310)
    assert server.operator.post("/api/v1/reports", json=report).json()["state"] == "unknown"
    reasons = server.get("admission", nodes="n001")["nodes"]["n001"]["reasons"]
    assert reasons == server.get("nodes/n001")["reasons"] != []
