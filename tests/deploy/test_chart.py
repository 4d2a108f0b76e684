"""The Helm chart, on a real API server. No kubelet runs: containers' commands run on this host."""

import json
import os
from pathlib import Path

import pytest
import yaml

from preflight.checks.profile_loading import read_profile_groups
from preflight.model.settings import Settings
from preflight.version import __version__
from preflight_cli.settings import load_settings
from tests.support.chart import (
    AGENT,
    CHART,
    CORE,
    SERVER,
    SERVICE,
    Container,
    install_chart,
    pod_of,
    start_server,
)
from tests.support.kubernetes import TAINT, program
from tests.support.manual import blocks
from tests.support.messages import mentions
from tests.support.processes import REPO, run, wait_for

pytestmark = pytest.mark.slow

GUIDE = REPO / "docs/guides/install-on-kubernetes.md"
CA = "-----BEGIN CERTIFICATE-----\nours\n-----END CERTIFICATE-----\n"
VALUES = {
    "nodeSelector": {"gpu": True},
    "topologyLabels": ["example.org/rack"],
    "profiles": "[common.host]\ncpus = 9999\n",
    "jobNamespaces": ["default"],
    "server": {"settings": {"max_benchmarks": 0, "host": "127.0.0.1", "debounce": 0}},
    "agent": {"settings": {"interval": 1, "bench": False, "scripts": {"fans": "true"}}},
}


@pytest.fixture(scope="module")
def cluster(control_plane):
    install_chart(control_plane)
    return control_plane


def volume_of(pod, name):
    return next(volume for volume in pod["spec"]["volumes"] if volume["name"] == name)


def test_the_chart_lints_and_has_our_version():
    done = run(program("helm"), "lint", "--strict", CHART)
    assert done.returncode == 0, done.stdout
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"mode": "enforcing"}, "enforce"),
        ({"agent": {"images": "x"}}, "images"),
        ({"server": {"settings": {"enforce_node": "n001"}}}, "enforce_node"),
        ({"agent": {"settings": {"bench_intervall": 1}}}, "bench_intervall"),
        ({"server": {"replicas": 2}}, "postgresql.secretName"),
        ({"server": {"settings": {"mode": "enforce"}}}, "`mode`"),
        ({"server": {"settings": {"webhook": "https://chat.example.org/a"}}}, "PREFLIGHT_WEBHOOK"),
        ({"agent": {"settings": {"token": "pf_a"}}}, "`token`"),
        ({"tls": {"secretName": "ours"}}, "tls.ca"),
        ({"tls": {"secretName": "ours", "ca": f"{CA}-----BEGIN PRIVATE KEY-----"}}, "tls.ca"),
    ],
)
def test_a_wrong_value_is_named(values, named):
    done = run(program("helm"), "template", CHART, "--values=-", input=json.dumps(values))
    assert done.returncode != 0
    assert named in done.stderr


def test_the_charts_schema_knows_every_setting():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert schema["definitions"]["settings"]["propertyNames"]["enum"] == sorted(
        Settings.model_fields
    )


@pytest.mark.parametrize("nodes", [[], ["ip-10-0-1-2.ec2.internal", "n[001-016]"]])
def test_the_guides_values_give_settings_and_a_profile_that_load(nodes, tmp_path):
    values = yaml.safe_load(blocks("yaml", [GUIDE])[0])
    values["server"]["settings"]["enforce_nodes"] = nodes
    done = run(program("helm"), "template", CHART, "--values=-", input=json.dumps(values))
    rendered = filter(None, yaml.safe_load_all(done.stdout))
    (files,) = (each["data"] for each in rendered if "profiles.toml" in each.get("data", ()))
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert len(load_settings(tmp_path / "preflight.toml").enforce_nodes) == (17 if nodes else 0)
    assert read_profile_groups(tmp_path / "profiles.toml")


def test_an_upgrade_keeps_the_certificate_and_restarts_only_what_it_changes(cluster):
    def state():
        secret = cluster.call("GET", f"{CORE}/secrets/preflight-generated-tls")["data"]
        return secret, pod_of(cluster, SERVER), pod_of(cluster, AGENT)

    def changes(**values):
        before = state()
        install_chart(cluster, **values)
        return [old != new for old, new in zip(before, state(), strict=True)]

    assert changes() == [False, False, False]
    assert changes(mode="enforce", profiles="# one") == [False, True, False]
    agent = {"settings": {"interval": 30}}
    assert changes(mode="enforce", profiles="# two", agent=agent) == [False, False, True]


def test_the_agent_has_no_rights_and_the_server_only_those_that_it_needs(cluster):
    def rights(account, namespace):
        path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
        user = {"Impersonate-User": f"system:serviceaccount:preflight:{account}"}
        review = cluster.http.post(path, json={"spec": {"namespace": namespace}}, headers=user)
        rules = review.json()["status"]["resourceRules"]
        return {f"{v} {r}" for rule in rules for v in rule["verbs"] for r in rule["resources"]}

    everywhere = {"get nodes", "list nodes", "patch nodes", "patch nodes/status", "list pods"}
    everywhere |= {"create tokenreviews", "list daemonsets", "get modules"}
    for namespace, more in (("preflight", set()), ("default", {"create events"})):
        anybodys = rights("nobody", namespace)
        assert rights("preflight-agent", namespace) == anybodys
        assert rights("preflight-server", namespace) - anybodys == everywhere | more


