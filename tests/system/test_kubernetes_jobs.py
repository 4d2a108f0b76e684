"""The example of an Indexed Job, and `pick`, on a real control plane. No container runs."""

import json

import pytest
import yaml

from preflight.fabric.startup import read_rank_info
from tests.support.kubernetes import PODS
from tests.support.pods import EXAMPLES, environment
from tests.support.processes import preflight, wait_for
from tests.support.reports import finding
from tests.support.server import Server

pytestmark = pytest.mark.slow

JOB = "/apis/batch/v1/namespaces/default/jobs/train"


def test_the_job_controller_gives_the_examples_pods_their_ranks_and_a_fault_fails_the_job(
    control_plane,
):
    done = control_plane.run("kubectl", "apply", "--filename", EXAMPLES / "indexed-job.yaml")
    assert (done.returncode, done.stderr) == (0, "")
    control_plane.start_controllers("job")
    service = control_plane.call("GET", "/api/v1/namespaces/default/services/train")
    selector = ",".join(map("=".join, service["spec"]["selector"].items()))

    def all_pods():
        pods = control_plane.call("GET", PODS, labelSelector=selector)["items"]
        return len(pods) == 4 and sorted(pods, key=lambda pod: pod["spec"]["hostname"])

    pods = wait_for(all_pods, "the Job's pods", timeout=120)
    first = f"{pods[0]['spec']['hostname']}.{service['metadata']['name']}"
    for rank, pod in enumerate(pods):
        variables = environment(pod["spec"]["initContainers"][0], "n1", **pod["metadata"])
        found = read_rank_info(variables, variables["PREFLIGHT_NODE"])
        assert (found.node_rank, found.node_count, found.candidates[0].host) == (rank, 4, first)
        assert pod["spec"]["subdomain"] == service["metadata"]["name"]

    failed = {"name": "preflight", "state": {"terminated": {"exitCode": 1}}}
    status = {"phase": "Failed", "initContainerStatuses": [failed]}
    control_plane.call("PATCH", f"{PODS}/{pods[1]['metadata']['name']}/status", {"status": status})
    conditions = wait_for(
        lambda: control_plane.call("GET", JOB)["status"].get("conditions"), "the Job to fail"
    )
    assert conditions[0]["reason"] == "PodFailurePolicy"


def test_pick_follows_node_labels_and_the_scheduler_follows_pick(
    control_plane, tmp_path, monkeypatch
):
    control_plane.clear()
    # Each block has an r1, but only one rack has two nodes to give.
    places = {
        "10.0.0.1": ("A_1", "r1"),
        "10.0.0.2": ("b.2", "r1"),
        "10.0.0.3": ("A_1", "r1"),  # cordoned
        "gpu-3.eu.internal": ("b.2", "r2"),
        "gpu-4.eu.internal": ("A_1", "r2"),
        "gpu-5.eu.internal": ("b.2", "r2"),
    }
    for name, (block, rack) in places.items():
        control_plane.add_node(name, {"example.com/block": block, "rack": rack})
    control_plane.call("PATCH", "/api/v1/nodes/10.0.0.3", {"spec": {"unschedulable": True}})
    control_plane.start_scheduler()
    monkeypatch.setenv("KUBECONFIG", str(control_plane.admin_kubeconfig))
    with Server(tmp_path, kubernetes=True, topology_labels="example.com/block,rack") as server:
        for name in places:
            server.post(name, findings=[finding("pass")])
        wait_for(lambda: server.get("topology", nodes="10.0.0.[1-2]")["switches"], "the labels")
        env = {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("reader")}
        picked = json.loads(
            preflight("pick", 2, "--json", "--from", " ".join(places), env=env).stdout
        )
        affinity = preflight("pick", 2, "--affinity", env=env).stdout
        for name in ("10.0.0.1", "gpu-4.eu.internal"):
            server.post(name, findings=[finding("fail")])
        refusal = preflight("admit", " ".join(places), env=env).stdout.splitlines()[-1]
    assert picked["nodes"] == ["gpu-3.eu.internal", "gpu-5.eu.internal"]
    assert picked["switches"] == ["b.2/r2"]

    def bound(name, line):
        control_plane.add_pod(name, **yaml.safe_load(line))
        path = f"{PODS}/{name}"
        return wait_for(lambda: control_plane.call("GET", path)["spec"].get("nodeName"), name, 120)

    assert sorted(bound(name, affinity) for name in ("first", "second")) == picked["nodes"]
    assert bound("third", refusal) == "10.0.0.2"
