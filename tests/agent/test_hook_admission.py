"""PrologSlurmctld. A refusal requeues the job, so anything but a drain must admit."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.checking import inspect
from tests.support.hooks import Hook, assert_admitted
from tests.support.messages import in_order, mentions


@pytest.fixture
def hook(tmp_path):
    hook = Hook(tmp_path / "hook")
    hook.environment["SLURM_JOB_NODELIST"] = "n[001-004]"
    return hook


@pytest.fixture
def fake_server(hook):
    """A server that notes each question, and says that n002 is being drained."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.asked.append((self.path, self.headers["Authorization"], question["nodes"]))
            self.send_response(server.status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            for _ in range(server.half_seconds):
                self.wfile.write(b" ")
                time.sleep(0.5)
            self.wfile.write(server.body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.status, server.half_seconds = [], 200, 0
        server.body = b'{"admit": false, "exclude": "n[002-003]", "draining": "n002"}'
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None
        hook.config.write_text(f'server = "{server.url}/"\ntoken = "secret"\n')
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_one_call_asks_about_the_whole_allocation_and_a_drain_refuses_it(hook, fake_server):
    done = hook.run(hook.slurmctld, SLURM_NODELIST="n009", http_proxy=fake_server.url)
    assert done.returncode == 1
    assert mentions(hook.syslog.read_text(), "job 41", "refused", "n002")
    hook.run(hook.slurmctld, SLURM_JOB_NODELIST="", SLURM_NODELIST="n009")
    path = "/api/v1/admission"  # a proxy would be given the whole URL
    assert fake_server.asked == [(path, "Bearer secret", nodes) for nodes in ("n[001-004]", "n009")]
    assert hook.updates() == []


def test_the_user_is_told_each_reason_and_what_to_exclude(hook, fake_server):
    reasons = {"n001": [], "n002": ["gpu.ecc: 2 errors", "later"], "n003": ["rdma.link: DOWN"]}
    nodes = {name: {"admit": not why, "reasons": why} for name, why in reasons.items()}
    answer = json.loads(fake_server.body) | {"nodes": nodes}
    fake_server.body = json.dumps(answer).encode()
    assert hook.run(hook.slurmctld).returncode == 1
    (call,) = hook.scontrol_calls.read_text().splitlines()
    assert in_order(call, "notify 41", "n002", "gpu.ecc", "n003", "rdma.link")
    assert (call.split()[-1], "n001" in call) == ("--exclude=n[002-003]", False)


@pytest.mark.slow
def test_a_node_that_is_blocked_but_not_being_drained_is_admitted(hook, server, node):
    node.set_port("ionic_3", up=False)
    assert server.operator.post(
        "/api/v1/reports", json=json.loads(inspect(node).to_json())
    ).is_success
    assert server.operator.get("/api/v1/admission?nodes=n001").json()["exclude"] == "n001"
    hook.config.write_text(f'server = "{server.url}"\ntoken = "{server.token("reader")}"\n')
    done = hook.run(hook.slurmctld)
    assert (done.returncode, done.stderr) == (0, "")
    assert_admitted(hook.run(hook.slurmctld, PREFLIGHT_TOKEN="wrong"), "reader")


def test_a_job_is_not_requeued_for_ever(hook, fake_server):
    assert hook.run(hook.slurmctld, SLURM_JOB_RESTART_COUNT="2").returncode == 1
    assert_admitted(hook.run(hook.slurmctld, SLURM_JOB_RESTART_COUNT="3"), "after 3 requeues")


@pytest.mark.parametrize("status", [307, 422, 500])
def test_an_error_or_a_redirect_admits(hook, fake_server, status):
    fake_server.status = status
    assert_admitted(hook.run(hook.slurmctld), str(status))
    assert len(fake_server.asked) == 1


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"draining": true}', b'{"admit": false}'])
def test_a_response_from_another_program_admits(hook, fake_server, body):
    fake_server.body = body
    assert_admitted(hook.run(hook.slurmctld), "Preflight server")


def test_an_answer_that_trickles_in_is_not_waited_for(hook, fake_server):
    fake_server.half_seconds = 8
    assert_admitted(hook.run(hook.slurmctld), "2 s")


@pytest.mark.slow
def test_our_own_failures_admit_and_never_show_the_token(hook, fake_server):
    for changes, expected_text in [
        ({"SLURM_JOB_NODELIST": ""}, "no node"),
        ({"PREFLIGHT_CONFIG": str(hook.folder / "gone.toml")}, "gone.toml"),
        ({"PREFLIGHT_TOKEN": "secret\nsecret"}, "characters"),
        ({"PREFLIGHT_SERVER": "head:8420"}, "http://head:8420"),
        ({"PREFLIGHT_SERVER": fake_server.url.replace("http", "https")}, "tls_cert"),
    ]:
        assert_admitted(hook.run(hook.slurmctld, **changes), expected_text)
    (hook.config.parent / "off").touch()
    assert_admitted(hook.run(hook.slurmctld), f"{hook.config.parent}/off")
    assert "secret" not in hook.syslog.read_text()
    assert fake_server.asked == []
