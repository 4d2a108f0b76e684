"""Operators' routes and commands, the audit log and its webhook."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from preflight import PreflightError
from preflight_cli.settings import load_settings
from preflight_server.ingest.status_updates import update_due_statuses
from preflight_server.tasks.webhook import Webhook
from tests.support.draining import DrainingCluster, why_not
from tests.support.messages import in_order, mentions
from tests.support.processes import preflight
from tests.support.reports import busbw, finding, report_json
from tests.support.server import Server

SOON = "2027-02-01T00:00:00Z"


def act(server, action, name="n001", **body):
    return server.operator.post(f"/api/v1/nodes/{name}/{action}", json=body or None)


def audit_log(server, **params):
    return [(e["kind"], e["message"]) for e in reversed(server.get("audit", **params)["audit"])]


def test_a_block_outlasts_passing_reports_and_names_who_set_it(server):
    server.post(findings=[finding("pass")])
    act(server, "block", by="ada", reason="fans")
    assert server.post(findings=[finding("pass")])["reasons"] == ["blocked by ada: fans"]
    assert act(server, "release").json()["state"] == "healthy"
    assert audit_log(server) == [
        ("state", "unknown -> healthy"),
        ("operator", "blocked by ada: fans"),
        ("state", "healthy -> blocked: blocked by ada: fans"),
        ("operator", "released"),
        ("state", "blocked -> healthy"),
    ]
    assert mentions(server.get("audit")["audit"][3]["actor"], "ada", "operator token")


def test_a_new_node_can_be_blocked_before_it_reports(server):
    assert act(server, "block", "r9").json()["state"] == "blocked"
    assert [node["name"] for node in server.get("nodes")["nodes"]] == ["r9"]
    act(server, "release", "r9")
    assert server.get("nodes")["nodes"] == []


@pytest.mark.parametrize("action", ["release", "retest", "retire", "silence"])
def test_a_misspelt_name_is_refused(server, action):
    assert act(server, action, "n01", owner="ada", until=SOON).status_code == 404


def test_a_retired_node_is_refused_unlisted_and_nobodys_peer(server):
    for name in ("n001", "n002"):
        server.post(name, measurements=[busbw(318)])
    act(server, "retire", reason="sold")
    assert server.post(measurements=[busbw(318)])["state"] == "blocked"
    assert [node["name"] for node in server.get("nodes")["nodes"]] == ["n002"]
    assert server.get("stragglers")["comparisons"][0]["nodes"] == 1
    assert server.get("nodes/n001")["retired"]
    assert not act(server, "release").json()["retired"]


def test_a_retest_is_asked_for_until_a_benchmark_comes(server):
    server.post(findings=[finding("pass")])
    act(server, "retest")
    assert server.post(findings=[finding("pass")])["retest"]
    assert not server.post(measurements=[busbw(318)])["retest"]


def test_a_silence_covers_only_its_checks_and_can_be_lifted(server):
    server.post(findings=[finding("fail")])
    assert act(server, "silence", owner="ada", until=SOON, check="gpu.*").json()["admit"] is False
    node = act(server, "silence", owner="ada", until=SOON, check="rdma.link").json()
    (reason,) = node["reasons"]
    assert mentions(reason, "rdma.link ionic_3: fail", "ada", "2027-02-01 00:00 UTC")
    node = server.operator.delete("/api/v1/nodes/n001/silence?check=rdma.link").json()
    assert (node["state"], [each["check"] for each in node["silences"]]) == ("blocked", ["gpu.*"])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"until": SOON}, "owner: Field required"),
        ({"owner": " ", "until": SOON}, "owner: "),
        ({"owner": "ada"}, "until: Field required"),
        ({"owner": "ada", "until": "2020-01-01T00:00:00Z"}, "until: "),
        ({"owner": "ada", "until": "9999-12-31T23:00:00-12:00"}, "until: "),
        ({"owner": "ada", "until": SOON, "check": "rdma.lnk"}, "'rdma.link'"),
    ],
)
def test_a_silence_needs_an_owner_an_end_and_a_real_check(server, body, cause):
    server.post()
    answer = act(server, "silence", **body)
    assert (answer.status_code, cause in answer.json()["detail"]) == (422, True)


def test_a_misspelt_check_in_the_settings_is_an_error(monkeypatch):
    monkeypatch.setenv("PREFLIGHT_OBSERVE", "gpu.ecc, rdma")
    with pytest.raises(PreflightError, match=r"'rdma'.*'rdma\.\*'"):
        load_settings()


def test_ceasing_to_report_is_logged_as_a_change_of_state(server):
    server.post(findings=[finding("pass")])
    server.run_for(302)
    update_due_statuses(server.fleet)
    assert mentions(audit_log(server, node="n001")[-1][1], "healthy -> unknown", "5 min")


@pytest.mark.usefixtures("db")
def test_the_audit_log_is_paged(server):
    for number in range(5):
        server.post(f"n{number}", findings=[finding("pass")])
    first = server.get("audit", limit=3)
    rest = server.get("audit", limit=3, cursor=first["next"])
    assert [e["node"] for e in first["audit"] + rest["audit"]] == ["n4", "n3", "n2", "n1", "n0"]
    assert rest["next"] is None


@pytest.mark.usefixtures("db")
def test_a_jobs_events_are_stored_once_however_often_they_are_sent(server):
    start = {"job": "41", "event": "start", "time": SOON, "name": "'; DROP TABLE nodes; $(id)"}
    server.post(jobs=[start])
    server.post(jobs=[start, start | {"event": "end"}])
    server.post("n002", jobs=[start | {"job": "42"}])
    found = server.get("jobs", job="41")["jobs"]
    assert [(e["node"], e["event"], e["name"]) for e in found] == [
        ("n001", event, start["name"]) for event in ("end", "start")
    ]


@pytest.mark.slow
def test_one_nodes_token_gets_no_drain_permission_for_another(tmp_path):
    with Server(tmp_path, mode="enforce") as server:
        agent = server.client(server.token("agent", "n001"))
        body = {"report": report_json("n002", findings=[finding("fail")])}
        codes = [
            agent.post(f"/api/v1/nodes/{n}/leave", json=body).status_code for n in ("n001", "n002")
        ]
        assert (codes, server.state("n002")) == ([422, 403], "unknown")


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if listener.status == 200:
                listener.received.append(body)
            self.send_response(listener.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.received, listener.status = [], 200
        threading.Thread(target=listener.serve_forever, args=(0.02,), daemon=True).start()
        yield listener
        listener.shutdown()


def test_the_webhook_gets_each_new_entry_once_even_after_an_outage(
    tmp_path, receiver, caplog, monkeypatch
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with DrainingCluster(
        tmp_path, webhook=f"http://127.0.0.1:{receiver.server_port}/s3cret"
    ) as site:
        webhook, receiver.status = Webhook(site.fleet), 500
        site.post("n002", findings=[finding("fail", message="<!channel>")])
        webhook.deliver()
        assert any(mentions(each, "webhook", 500) for each in caplog.messages)
        assert "s3cret" not in caplog.text

        receiver.status, restarted = 200, Webhook(site.fleet)
        restarted.deliver()
        restarted.deliver()
    (body,) = receiver.received
    change = "healthy -&gt; blocked: rdma.link ionic_3: &lt;!channel&gt;"
    assert body["text"] == f"n002 [state] {change} (action: inspect)"
    assert [entry["node"] for entry in body["audit"]] == ["n002"]


@pytest.mark.slow
def test_the_commands_act_on_host_lists_and_name_the_nodes_that_failed(tmp_path):
    with Server(tmp_path, now=time.time(), mode="enforce") as server:
        env = {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("operator")}
        for name in ("n1", "n2", "n3"):
            body = {"report": report_json(name, findings=[finding("fail")])}
            server.operator.post(f"/api/v1/nodes/{name}/leave", json=body)

        tripped = preflight("drains", env=env)
        assert tripped.returncode == 1
        assert in_order(tripped.stdout, "n3", why_not("tripped"))
        assert preflight("drains", "--reset", env=env).returncode == 0

        done = preflight("silence", "n[2-4]", "--for", "2d", "--owner", "ada", env=env)
        assert (done.returncode, mentions(done.stderr, "n4")) == (2, True)
        assert all(in_order(done.stdout, name, "*", "ada") for name in ("n2", "n3"))
        assert mentions(preflight("silence", "n2", env=env).stderr, "--for", "--until")

        blocked = preflight("block", "n3", "--reason", "[red]fans", "--json", env=env)
        assert json.loads(blocked.stdout)["nodes"][0]["state"] == "blocked"
        assert "[red]fans" in preflight("audit", "n3", env=env).stdout
