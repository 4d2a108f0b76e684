"""The doctor, the commands, the pages and the metrics, with a real Kubernetes API server."""

import re
import socket
from types import SimpleNamespace

import pytest

from preflight.scheduler.kubernetes.objects import Toleration
from preflight.scheduler.kubernetes.tolerations import tolerates_our_taint
from preflight_cli.doctor import diagnosis
from tests.support.chart import install_chart
from tests.support.kubernetes import TAINT
from tests.support.processes import preflight, wait_for
from tests.support.reports import finding
from tests.support.server import Server

NOW = 1_800_000_000.0
DAEMON_SETS = "/apis/apps/v1/namespaces/default/daemonsets"
MODULES = "/apis/kmm.sigs.x-k8s.io/v1beta1/namespaces/default/modules"
OURS = {"key": TAINT, "operator": "Exists", "effect": "NoSchedule"}
NOT_KUBERNETES = re.compile(
    r"slurm|scontrol|sinfo|srun|burn-in|prolog|\bhooks\b|systemctl|journalctl"
    r"|sbatch|salloc|--exclude|--nodelist",
    re.I,
)


@pytest.mark.parametrize(
    ("toleration", "expected"),
    [
        (OURS, True),
        ({"operator": "Exists"}, True),
        ({"operator": "Exists", "effect": "NoSchedule"}, True),
        ({"key": TAINT}, True),
        ({"key": TAINT, "operator": "Equal", "value": "", "effect": ""}, True),
        ({"operator": "Exists", "effect": "NoExecute"}, False),
        ({"key": TAINT, "operator": "Exists", "effect": "PreferNoSchedule"}, False),
        ({"key": TAINT, "value": "true"}, False),
        ({"key": TAINT, "operator": "Gt", "value": "0"}, False),
        ({"key": "amd-gpu-unhealthy", "operator": "Exists"}, False),
    ],
)
def test_tolerations_match_as_in_kubernetes(toleration, expected):
    assert tolerates_our_taint([Toleration(key="other"), Toleration(**toleration)]) == expected


@pytest.fixture(scope="module")
def servers_kubeconfig(control_plane):
    install_chart(control_plane)
    control_plane.call("DELETE", "/apis/apps/v1/namespaces/preflight/daemonsets")
    for name in ("n1", "n2", "n3"):
        control_plane.add_node(name)
    return control_plane.kubeconfig(control_plane.token("preflight", "preflight-server"), "server")


@pytest.fixture
def cluster(control_plane, servers_kubeconfig, monkeypatch):
    """The control plane with no DaemonSet, as the server's role sees it. No server answers."""
    control_plane.call("DELETE", DAEMON_SETS)
    monkeypatch.setenv("KUBECONFIG", str(servers_kubeconfig))
    monkeypatch.setenv("PREFLIGHT_BENCH", "false")
    monkeypatch.setattr("preflight_cli.doctor.server.time", SimpleNamespace(time=lambda: NOW))
    monkeypatch.setattr("preflight_cli.doctor.server.CLOCK_WARN_SECONDS", 3600)
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PREFLIGHT_SERVER", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        yield control_plane


@pytest.fixture
def server(cluster, tmp_path, monkeypatch):
    """A server that has read the nodes. Only it has credentials, and commands have a reader's."""
    with Server(tmp_path, True, NOW, kubernetes=True, mode="enforce", debounce=0) as running:
        monkeypatch.setenv("KUBECONFIG", "/dev/null")
        monkeypatch.setenv("PREFLIGHT_SERVER", running.url)
        monkeypatch.setenv("PREFLIGHT_TOKEN", running.token("reader"))
        wait_for(lambda: not running.get("drains")["slurm_trouble"], "the first reading")
        yield running


def add_daemon_set(cluster, name, image="private/mirror", owner=None, **spec):
    labels = {"name": name}
    pod = {"containers": [{"name": "main", "image": image}]} | spec
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    cluster.call("POST", DAEMON_SETS, {"metadata": metadata(name, owner), "spec": spec})


