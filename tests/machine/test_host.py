"""Checks a host from outside its root and its mounts, as an agent's pod does. No container runs."""

import sys
from pathlib import Path

import pytest

from preflight import PreflightError
from preflight.bench.worker.boot import python_arguments
from preflight.checks.facts import gather_facts
from preflight.checks.gpu.probe import ProcessOwner
from preflight.checks.gpu.vendors.amd import AMD
from preflight.checks.kernel.probe import with_kernel_log
from preflight.checks.profile_loading import parse_profile
from preflight.checks.runner import Inspector, check_node
from preflight.checks.snapshot import save_snapshot
from preflight.machine import open_machine
from preflight.model.settings import Script
from preflight.model.units import GIB
from preflight.simulate.node import add_gpu_process, gpu_address
from tests.support.checking import only_finding
from tests.support.messages import mentions
from tests.support.processes import require


@pytest.fixture
def start_host(processes, monkeypatch):
    """Starts the process that stands for the host's first one."""
    require("unshare", "nsenter", root=True)

    def start(*command):
        host = processes.start("host", *command)
        host.wait_for_output("ready")
        monkeypatch.setenv("PREFLIGHT_HOST_PID", str(host.process.pid))

    return start


@pytest.fixture
def host(node, start_host):
    """A host whose root is the simulated node."""
    code = "import os,sys,time; os.chroot(sys.argv[1]); print('ready', flush=True); time.sleep(300)"
    start_host(sys.executable, "-c", code, node.root)
    return node


def test_files_and_the_targets_of_their_links_are_the_hosts(host):
    host.path("/opt/rocm").rename(host.path("/opt/rocm-9"))
    host.path("/opt/rocm").symlink_to("/opt/rocm-9")
    host.write("/opt/rocm-9/.info", {"version": "9.0.0"})
    seen, expected = (gather_facts(open_machine(root, quick=True)) for root in (None, host.root))
    assert seen.software["rocm"] == ["9.0.0"]
    assert len(seen.gpus.devices) == 8
    for field in ("identity", "software", "gpus", "routes", "numa"):
        assert repr(getattr(seen, field)) == repr(getattr(expected, field))


def test_a_pod_makes_the_node_busy_and_the_agents_own_is_no_job(host):
    add_gpu_process(host, 900, 0, 90 * GIB, "/kubepods.slice/cri-containerd-4f2a.scope")
    machine = open_machine(None, quick=True)
    assert mentions(AMD.describe_gpu_use(machine, gather_facts(machine).gpus), 900)

    assert machine.own_cgroups == Path("/proc/self/cgroup").read_text()
    machine.own_cgroups = "0::/kubepods.slice/cri-containerd-77c1.scope\n"
    add_gpu_process(host, 901, 0, GIB, "/kubepods.slice/cri-containerd-77c1.scope")
    host.write("/proc/901", {"cmdline": "\0".join(["python", *python_arguments(0), ""])})
    holders = gather_facts(machine).gpu_health.holders[gpu_address(0)]
    assert [holder.owner for holder in holders] == [ProcessOwner.JOB, ProcessOwner.OURS]


@pytest.mark.slow
def test_mounts_and_commands_are_the_hosts_also_in_a_snapshot(start_host, disk_path):
    (data := disk_path / "data").mkdir()
    setup = f"mount -t tmpfs -o size=3m none /dev/shm && mount -t tmpfs none {data} && cd {data}"
    script = f"{setup} && cp /bin/true ours && touch plain && echo ready && exec sleep 300"
    start_host("unshare", "--mount", "sh", "-c", script)
    scripts = {
        name: Script(command=f"{data}/{name}", severity="fail")
        for name in ("ours", "plain", "missing")
    }
    profile = parse_profile({"host": {"mounts": [str(data), str(disk_path)]}}, "the test's profile")
    inspector = Inspector(None, profile, scripts=scripts)
    (disk_path / "log").touch()
    reports = [
        inspector.inspect(),
        inspector.inspect(machine=with_kernel_log(open_machine(None), disk_path / "log")),
        save_snapshot(inspector, disk_path / "snapshot"),
        check_node(root=disk_path / "snapshot"),
    ]
    assert inspector.facts.filesystems["/dev/shm"].space.total_bytes == 3 << 20
    for report in reports:
        mounts = [
            only_finding(report, "host.mount", str(path)).status for path in (data, disk_path)
        ]
        assert mounts == ["pass", "fail"]
        sites = [only_finding(report, f"site.{name}").status for name in scripts]
        assert sites == ["pass", "unknown", "unknown"]
    assert open_machine(None).run("missing", ["no-such-program"], 10).kind == "absent"
    assert open_machine(None).run("ours", [sys.executable, "-c", f"open('{data}/ours')"], 30).code


@pytest.mark.parametrize("pid", ["self", "99999999"])
def test_a_host_that_cannot_be_opened_is_an_error(monkeypatch, pid):
    monkeypatch.setenv("PREFLIGHT_HOST_PID", pid)
    with pytest.raises(PreflightError, match="PREFLIGHT_HOST_PID"):
        open_machine(None)
