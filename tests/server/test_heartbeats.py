"""What the server stores of heartbeats, and when it asks for the whole report."""

import uuid

import pytest
from sqlalchemy import update

from preflight.model.units import to_datetime
from preflight_server.ingest.status_updates import update_due_statuses
from preflight_server.store import tables
from preflight_server.tasks.retention import DAY, prune
from tests.support.reports import busbw, finding, report_json

pytestmark = pytest.mark.usefixtures("db")

AGENT = {"boot_id": "b1", "seq": 1, "agent": {}, "inventory": {}}


def beat(server, same_as, node="n001", client=None, **fields):
    now = server.fleet.clock()
    usual = {"id": str(uuid.uuid4()), "time": to_datetime(now).isoformat(), "seq": int(now * 1e3)}
    body = usual | {"node": node, "same_as": same_as} | fields
    return (client or server.operator).post("/api/v1/heartbeats", json=body)


def history(server):
    return server.get("nodes/n001/history", limit=1000)["history"][::-1]


def clocks(mhz):
    return {"gpus": {"names": ["a", "b"], "busy_pct": [99, 99], "mhz": [mhz, 1900]}}


def test_heartbeats_keep_a_node_current_and_it_is_unknown_once_they_stop(server):
    first = server.post(findings=[finding("warn")], **AGENT)
    for _ in range(3):
        server.run_for(200)
        update_due_statuses(server.fleet)
        receipt = beat(server, first["id"])
        assert (receipt.status_code, receipt.json() | {"id": first["id"]}) == (201, first)
    assert server.state() == "degraded"
    server.run_for(302)
    update_due_statuses(server.fleet)
    assert beat(server, first["id"], backlog=True).json()["state"] == "unknown"
    assert beat(server, first["id"]).json()["state"] == "degraded"
    changes = [entry["message"].split(":")[0] for entry in server.get("audit")["audit"][::-1]]
    assert changes == ["unknown -> degraded", "degraded -> unknown", "unknown -> degraded"]


def test_the_server_asks_for_a_report_that_it_lacks_or_that_is_not_the_nodes_check_run(server):
    own = server.post(findings=[finding("fail")], **AGENT)["id"]
    others = server.post("n002", findings=[finding("pass")], **AGENT)["id"]
    benchmark = server.post(measurements=[busbw(300)])["id"]
    heartbeat = beat(server, own).json()["id"]
    for same_as in (str(uuid.uuid4()), others, benchmark, heartbeat):
        assert beat(server, same_as).status_code == 409
    stranger = server.client(server.token("agent", "n002"))
    assert beat(server, own, client=stranger).status_code == 403
    assert (server.state(), len(history(server))) == ("blocked", 3)


def test_a_heartbeat_is_stored_once_and_listed_as_the_report_that_it_replaced(server):
    first, repeat = server.post(findings=[finding("pass")], **AGENT)["id"], report_json(seq=2)
    for status in (201, 200):
        assert beat(server, first, id=repeat["id"], telemetry=clocks(1500)).status_code == status
    assert server.operator.post("/api/v1/reports", json=repeat).status_code == 200
    whole, brief = history(server)
    assert (brief["same_as"], brief["report"]["id"]) == (first, repeat["id"])
    assert brief["report"]["findings"] == whole["report"]["findings"]
    assert brief["report"]["telemetry"]["gpus"]["mhz"] == [1500, 1900]


def test_a_slow_job_is_diagnosed_from_the_telemetry_in_heartbeats(server):
    start = {"job": "7", "event": "start", "time": to_datetime(server.fleet.clock()).isoformat()}
    names = "n001", "n002", "n003"
    ids = [server.post(n, findings=[finding("pass")], jobs=[start], **AGENT)["id"] for n in names]
    for _ in range(4):
        server.run_for(60)
        for name, same_as in zip(names, ids, strict=True):
            beat(server, same_as, name, telemetry=clocks(1200 if name == "n002" else 1900))
    assert server.get("jobs/7/diagnosis")["exclude"] == "n002"
    assert len(server.get("jobs")["jobs"]) == len(names)


def test_a_hooks_partial_report_does_not_make_an_old_warning_look_new(server):
    first = server.post(findings=[finding("warn", "gpu.throttling")], **AGENT)["id"]
    server.post(findings=[finding("pass")], boot_id="b1", seq=2, agent={})
    server.run_for(2)
    start = to_datetime(server.fleet.clock()).isoformat()
    server.run_for(60)
    beat(server, first)
    (suspect,) = server.get("jobs/7/diagnosis", nodes="n001", start=start)["suspects"]
    assert [sign["kind"] for sign in suspect["signs"]] == ["already"]


@pytest.mark.slow
def test_heartbeats_are_thinned_after_two_days_and_the_last_report_outlives_them(server):
    def kept_after(days):
        with server.database.write() as connection:
            older = tables.uptime.c.seconds_up + days * DAY
            connection.execute(update(tables.uptime).values(seconds_up=older))
        while prune(server.fleet):
            pass
        return [entry["report"]["id"] for entry in history(server)]

    whole = [server.post(findings=[finding("pass")], **AGENT | {"seq": n})["id"] for n in (1, 2)]
    beats = []
    for _ in range(25):
        server.run_for(60)
        beats.append(beat(server, whole[1]).json()["id"])
    assert kept_after(1.9) == whole + beats
    assert kept_after(0.2) == [*whole, beats[9], beats[19]]
    assert kept_after(5) == whole
    assert [each["status"] for each in server.get("nodes/n001")["findings"]] == ["pass"]
