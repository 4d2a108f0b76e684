"""The server stores agents' snapshots within limits, and gives out the right one."""

import gzip
import io
import tarfile

import pytest
from sqlalchemy import update

from preflight.model.snapshots import MAX_SNAPSHOT_BYTES, MAX_SNAPSHOTS
from preflight_server.features.evidence import build_evidence
from preflight_server.store.backup import back_up
from preflight_server.store.snapshots import has_snapshot
from preflight_server.store.tables import snapshots
from preflight_server.tasks.retention import prune
from tests.support.reports import busbw, finding, snapshot_json
from tests.support.server import Server

pytestmark = pytest.mark.usefixtures("db")


def send(server, body, node="n001"):
    return server.operator.post(f"/api/v1/nodes/{node}/snapshots", json=body)


def upload(server, node="n001", **fields):
    response = send(server, snapshot_json(**fields), node)
    assert response.status_code == 201, response.text
    return response.json()["id"]


def stored(server, node="n001"):
    return [snapshot["id"] for snapshot in server.get(f"nodes/{node}/snapshots")["snapshots"]]


def default(server):
    return server.get("nodes/n001/snapshots")["default"]


def link(server, status, boot="a", node="n001", **fields):
    server.post(node, findings=[finding(status)], boot_id=boot, **fields)


def history(server, node="n001"):
    with tarfile.open(fileobj=io.BytesIO(build_evidence(server.fleet, node))) as tar:
        return tar.extractfile("history.txt").read().decode()


def test_a_repeated_upload_is_stored_once(server):
    link(server, "fail")
    body = snapshot_json(boot_id="a")
    first, second = send(server, body), send(server, body)
    assert (first.status_code, second.status_code, second.json()) == (201, 200, first.json())
    assert stored(server) == [body["id"]]
    questions = [("n001", "a", "rdma.link"), ("n001", "b", "rdma.link")]
    questions += [("n001", "a", "gpu.ecc"), ("n002", "a", "rdma.link")]
    with server.database.read() as connection:
        assert [has_snapshot(connection, *q) for q in questions] == [True, False, False, False]


def test_bad_uploads_are_refused(server):
    link(server, "fail")
    neighbour = server.client(server.token("agent", "n002"))
    assert neighbour.post("/api/v1/nodes/n001/snapshots", json=snapshot_json()).status_code == 403
    assert send(server, snapshot_json(), "n002").status_code == 404
    for change in ({"archive": "cGxhaW4="}, {"archive": "!"}, {"faults": []}, {"id": "../x"}):
        assert send(server, snapshot_json() | change).status_code == 422
    assert stored(server) == []
    assert build_evidence(server.fleet, "n001") is None
    assert server.operator.get("/api/v1/nodes/n001/evidence").status_code == 404


@pytest.mark.slow
def test_the_largest_snapshot_comes_back_as_it_was_sent_and_is_never_unpacked(server):
    link(server, "fail")
    damaged = b"\x1f\x8b".ljust(MAX_SNAPSHOT_BYTES, b"\xfb")
    assert send(server, snapshot_json(archive=damaged + b"x")).status_code == 422
    upload(server, archive=damaged)
    assert server.operator.get("/api/v1/nodes/n001/evidence").content.endswith(damaged)


def test_the_first_snapshot_stays_the_default_through_reboots_and_other_snapshots(server):
    link(server, "fail")
    first = upload(server, boot_id="a")
    for boot in "bc":
        link(server, "fail", boot)
        upload(server, boot_id=boot)
    others = [upload(server, component=f"ionic_{n}0", boot_id="c") for n in range(MAX_SNAPSHOTS)]
    assert (stored(server), default(server)) == ([first, *others[1:]], first)
    link(server, "pass", "d")
    assert default(server) == first


