"""The guide's way from observing to enforcing, with a real kube-scheduler.

The server and the agents are the chart's commands, with its settings, role, TLS and tokens. They
run on this host, and the agents' hardware is simulated.
"""

import shutil
from pathlib import Path

import httpx
import pytest

from preflight.checks.gpu.kfd_probe import KFD
from preflight.model.units import GIB
from preflight.simulate.node import add_gpu_process, make_node
from tests.support.chart import CORE, Container, install_chart, start_server
from tests.support.cluster import SIMULATED_AGENT
from tests.support.kubernetes import PODS, TAINT
from tests.support.processes import Processes, free_port, wait_for
from tests.support.reports import report_json
from tests.support.schedulers import our_condition, taint_keys
from tests.support.site import idle_slurm, wait_for_first_receipt

pytestmark = pytest.mark.slow

NAMES = ("n001", "n002")
POD_CGROUP = "/kubepods.slice/kubepods-pod1.slice/cri-containerd-1.scope"
N001 = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n001"]}]}
PREFERS_N001 = {
    "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": N001}]
}


class Site:
    """Two nodes, each with the agent's pod bound to it."""

    def __init__(self, cluster, processes, folder):
        self.cluster, self._processes, self._folder = cluster, processes, folder
        self._server, self._port, self.agents = None, free_port(), {}
        self.hardware = {name: make_node(folder / name / "root", name) for name in NAMES}
        for name in NAMES:
            cluster.add_node(name)
        self.upgrade("observe")
        cluster.start_controllers("daemonset")
        cluster.start_scheduler()
        for pod in wait_for(self._find_bound_agents, "the agents' pods to be bound", 120):
            name = pod["spec"]["nodeName"]
            self.agents[name] = Container(cluster, pod, folder / name, self._port)

    def upgrade(self, mode):
        """Upgrade the chart, and restart the server as its Deployment would."""
        server = {"settings": {"host": "127.0.0.1", "debounce": 0}}
        install_chart(
            self.cluster,
            mode=mode,
            server=server,
            jobNamespaces=["default"],
            agent={"settings": {"interval": 1}},
        )
        if self._server:
            self._server.stop()
        self._server, self.api = start_server(
            self.cluster, self._processes, self._folder, self._port
        )

    def start_agent(self, processes, name, **env):
        env = self.agents[name].env | idle_slurm(self._folder) | {"PREFLIGHT_HOST_PID": ""} | env
        root = self.hardware[name].root
        return processes.start(name, *SIMULATED_AGENT, "agent", "--root", root, env=env)

    def get(self, path):
        return self.api.get(f"/api/v1/{path}").raise_for_status().json()

    def is_tainted(self, name):
        return TAINT in taint_keys(self.cluster.node(name))

    def submit(self, name):
        """Create a pod that needs a whole node, and would rather have n001."""
        self.cluster.add_pod(name, affinity={"nodeAffinity": PREFERS_N001})

    def wait_until_bound(self, pod):
        return wait_for(lambda: self._pod(pod)["spec"].get("nodeName"), f"{pod} to be bound", 90)

    def wait_until_unschedulable(self, pod):
        def reasons():
            return [each.get("reason") for each in self._pod(pod)["status"].get("conditions", ())]

        wait_for(lambda: reasons() == ["Unschedulable"], f"{pod} to find no node", 60)

    def _pod(self, name):
        return self.cluster.call("GET", f"{PODS}/{name}")

    def _find_bound_agents(self):
        pods = self.cluster.call("GET", f"{CORE}/pods")["items"]
        return pods if ["nodeName" in pod["spec"] for pod in pods] == [True, True] else None


@pytest.fixture(scope="module")
def site(control_plane, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with Processes(folder / "logs") as processes:
        yield Site(control_plane, processes, folder)


def test_a_fault_keeps_pods_off_its_node_until_the_repair(site, processes):
    for agent in [site.start_agent(processes, name, PREFLIGHT_BENCH="false") for name in NAMES]:
        assert wait_for_first_receipt(agent) == "healthy"
    site.hardware["n001"].set_port("ionic_3", up=False)
    wait_for(lambda: site.get("drains")["drains"], "the drain that would be made", 60)
    assert not site.is_tainted("n001")

    site.upgrade("enforce")
    wait_for(lambda: our_condition(site.cluster.node("n001")), "the taint and its reason", 60)
    assert our_condition(site.cluster.node("n001"))["message"].startswith("pf:rdma.link ionic_3")
    site.submit("first")
    assert site.wait_until_bound("first") == "n002"
    site.submit("second")
    site.wait_until_unschedulable("second")

    site.hardware["n001"].set_port("ionic_3", up=True)
    site.api.post("/api/v1/nodes/n001/release", json={"reason": "new cable"}).raise_for_status()
    assert site.wait_until_bound("second") == "n001"
    assert site.get("nodes/n001")["state"] == "healthy"


def test_one_nodes_token_is_refused_for_another(site):
    token = Path(site.agents["n002"].env["PREFLIGHT_TOKEN_FILE"]).read_text()

    def send(name):
        report, headers = report_json(name, imported=True), {"Authorization": f"Bearer {token}"}
        return site.api.post("/api/v1/reports", json=report, headers=headers).status_code

    assert (send("n001"), send("n002")) == (httpx.codes.FORBIDDEN, httpx.codes.CREATED)


def test_a_node_that_is_never_idle_is_benchmarked_between_two_pods(site, processes):
    site.upgrade("enforce")
    site.cluster.call("DELETE", PODS, gracePeriodSeconds=0)
    for name in NAMES:
        site.cluster.add_pod(f"job-on-{name}", nodeName=name)
    hardware = site.hardware["n001"]
    for slot in range(8):
        add_gpu_process(hardware, 100 + slot, slot, 100 * GIB, cgroup=POD_CGROUP)
    site.submit("next")
    site.start_agent(processes, "n001")
    wait_for(lambda: site.is_tainted("n001"), "the taint that keeps the next pod off", 60)
    assert site.get("nodes/n001")["benchmark_overdue"]

    for slot in range(8):
        shutil.rmtree(hardware.path(f"{KFD}/proc/{100 + slot}"))
    site.cluster.end_pod("job-on-n001")
    assert site.wait_until_bound("next") == "n001"
    assert not site.get("nodes/n001")["benchmark_overdue"]