def metadata(name, owner):
    reference = {"apiVersion": "example.org/v1", "kind": owner, "name": "gpus", "uid": "1"}
    return {"name": name, "ownerReferences": [reference] if owner else []}


def diagnose(*parts):
    """Return the findings of these parts as text. No finding may name Slurm or systemd."""
    found = diagnosis.diagnose().findings
    lines = [f"{each.status.value} {each.part}: {each.message} {each.remedy}" for each in found]
    assert list(filter(NOT_KUBERNETES.search, lines)) == []
    return [line for line, each in zip(lines, found, strict=True) if each.part in parts]


def statuses(*parts):
    return [line.partition(":")[0] for line in diagnose(*parts)]


@pytest.mark.slow
def test_the_vendors_daemon_sets_are_told_from_their_neighbours(cluster, server):
    plugin, nvidia = "rocm/k8s-device-plugin", "nvcr.io/nvidia"
    account = {"serviceAccountName": "amd-gpu-operator-kmm-device-plugin"}
    expected = {}
    for purpose, name, options in [
        ("agent", "checks", {"serviceAccountName": "preflight-agent"}),
        ("device plugin", "amdgpu-device-plugin-daemonset", {}),
        ("device plugin", "gpus-device-plugin", account),
        ("device plugin", "gpus-dra-driver", {"image": "rocm/k8s-gpu-dra-driver:latest"}),
        ("device plugin", "renamed", {"image": plugin}),
        ("device plugin", "nvidia-device-plugin-daemonset", {}),
        ("device plugin", "nvidia-dra-driver-kubelet-plugin", {}),
        ("driver", "nvidia-driver-daemonset", {}),
        ("driver", "nvidia-gpu-driver-ubuntu22.04-7c9d", {}),
        ("driver", "nvidia-container-toolkit-daemonset", {}),
        ("driver", "nvidia-operator-validator", {}),
        (None, "gpus-node-labeller", {"image": f"{plugin}:labeller-latest"}),
        (None, "gpu-feature-discovery", {"image": f"{nvidia}/k8s-device-plugin:v0.17.0"}),
        (None, "nvidia-dcgm-exporter", {}),
        (None, "sriov-device-plugin", {"image": f"{nvidia}/sriov-network-device-plugin:v3"}),
    ]:
        add_daemon_set(cluster, name, **options)
        expected |= {name: purpose} if purpose else {}
    found = server.get("tolerations")["workloads"]
    assert {each["name"]: each["purpose"] for each in found} == expected


@pytest.mark.slow
def test_the_servers_settings_are_enough_and_finding_nothing_is_no_pass(cluster, monkeypatch):
    monkeypatch.setenv("PREFLIGHT_KUBERNETES", "true")
    assert statuses("server", "tolerations") == ["fail server", *["unknown tolerations"] * 3]
    add_daemon_set(cluster, "nvidia-driver-daemonset", owner="ClusterPolicy")
    add_daemon_set(cluster, "nvidia-device-plugin-daemonset", tolerations=[OURS])
    plugin, driver, agent = diagnose("tolerations")
    assert (plugin[:4], driver[:4], agent[:7]) == ("pass", "fail", "unknown")
    assert f"key: {TAINT}" in driver
    assert "spec.daemonsets.tolerations" in driver


@pytest.mark.slow
def test_a_driver_that_kmm_loads_is_read_from_its_module(cluster, monkeypatch):
    monkeypatch.setenv("PREFLIGHT_KUBERNETES", "true")
    selector = {"kmm.node.kubernetes.io/default.gpus.ready": ""}
    plugin = "gpus-device-plugin", "rocm/k8s-device-plugin:latest", "DeviceConfig"
    add_daemon_set(cluster, *plugin, nodeSelector=selector)
    assert statuses("tolerations")[:2] == ["fail tolerations", "unknown tolerations"]
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "group": "kmm.sigs.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "Module", "plural": "modules"},
        "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}],
    }
    body = {"metadata": {"name": "modules.kmm.sigs.x-k8s.io"}, "spec": definition}
    cluster.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", body)
    module = {"apiVersion": "kmm.sigs.x-k8s.io/v1beta1", "kind": "Module", "spec": {}}
    module["metadata"] = metadata("gpus", "DeviceConfig")
    wait_for(lambda: cluster.http.post(MODULES, json=module).is_success, "the Module's resource")
    monkeypatch.setenv("KUBECONFIG", str(cluster.admin_kubeconfig))
    plugin, driver, _ = diagnose("tolerations")
    assert "spec.devicePlugin.devicePluginTolerations" in plugin
    assert driver.startswith("fail")
    assert "spec.driver.tolerations" in driver


