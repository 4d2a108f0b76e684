"""The server's limits on size and rate, and how it handles bad requests."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from sqlalchemy import event

from preflight import Report
from preflight.policy import node_evidence, verdict
from preflight_server.http import auth, report_queue
from preflight_server.ingest.reports import Ingested, ReusedIdError, _apply, ingest_reports
from preflight_server.store import jobs, nodes
from preflight_server.store.database import UnavailableError
from preflight_server.store.reports import PreparedReport
from preflight_server.store.tokens import revoke_token, token_digest
from tests.support.messages import numbers
from tests.support.reports import busbw, finding, report, report_json
from tests.support.server import Server

pytestmark = pytest.mark.usefixtures("db")


def status_after(server, head):
    """Send only a request's headers, and return the status of the response."""
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
        connection.sendall(f"POST /api/v1/reports HTTP/1.1\r\nHost: x\r\n{head}\r\n\r\n".encode())
        return int(connection.recv(100).split()[1])


def submit_together(server, *reports):
    token = token_digest(server.token("operator"))

    async def together():
        submissions = (
            queue.submit(report_queue.Submission(Report, r.to_json().encode(), token), r.backlog)
            for r in reports
        )
        return await asyncio.gather(*submissions, return_exceptions=True)

    queue = report_queue.ReportQueue(server.fleet)
    try:
        return asyncio.run(together())
    finally:
        queue.close()


def test_a_missing_token_a_huge_body_and_a_stalled_body_are_rejected_unread(server, monkeypatch):
    token = f"Authorization: Bearer {server.token('operator')}"
    assert status_after(server, "Content-Length: 100") == 401
    assert status_after(server, f"{token}\r\nContent-Length: {1 << 40}") == 413
    monkeypatch.setattr(auth, "BODY_SECONDS", 0.1)
    assert status_after(server, f"{token}\r\nContent-Length: 100") == 408


def test_a_body_of_undeclared_length_has_the_same_limit(server):
    response = server.operator.post("/api/v1/reports", content=iter([b" " * (1 << 20)] * 5))
    assert (response.status_code, "4 MiB" in response.text) == (413, True)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("admission", {"nodes": "n[1-999999999]"}, "100,000"),
        ("admission", {"nodes": ["n"] * 100_001}, "at most 100000 items"),
        ("admission", {"nodes": "n\0"}, "n[001-064]"),
        ("reports", report_json(findings=[finding("pass")] * 10_001), "at most 10000 items"),
        ("reports", report_json(measurements=[busbw(1, samples=[1] * 10_001)]), "at most 10000"),
        ("nodes/n001/block", {"reason": "a\0b"}, "NUL"),
    ],
    ids=["range", "names", "NUL in a name", "findings", "samples", "NUL in a reason"],
)
def test_the_error_names_the_limit_that_was_exceeded(server, path, body, cause):
    response = server.operator.post(f"/api/v1/{path}", json=body)
    assert (response.status_code, cause in response.json()["detail"]) == (422, True), response.text


def test_a_caller_or_node_over_its_rate_limit_does_not_affect_others(tmp_path):
    def post(node):
        return agents.post("/api/v1/reports", json=report_json(node)).status_code

    with Server(tmp_path, rate_limit=0.001) as server:  # so each has one request
        reader, stranger = server.client(server.token("reader")), server.client("pf_wrong")
        assert reader.get("/api/v1/nodes").status_code == 200
        refused = reader.get("/api/v1/nodes")
        assert (refused.status_code, int(refused.headers["Retry-After"]) > 0) == (429, True)
        assert [stranger.get("/api/v1/nodes").status_code for _ in range(2)] == [401, 429]
        assert stranger.get("/healthz").status_code == 200

        agents = server.client(server.token("agent", "n[1-3]"))
        assert [post(node) for node in ("n1", "n2", "n3", "n1")] == [201, 201, 201, 429]


def test_a_revoked_token_stores_and_reads_nothing_more(server):
    tokens = server.token("agent", "n001"), server.token("reader")
    agent, reader = map(server.client, tokens)
    assert agent.post("/api/v1/reports", json=report_json()).status_code == 201
    assert reader.get("/api/v1/nodes").status_code == 200
    with server.database.write() as connection:
        for token in tokens:
            revoke_token(connection, token)
    for _ in range(2):
        assert agent.post("/api/v1/reports", json=report_json()).status_code == 401
        assert reader.get("/api/v1/nodes").status_code == 401
    assert len(server.get("nodes/n001/history")["history"]) == 1