def test_a_later_fault_has_its_own_snapshot_or_none(server):
    link(server, "fail")
    upload(server, boot_id="a")
    link(server, "pass")
    server.set_date_ahead(7200)
    link(server, "fail")
    second = upload(server, boot_id="a")
    assert default(server) == second
    link(server, "pass")
    server.set_date_ahead(7200)
    server.post(findings=[finding("fail", "pcie.width")], boot_id="a")
    assert (default(server), build_evidence(server.fleet, "n001")) == (None, None)
    named = server.operator.get("/api/v1/nodes/n001/evidence", params={"snapshot": second})
    assert named.status_code == 200


def test_of_two_faults_the_one_that_decides_the_action_is_the_default(server):
    link(server, "fail")
    upload(server, boot_id="a")
    server.post(findings=[finding("fail", "gpu.presence", "node", action="reboot")], boot_id="a")
    lost_gpu = upload(server, check="gpu.presence", component="node", boot_id="a")
    assert default(server) == lost_gpu


def test_a_fault_that_the_server_never_saw_beats_a_link_that_was_training(server):
    link(server, "pass", "b")
    fault = upload(server, check="gpu.presence", boot_id="a", uptime=90_000)
    upload(server, boot_id="b", uptime=40)
    assert default(server) == fault


def test_a_full_server_deletes_only_the_snapshots_of_nodes_with_no_fault(server, monkeypatch):
    archive = gzip.compress(b"")
    monkeypatch.setattr("preflight_server.store.snapshots.MAX_TOTAL_BYTES", 2 * len(archive))
    for node, status in {"n001": "fail", "n002": "pass", "n003": "fail"}.items():
        link(server, status, node=node)
        upload(server, node, archive=archive)
    refusal = send(server, snapshot_json(archive=archive), "n002")
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "600")
    assert [len(stored(server, node)) for node in ("n001", "n002", "n003")] == [1, 0, 1]
    assert server.database.failing_since is None


def test_snapshots_expire_unless_their_node_has_a_fault(tmp_path):
    with Server(tmp_path, keep_days=1, keep_routine_days=1) as server:
        for node, status in {"n001": "fail", "n002": "pass"}.items():
            link(server, status, node=node)
            upload(server, node)
        with server.database.write() as connection:
            connection.execute(update(snapshots).values(stored_at=-2 * 86400))
        prune(server.fleet)
        assert [len(stored(server, node)) for node in ("n001", "n002")] == [1, 0]


def test_a_backup_holds_the_snapshots(server, db, tmp_path):
    link(server, "fail")
    upload(server, archive=(archive := gzip.compress(b"\xff" * 99)))
    (restored := tmp_path / "restored").mkdir()
    back_up(db, restored / "server.db")
    with Server(restored) as other:
        assert build_evidence(other.fleet, "n001").endswith(archive)


def test_the_history_follows_the_serial_number_and_gives_the_peers_figures(server):
    def nic(serial):
        return {"nics": [{"name": "ionic_3", "pci": "0000:09:00.0", "serial": serial}]}

    def measure(node, value, serial):
        result = busbw(value, metric="nicloop.bw", component="ionic_3")
        server.post(node, measurements=[result], inventory=nic(serial))

    measure("former", 311, "SN-4711")
    link(server, "fail", node="former", inventory=nic("SN-4711"))
    measure("former", 300, "SN-9000")
    for number in range(8):
        measure(f"peer{number}", 300, f"SN-100{number}")
    measure("n001", 291, "SN-4711")
    link(server, "fail", inventory=nic("SN-4711"))
    upload(server, boot_id="a", time="0001-01-01T00:00:00+12:00")
    server.operator.post("/api/v1/nodes/n001/block", json={"by": "ann", "reason": "ticket-77"})
    link(server, "pass", inventory=nic("SN-5000"))  # its replacement
    text = history(server)
    rows = [set(line.split()) for line in text.splitlines()]
    for expected in (
        {"SN-4711", "former", "0000:09:00.0"},
        {"SN-4711", "n001", "0000:09:00.0"},
        {"SN-4711", "former", "rdma.link"},
        {"nicloop.bw", "former", "311"},
        {"nicloop.bw", "291", "300", "-3.0%"},
    ):
        assert any(expected <= row for row in rows), (expected, text)
    assert "ticket-77" in text
    assert not any({"former", "300"} <= row for row in rows)