@pytest.mark.slow
def test_agents_and_readers_learn_it_from_the_servers_cache(cluster, server, monkeypatch):
    add_daemon_set(cluster, "preflight-agent", tolerations=[{"operator": "Exists"}])
    add_daemon_set(cluster, "amdgpu-device-plugin-daemonset")
    before = ["fail tolerations", "pass tolerations", "skip tolerations"]
    assert statuses("agent", "nodes", "tolerations") == ["skip agent", "warn nodes", *before]
    patch = {"spec": {"template": {"spec": {"tolerations": [OURS]}}}}
    cluster.call("PATCH", f"{DAEMON_SETS}/amdgpu-device-plugin-daemonset", patch)
    monkeypatch.setenv("PREFLIGHT_TOKEN", server.token("agent", "n[1,9]"))
    monkeypatch.setenv("PREFLIGHT_NODE", "n1")
    assert statuses("name", "tolerations") == ["pass name", *before]
    server.set_date_ahead(10)
    monkeypatch.setenv("PREFLIGHT_NODE", "n9")
    assert statuses("name", "tolerations") == ["fail name", "pass tolerations", *before[1:]]


def test_a_pod_whose_server_is_down_is_not_taken_for_a_slurm_node(monkeypatch):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PREFLIGHT_SERVER", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        for key, value in {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "PATH": "/nowhere"}.items():
            monkeypatch.setenv(key, value)
        assert statuses("server", "tolerations") == ["fail server", "unknown tolerations"]


@pytest.mark.slow
def test_no_page_or_command_speaks_of_slurm(cluster, server):
    cluster.call("PATCH", "/api/v1/nodes/n2", {"spec": {"unschedulable": True}})
    server.post("n1", findings=[finding("fail")])
    server.post("n2", findings=[finding("pass")])
    server.post("n3", findings=[finding("pass")])
    server.set_date_ahead(31)
    wait_for(lambda: cluster.node("n1")["spec"].get("taints"), "the taint")
    pages = ["", "nodes/n1", "nodes/n2", "drains", "audit", "slow-job"]
    pages += ["admission?nodes=n1,n3", "pick?count=1"]
    pages += ["fabric", "acceptance?nodes=n2", "api/v1/acceptance?nodes=n2"]
    texts = [server.client().get(f"/{page}").raise_for_status().text for page in pages]
    texts += [preflight(command).stdout for command in ("status", "drains")]
    texts += [preflight("job", "1").stderr, preflight("admit", "n1,n3").stdout]
    assert all(texts)
    assert sum("nodeAffinity" in text for text in texts) == 4  # fleet, admission, pick and admit
    assert NOT_KUBERNETES.findall("".join(texts)) == []


@pytest.mark.slow
def test_an_api_server_that_is_down_is_our_failure(cluster, server):  # last, as it stays down
    assert "preflight_kubernetes_up 1.0" in server.operator.get("/metrics").text
    cluster.kill_api_server()
    server.set_date_ahead(31)
    wait_for(lambda: server.get("drains")["slurm_trouble"], "the failed reading")
    metrics = server.operator.get("/metrics").text
    assert "preflight_kubernetes_up 0.0" in metrics
    assert "slurm_up" not in metrics
    found = statuses("reconciler", "kubernetes", "tolerations")
    assert found == ["fail reconciler", "fail kubernetes", "unknown tolerations"]
