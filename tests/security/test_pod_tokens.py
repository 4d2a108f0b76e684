"""Agents' service account tokens, reviewed by a real API server under the chart's role."""

import json
import time
import uuid
from contextlib import closing

import pytest
from pydantic import SecretStr

from preflight_agent.reporting.client import Client
from preflight_server.store.tokens import create_token
from tests.support.chart import install_chart
from tests.support.processes import preflight
from tests.support.reports import finding, report_json, snapshot_json
from tests.support.server import Server, database_url, open_test_database

pytestmark = pytest.mark.slow

NAMESPACE = "gpu-health"  # not the default, so that the server must find it out


@pytest.fixture(scope="module")
def kubeconfig(control_plane):
    install_chart(control_plane, NAMESPACE)
    control_plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": "preflight"}})
    account = {"metadata": {"name": "preflight-agent"}}
    control_plane.call("POST", "/api/v1/namespaces/preflight/serviceaccounts", account)
    for node in "n001", "n002":
        control_plane.add_node(node)
    return control_plane.kubeconfig(control_plane.token(NAMESPACE, "preflight-server"), "server")


@pytest.fixture
def server(tmp_path, monkeypatch, kubeconfig):
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    with Server(tmp_path, now=time.time(), kubernetes=True) as running:
        yield running


@pytest.fixture
def pod_token(control_plane, kubeconfig):
    """Creates a pod, and returns the token that its kubelet would ask for."""

    def create(node="n001", namespace=NAMESPACE, account="preflight-agent", pod=None, **spec):
        pod, containers = pod or str(uuid.uuid4()), [{"name": "agent", "image": "agent"}]
        pod_spec = {"nodeName": node, "serviceAccountName": account, "containers": containers}
        body = {"metadata": {"name": pod}, "spec": pod_spec}
        control_plane.call("POST", f"/api/v1/namespaces/{namespace}/pods", body)
        usual = {"audiences": ["preflight"], "boundObjectRef": {"kind": "Pod", "name": pod}}
        return control_plane.token(namespace, account, **usual | spec)

    return create


def report_status(server, token, node="n001"):
    return server.client(token).post("/api/v1/reports", json=report_json(node)).status_code


def statuses_of_agent_routes(client, node):
    report = report_json(node, seq=1, findings=[finding("pass")])
    heartbeat = {"id": str(uuid.uuid4()), "node": node, "time": report["time"], "seq": 2}
    requests = [
        ("POST", "reports", report),
        ("POST", "heartbeats", heartbeat | {"same_as": report["id"]}),
        ("POST", f"nodes/{node}/leave", {"report": report, "job": "7"}),
        ("POST", f"nodes/{node}/snapshots", snapshot_json()),
        ("GET", f"nodes/{node}/standing", None),
        ("GET", f"nodes/{node}/profile", None),
        ("PUT", f"nodes/{node}/bench-slot", None),
        ("DELETE", f"nodes/{node}/bench-slot", None),
    ]
    return {
        client.request(method, f"/api/v1/{path}", json=body).status_code
        for method, path, body in requests
    }


def test_a_pods_token_acts_for_its_own_node_and_no_other(server, pod_token):
    agent = server.client(pod_token("n001"))
    assert statuses_of_agent_routes(agent, "n001") == {200, 201}
    assert statuses_of_agent_routes(agent, "n002") == {403}
    assert (server.state("n001"), server.state("n002")) == ("healthy", "unknown")
    assert agent.get("/api/v1/nodes/n001/standing").json()["is_own_token"]
    assert agent.get("/api/v1/nodes").status_code == agent.get("/metrics").status_code == 403
    assert report_status(server, server.token("agent", "n002"), "n002") == 201


def test_every_other_token_is_refused(server, pod_token):
    for_n001, for_n002 = pod_token("n001").split("."), pod_token("n002").split(".")
    tokens = {
        "another audience": pod_token(audiences=["vault"]),
        "the API server's audience": pod_token(audiences=None),
        "another account": pod_token(account="preflight-server"),
        "another namespace": pod_token(namespace="preflight"),
        "no pod": pod_token(boundObjectRef=None),
        "a node, but no pod": pod_token(boundObjectRef={"kind": "Node", "name": "n001"}),
        "a pod on no node": pod_token(node=None),
        "another token's signature": ".".join([*for_n001[:2], for_n002[2]]),
        "no claims": "eyJ.a.a",
    }
    statuses = {case: report_status(server, token) for case, token in tokens.items()}
    assert statuses == dict.fromkeys(tokens, 401)
    assert report_status(server, ".".join(for_n001)) == 201  # from the same address


def test_an_outage_stops_only_new_and_expired_tokens(server, control_plane, pod_token):
    known, deleted, new = pod_token(), pod_token(pod="deleted"), pod_token()
    short_lived = pod_token(expirationSeconds=600)

    def statuses():
        return [report_status(server, token) for token in (known, deleted, short_lived)]

    assert statuses() == [201, 201, 201]
    path = f"/api/v1/namespaces/{NAMESPACE}/pods/deleted"
    control_plane.call("DELETE", path, gracePeriodSeconds=0)
    control_plane.kill_api_server()
    try:
        server.set_date_ahead(900)
        assert statuses() == [201, 201, 503]
        assert report_status(server, new) == 503
    finally:
        control_plane.start_api_server()
    server.set_date_ahead(180)
    assert [report_status(server, token) for token in (known, deleted, new)] == [201, 401, 201]


def test_the_command_reports_with_a_token_file(control_plane, pod_token, processes, node, tmp_path):
    """The server is no service account here, so its agents are in the namespace `preflight`."""
    with open_test_database(tmp_path) as database, database.write() as connection:
        reader = create_token(connection, "reader")
    env = {"KUBECONFIG": control_plane.admin_kubeconfig, "PREFLIGHT_DB": database_url(tmp_path)}
    _, url = processes.start_server("--kubernetes", env=env)
    (file := tmp_path / "token").write_text(pod_token(namespace="preflight"))
    env = {"PREFLIGHT_SERVER": url, "PREFLIGHT_TOKEN_FILE": file}
    done = preflight("healthcheck", "--root", node.root, env=env)
    assert done.returncode == 0, done.stderr
    with closing(Client(url, SecretStr(reader))) as client:
        assert json.loads(client.request("GET", "nodes/n001"))["state"] == "healthy"
