"""An agent on a simulated node, driven one check run at a time, with a fake `scontrol`."""

import shutil
from contextlib import ExitStack

import pytest

from preflight.checks.gpu.kfd_probe import KFD
from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.model.units import GIB, MIB
from preflight.simulate.node import add_gpu_process, gpu_address
from preflight_agent.hook_handler import Gate
from preflight_agent.loop.agent import open_agent
from preflight_agent.loop.jobs import Job
from preflight_cli.settings import load_settings
from tests.support.server import Server
from tests.support.site import quoted, write_script

ALL_GPUS = "0,1,2,3,4,5,6,7"
PORT_DOWN = "pf:rdma.link ionic_3: port 1 is DOWN (Polling), expected ACTIVE"

_SCONTROL = """
echo "$*" >>calls
[ -e down ] && echo "Unable to contact slurm controller" >&2 && exit 1
case "$*" in
*State=DRAIN*) printf %s "${4#Reason=}" >reason ;;
*State=UNDRAIN*) : >reason ;;
"show job "*) cat "job-$3" || { echo "Invalid job id specified" >&2; exit 1; } ;;
*) read -r state <state; read -r gres <gres; reason=$(cat reason)
   printf 'NodeName=%s Arch=x86_64\\n   Gres=%s\\n' "$4" "$gres"
   printf '   State=%s\\n' "$state${reason:++DRAIN}"
   [ -z "$reason" ] || printf '   Reason=%s [root@1800000000]\\n' "$reason" ;;
esac"""


class FakeSlurm:
    """An `scontrol` for one node, which keeps its state in files and records each call."""

    def __init__(self, folder):
        self.folder = folder
        self.scontrol = write_script(folder / "scontrol", f"cd {quoted(folder)}{_SCONTROL}")
        self.set(reason="", calls="", state="IDLE", gres="gpu:mi300x:8(S:0-1),shard:64")

    def set(self, **files):
        for name, text in files.items():
            (self.folder / name).write_text(text)

    @property
    def reason(self):
        return (self.folder / "reason").read_text()

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    @property
    def updates(self):
        return [call for call in self.calls if call.startswith("update")]


class Rig(ExitStack):
    """An agent with its hook handler, and optionally a server. Methods return the rig."""

    def __init__(self, node, folder):
        super().__init__()
        self.node, self._folder, self.slurm = node, folder, FakeSlurm(folder / "slurm")
        self._settings = {"scontrol": str(self.slurm.scontrol), "settle": 0}
        self.server = self.agent = self.gate = None

    def with_server(self, mode="enforce", node_settings=None, **settings):
        """Start a server, and an agent that reports to it."""
        self.server = self.enter_context(Server(self._folder, mode=mode, **settings))
        token = self.server.token("agent", "n001")
        return self.start(server=self.server.url, token=token, **node_settings or {})

    def in_local_mode(self, **settings):
        """Start an agent with no server."""
        return self.start(**{"local": True, "mode": "enforce", **settings})

    def start(self, **settings):
        """Start or restart the agent, and check once. The settings and the state folder stay."""
        self._settings |= settings
        self.agent = self.enter_context(open_agent(load_settings(**self._settings), self.node.root))
        self.gate = Gate(self.agent)
        return self.check()

    def check(self, times=1):
        """Run the checks and report."""
        for _ in range(times):
            self.agent.check_and_report()
        return self

    def prolog(self, gpus="", job="41", **fields):
        return self._drain_like_a_hook(self.gate.before_job(Job(job, gpus, **fields)))

    def epilog(self, gpus="", job="41", keepalive=lambda: None):
        return self._drain_like_a_hook(self.gate.after_job(Job(job, gpus), keepalive))

    def _drain_like_a_hook(self, reply):
        if reply.action == "refuse" and not self.slurm.reason:
            self.slurm.set(reason=reply.reason)
        return reply


@pytest.fixture
def rig(node, tmp_path, monkeypatch):
    monkeypatch.setattr("preflight_agent.reporting.backend.HOOK_SECONDS", 0)
    monkeypatch.setattr("preflight_agent.hook_handler.RECHECK_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(
        "preflight_agent.hook_handler.PERMISSION_SECONDS", 20
    )  # a busy test machine is slow
    monkeypatch.setattr("preflight_agent.hook_handler.RECHECK_SECONDS", 20)
    monkeypatch.setattr("preflight_agent.loop.jobs.SCHEDULER_SECONDS", 20)
    monkeypatch.setattr("psutil.process_iter", lambda _: [])  # this machine may run a slurmd
    with Rig(node, tmp_path) as made:
        yield made


def leak(node, slot, gib=100):
    """Leave VRAM in use with no owner, or with 0 free it again."""
    node.write(f"{PCI_DEVICES}/{gpu_address(slot)}", {"mem_info_vram_used": gib * GIB + 283 * MIB})


def add_stray(node, slot, size=100 * GIB):
    """Add a process that holds VRAM outside any job."""
    add_gpu_process(node, 900 + slot, slot, size, cgroup="/user.slice/session-4.scope")


def end_process(node, pid, slot):
    shutil.rmtree(node.path(f"{KFD}/proc/{pid}"))
    leak(node, slot, 0)


def log_of_gpu(node, slot, text, at=100):
    lines = node.path("/dev/kmsg").read_text().splitlines()
    line = f"4,{len(lines)},{at * 10**6},-;amdgpu {gpu_address(slot)}: amdgpu: {text}"
    node.write("/dev", {"kmsg": "\n".join([*lines, line])})


def reset_gpu(node, slot, at=100):
    log_of_gpu(node, slot, "GPU reset begin!", at)
    log_of_gpu(node, slot, "GPU reset(1) succeeded!", at)