def test_text_from_a_node_is_never_interpreted(server):
    text = '\'); DROP TABLE nodes; -- %s :name \\ "{}"   <b>\r\nforged'
    server.post(findings=[finding("fail", component=text, message=text)])
    plain = text.replace("\r\n", "  ")
    response = server.get("admission", nodes="n001,n002")
    assert response["nodes"]["n001"]["reasons"] == [f"rdma.link {plain}: {plain}"]
    assert "DROP TABLE" in server.get("audit")["audit"][0]["message"]
    assert "DROP" not in server.operator.get("/metrics").text


def test_the_findings_stored_for_a_node_are_limited(server, monkeypatch):
    monkeypatch.setattr(node_evidence, "KEPT_CONDITIONS", 50)
    server.post(findings=[finding("fail")])
    for batch in range(2):
        server.post(findings=[finding("warn", f"site.c{batch}-{each}") for each in range(40)])
    node = server.get("nodes/n001")
    assert (node["state"], len(node["findings"])) == ("blocked", 50)
    assert [numbers(each) for each in node["reasons"][1 + verdict.MAX_REASONS :]] == [[17]]


def test_concurrent_reports_are_each_stored_once(server):
    reports = [report_json(f"n{number % 3}") for number in range(20)]
    with ThreadPoolExecutor(8) as pool:
        posting = pool.map(lambda r: server.operator.post("/api/v1/reports", json=r), reports * 2)
        assert sorted(response.status_code for response in posting) == [200] * 20 + [201] * 20
    assert sum(len(server.get(f"nodes/n{n}/history")["history"]) for n in range(3)) == 20


def test_a_failing_report_does_not_fail_the_rest_of_its_batch(server, monkeypatch):
    def fail_for_one_node(connection, before, report, *rest):
        return _apply(connection, before, report, *rest) if report.node != "bug" else 1 / 0

    monkeypatch.setattr("preflight_server.ingest.reports._apply", fail_for_one_node)
    first = report("a")
    outcomes = submit_together(server, first, report("thief", id=first.id), report("b"))
    outcomes += submit_together(server, report("bug"), report("a"), report("a"))
    expected = [Ingested, ReusedIdError, Ingested, ZeroDivisionError, Ingested, Ingested]
    assert [type(outcome) for outcome in outcomes] == expected
    assert [node["name"] for node in server.get("nodes")["nodes"]] == ["a", "b"]


def test_a_busy_server_rejects_backlog_reports_first(server, monkeypatch):
    monkeypatch.setattr(report_queue, "MAX_QUEUED_BYTES_FOR_BACKLOG", 0)
    monkeypatch.setattr(report_queue, "MAX_QUEUED_BYTES", report_queue.MIN_REPORT_BYTES)
    reports = report("a"), report("b", backlog=True), report("c"), report("d")
    is_busy = [
        isinstance(each, report_queue.BusyError) for each in submit_together(server, *reports)
    ]
    assert is_busy == [False, True, False, True]


def test_many_reports_take_no_more_statements_than_one(server):
    def statements(count):
        drafts = [
            PreparedReport.from_report(report(f"n{n}", findings=[finding("pass")]))
            for n in range(count)
        ]
        with server.database.write() as connection:
            run = []
            event.listen(connection, "before_execute", lambda *what: run.append(str(what[1])))
            ingest_reports(server.fleet, connection, drafts)
        return [each for each in run if "notes" not in each]  # profiles, once a second

    statements(30)
    assert statements(30) == statements(1) != []


@pytest.mark.parametrize("path", ["/api/v1/jobs/7/diagnosis", "/slow-job?job=7", "/pick?count=1"])
def test_a_database_outage_gives_503_and_not_a_client_error(tmp_path, monkeypatch, path):
    def fail(*_):
        raise UnavailableError("the database is busy")

    monkeypatch.setattr(jobs, "load_events", fail)
    monkeypatch.setattr(nodes, "all_names", fail)
    with Server(tmp_path, anyone_may_read=True) as server:
        assert server.client().get(path).status_code == 503