def test_the_servers_pod_meets_the_restricted_security_standard(cluster):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": "strict", "labels": labels}})

    def create(workload):
        pod = {"metadata": {"name": "pod"}, "spec": pod_of(cluster, workload)["spec"]}
        return cluster.http.post("/api/v1/namespaces/strict/pods?dryRun=All", json=pod).status_code

    assert [create(SERVER), create(AGENT)] == [201, 403]


def test_an_agent_lands_on_a_tainted_node_and_its_report_taints_it(cluster, processes, tmp_path):
    install_chart(cluster, mode="enforce", **VALUES)
    taints = [{"key": key, "effect": "NoSchedule"} for key in (TAINT, "amd.com/gpu")]
    cluster.add_node("n001", {"gpu": "true"}, taints)
    cluster.add_node("cpu1")
    for started in (cluster.start_controllers("daemonset"), cluster.start_scheduler()):
        processes.callback(started.stop)

    def bound_pods():
        return [p for p in cluster.call("GET", f"{CORE}/pods")["items"] if "nodeName" in p["spec"]]

    (pod,) = wait_for(bound_pods, "the agent's pod to be bound", 120)
    assert pod["spec"]["nodeName"] == "n001"
    assert len(cluster.call("GET", f"{CORE}/pods")["items"]) == 1
    assert not pod["spec"]["automountServiceAccountToken"]
    assert not any("secret" in volume for volume in pod["spec"]["volumes"])
    assert pod["spec"]["containers"][0]["resources"]["requests"].keys() == {"cpu", "memory"}

    cluster.call("PATCH", "/api/v1/nodes/n001", {"spec": {"taints": []}})
    server, api = start_server(cluster, processes, tmp_path)
    assert api.get("/healthz", extensions={"sni_hostname": SERVICE}).status_code == 200
    agent = Container(cluster, pod, tmp_path / "agent", api.base_url.port)
    assert agent.env["PREFLIGHT_HOST_PID"] == "1"
    host = processes.start("host", "sleep", "300").process
    env = agent.env | {"PREFLIGHT_HOST_PID": host.pid, "PREFLIGHT_SCONTROL": "/bin/false"}
    processes.start("agent", *agent.command, env=env)

    # The profile expects more CPUs than this machine has.
    (taint,) = wait_for(lambda: cluster.node("n001")["spec"].get("taints"), "the taint", 120)
    assert taint["key"] == TAINT
    assert mentions(api.get("/api/v1/nodes/n001").text, "host.cpus", "site.fans")

    # The guide's commands see the taint, and remove every trace of it.
    waited = cluster.run("kubectl", "wait", "--for=condition=PreflightUnhealthy", "node/n001")
    assert waited.returncode == 0, waited.stderr
    server.stop()
    removal = blocks("sh", [GUIDE])[-1].partition("\n")[2]  # but for its `helm uninstall`
    path = f"{Path(program('kubectl')).parent}:{os.environ['PATH']}"
    run("bash", "-c", removal, env={"KUBECONFIG": cluster.admin_kubeconfig, "PATH": path})
    node = cluster.node("n001")
    assert not node["spec"].get("taints")
    assert "PreflightUnhealthy" not in [
        each["type"] for each in node["status"].get("conditions", ())
    ]


def test_postgresql_and_our_own_certificate_replace_the_volume_and_the_generated_one(
    cluster, postgres, processes, tmp_path
):
    files = {name: tmp_path / name for name in ("tls.crt", "tls.key")}
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ours"
    names = (
        "-addext",
        "subjectAltName=IP:127.0.0.1",
        "-addext",
        "keyUsage=digitalSignature,keyCertSign",
    )
    run("openssl", *request.split(), *names, "-out", files["tls.crt"], "-keyout", files["tls.key"])
    tls = {name: path.read_text() for name, path in files.items()}
    for name, data in {"ours": tls, "db": {"url": postgres.empty_database()}}.items():
        cluster.call("POST", f"{CORE}/secrets", {"metadata": {"name": name}, "stringData": data})
    values = VALUES | {
        "tls": {"secretName": "ours", "ca": tls["tls.crt"]},
        "postgresql": {"secretName": "db"},
        "server": VALUES["server"] | {"replicas": 2},
    }
    install_chart(cluster, **values)
    assert cluster.call("GET", SERVER)["spec"]["replicas"] == 2
    assert "emptyDir" in volume_of(pod_of(cluster, SERVER), "state")
    assert cluster.http.get(f"{CORE}/secrets/preflight-generated-tls").status_code == 404
    _, api = start_server(cluster, processes, tmp_path)
    assert api.get("/api/v1/nodes").status_code == 200
    assert not list(tmp_path.rglob("server.db"))


def test_the_database_survives_an_uninstall_and_the_next_install_uses_it(cluster):
    claim = f"{CORE}/persistentvolumeclaims/preflight-server"
    install_chart(cluster)
    uid = cluster.call("GET", claim)["metadata"]["uid"]
    assert cluster.run("helm", "uninstall", "preflight", "--namespace=preflight").returncode == 0
    install_chart(cluster)
    metadata = cluster.call("GET", claim)["metadata"]
    assert (metadata["uid"], metadata.get("deletionTimestamp")) == (uid, None)
    source = volume_of(pod_of(cluster, SERVER), "state")["persistentVolumeClaim"]
    assert source["claimName"] == metadata["name"]
