"""What an administrator does in a real Slurm and a real Kubernetes, under the same names.

Each reads the drains with its scheduler's own tools, so that no test trusts the code under test.
"""

import contextlib

from preflight.simulate.fabric import node_names
from tests.support.chart import install_chart
from tests.support.kubernetes import TAINT
from tests.support.network import private_network
from tests.support.processes import Processes, wait_for
from tests.support.site import quoted, write_script
from tests.support.slurm import Slurm, require_slurm

NAMES = node_names(4)


class SlurmAdmin:
    def __init__(self, slurm, head):
        self._slurm, self.kubeconfig = slurm, ""
        self.keeps_old_reasons = slurm.release != "22.05"  # after an undrain, until the next job
        variables = [f"{name}={value}" for name, value in slurm.environment.items()]
        for name in ("squeue", "scontrol"):  # our commands must run on the head node
            words = quoted(*head.launcher, "env", *variables, name)
            script = write_script(slurm.folder / "bin" / name, f'exec {words} "$@"')
        self.settings = {"slurm": True, "scontrol": str(script)}

    @property
    def reasons(self):
        drained = self._slurm.drained().items()
        return {name: reason for name, reason in drained if reason.startswith("pf:")}

    def take_out(self, name):
        self._slurm.update_node(name, "State=DRAIN", "Reason=firmware")

    def is_taken_out(self, name):
        return self._slurm.drained().get(name) == "firmware"

    def put_back(self, name):
        self._slurm.update_node(name, "State=UNDRAIN")

    undrain = put_back

    def start_job(self, name):
        self._slurm.submit(f"--nodelist={name}", script="sleep 300").wait_for(JobState="RUNNING")

    def end_jobs(self):
        self._slurm.cancel_jobs()

    @contextlib.contextmanager
    def outage(self):
        self._slurm.stop_controller()
        try:
            yield
        finally:
            self._slurm.start_controller()
            wait_for(
                lambda: "UNKNOWN" not in self._slurm.must("scontrol", "show", "node"), "slurmd"
            )

    def reset(self):
        self.end_jobs()
        if drained := self._slurm.drained():
            self.put_back(",".join(drained))
        self._slurm.wait_until_idle(len(NAMES))


class KubernetesAdmin:
    """Installs the chart. `kubeconfig` has the rights of the chart's server, and no others."""

    keeps_old_reasons = False

    def __init__(self, control_plane):
        install_chart(control_plane)
        self.api, self.settings = control_plane, {"kubernetes": True}
        token = control_plane.token("preflight", "preflight-server")
        self.kubeconfig = control_plane.kubeconfig(token, "server")

    @property
    def reasons(self):
        nodes = self.api.call("GET", "/api/v1/nodes")["items"]
        tainted = (node for node in nodes if TAINT in taint_keys(node))
        return {node["metadata"]["name"]: our_condition(node).get("message") for node in tainted}

    def take_out(self, name):
        self._kubectl("cordon", name)

    def is_taken_out(self, name):
        return self.api.node(name)["spec"].get("unschedulable", False)

    def put_back(self, name):
        self._kubectl("uncordon", name)

    def undrain(self, name):
        self._kubectl("taint", "node", name, f"{TAINT}-")

    def start_job(self, name):
        self.api.add_pod(f"job-on-{name}", nodeName=name)

    def end_jobs(self):
        for pod in self.api.call("GET", "/api/v1/namespaces/default/pods")["items"]:
            self.api.end_pod(pod["metadata"]["name"])

    @contextlib.contextmanager
    def outage(self):
        self.api.kill_api_server()
        try:
            yield
        finally:
            self.api.start_api_server()

    def reset(self):
        self.api.clear()
        for name in NAMES:
            self.api.add_node(name)

    def _kubectl(self, *arguments):
        done = self.api.run("kubectl", *arguments)
        assert done.returncode == 0, done.stderr


def taint_keys(node):
    return [taint["key"] for taint in node["spec"].get("taints", ())]


def our_condition(node):
    conditions = node["status"]["conditions"]
    return next((each for each in conditions if each["type"] == "PreflightUnhealthy"), {})


@contextlib.contextmanager
def slurm_admin(folder, release):
    """Start Slurm with four nodes, and no agents or hooks."""
    require_slurm()
    with private_network(["head", *NAMES]) as (head, *hosts), Processes(folder / "logs") as daemons:
        slurm = Slurm(folder, head, release)
        slurm.start(daemons, hosts, MessageTimeout=5, SchedulerParameters="batch_sched_delay=0")
        yield SlurmAdmin(slurm, head)
