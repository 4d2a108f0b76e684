"""A recheck that only looks for changes must miss no fault that a whole pass finds."""

import copy
import os
import re
import shutil
from contextlib import contextmanager

import pytest

from preflight.checks.base import Node
from preflight.checks.catalogue import CATALOGUE
from preflight.checks.facts import gather_facts
from preflight.checks.pcie.bus_probe import DEVICES
from preflight.checks.profiles.learning import learn_profile
from preflight.checks.profiles.loading import load_profile
from preflight.checks.recheck_cache import ADVICE, MOVING
from preflight.checks.runner import Inspector
from preflight.checks.snapshot import Recorder
from preflight.machine import open_machine
from preflight.machine.files import KERNEL_LOG
from preflight.machine.read_log import Trail
from preflight.machine.saved_kernel_log import LOG_CLOCK
from preflight.model.profile import Profile
from preflight.model.units import GIB, MIB
from preflight.simulate.gpus import add_gpu_process, answer_as
from preflight.simulate.host import NUMA_NODE_KIB, SLURMD_PID
from preflight.simulate.node import gpu_address, make_node, nic_address
from preflight.simulate.pci import KERNEL_DEFAULT_ACS, bridges_above, config_space
from tests.support.checking import inspector, only, problems, wait

GPU = f"{DEVICES}/{gpu_address(0)}"
HWMON, PORT = f"{GPU}/hwmon/hwmon0", "/sys/class/infiniband/ionic_0/ports/1"
SWITCH_PORT = f"{DEVICES}/{bridges_above(0, gpu_address(0))[-1]}"
AMDGPU = f"amdgpu {gpu_address(0)}: amdgpu: "


@pytest.fixture
def node(tmp_path):
    return make_node(tmp_path / "n001", gpus=2, nics=2)


def resident(checker):
    """As an agent's is, from its first job on."""
    checker.inspect()
    checker.recheck()
    return checker


def takes_the_short_way(checker):
    """Leaves the inspector as it was."""
    last = copy.copy(checker._last_pass[0])
    return bool(last and last.renewed())


def failures(report):
    return {part for part, status in problems(report).items() if status == "fail"}


def log(node, *lines):
    with node.path(KERNEL_LOG).open("r+") as file:
        first = len(file.readlines())
        file.writelines(f"3,{n},{n}000000,-;{line}\n" for n, line in enumerate(lines, first))


def meminfo(total=2 * NUMA_NODE_KIB, available=2_000_000_000):
    return {"meminfo": f"MemTotal: {total} kB\nMemAvailable: {available} kB"}


def test_what_moves_on_every_node_costs_no_pass_and_the_report_is_news(node):
    add_gpu_process(node, 77, 1, 50 * GIB)
    checker = resident(inspector(node))
    before = checker.inspect()
    node.write(HWMON, {"temp2_input": 71_000, "power1_input": 600_000_000})
    node.write(GPU, {"gpu_busy_percent": 97, "mem_info_vram_used": 284 * MIB})
    node.write(GPU, {"aer_dev_correctable": "TOTAL_ERR_COR 3", "pcie_replay_count": 2})
    node.write(SWITCH_PORT, {"config": config_space()[:-1] + b"\1"})
    node.write(PORT, {"hw_counters/req_rx_pkt_seq_err": 9})
    node.write("/proc", {**meminfo(), "uptime": "864009.00 1.00", "4242/comm": "python"})
    node.write("/proc/77", {"status": "Name:\tx\nState:\tR (running)\nThreads:\t12"})
    with node.path("/proc/mounts").open("a") as mounts:
        mounts.write("tmpfs /run/user/1000 tmpfs rw 0 0\n")
    log(node, "eth0: renamed from veth1", f"{AMDGPU}Runlist is getting oversubscribed")

    now = checker.recheck()
    assert now.findings is before.findings
    assert now.id != before.id
    assert now.time > before.time
    assert now.seq > before.seq
    assert now.uptime > before.uptime
    assert checker.latest_facts.sequence == now.seq


def test_the_facts_of_a_recheck_show_who_holds_memory_now(node):
    checker = resident(inspector(node))
    for size in (50 * GIB, 60 * GIB):
        add_gpu_process(node, 77, 0, size)
        checker.recheck()
        health = checker.latest_facts.gpu_health
        assert [holder.size for holder in health.holders[gpu_address(0)]] == [size]
        assert health.vitals[gpu_address(0)].vram_used > size
        assert takes_the_short_way(checker)


FAULTS = {
    "rdma.link": lambda node: node.set_port("ionic_0", up=False),
    "rdma.flaps": lambda node: node.write(PORT, {"counters/link_downed": 9}),
    "gpu.presence": lambda node: node.path(GPU).unlink(),
    "gpu.driver": lambda node: node.link(f"{GPU}/driver", "/sys/bus/pci/drivers/vfio-pci"),
    "ainic.driver": lambda node: node.path(f"{DEVICES}/{nic_address(0)}/driver").unlink(),
    "gpu.temperature": lambda node: node.write(HWMON, {"temp2_input": 100_000}),
    "host.memory": lambda node: node.write("/proc", meminfo(total=2_100_000_000)),
    "host.mount": lambda node: node.write("/proc", {"mounts": "/dev/sda / ext4 rw 0 0"}),
    "pcie.acs": lambda node: node.write(
        SWITCH_PORT, {"config": config_space(control=KERNEL_DEFAULT_ACS)}
    ),
    "rdma.selection": lambda node: node.write("/etc", {"rccl.conf": "NCCL_IB_HCA=mlx5"}),
    "kernel.gpu": lambda node: log(node, "NVRM: Xid (PCI:0000:05:00): 79, GPU has fallen off"),
    "host.memlock": lambda node: (
        node.path(f"/proc/{SLURMD_PID}").rename(node.path("/proc/3000")),
        node.write("/proc/3000", {"limits": "Max locked memory   65536   65536   bytes"}),
    ),
}


@pytest.mark.parametrize("check", FAULTS)
def test_a_fault_among_what_moves_or_comes_and_goes_is_caught(node, check):
    node.write(PORT, {"counters/link_downed": 0})
    checker = resident(inspector(node, host={"mounts": ["/dev/shm"], "memory_gib": 2260}))
    assert takes_the_short_way(checker)
    FAULTS[check](node)
    for _ in range(2):
        assert check in {failed for failed, _ in failures(checker.recheck())}


@pytest.mark.parametrize("how", ["written", "replaced", "removed"])
def test_a_file_that_the_kernel_never_changes_is_noticed_if_it_does(node, how):
    link = "/sys/class/kfd/kfd/topology/nodes/2/io_links/1"
    checker, file = resident(inspector(node)), node.path(f"{link}/properties")
    assert takes_the_short_way(checker)
    if how == "written":
        file.write_text("type 2\nnode_to 3\n")
    elif how == "replaced":
        node.write(link, {"properties": "type 2\nnode_to 3"})
    else:
        node.path(link).rename(node.path("/elsewhere"))
    assert ("xgmi.mesh", gpu_address(0)) in failures(checker.recheck())


def test_so_is_a_device_that_sysfs_makes_anew_without_a_word(node, monkeypatch):
    monkeypatch.setattr("preflight.checks.recheck_cache.Tripwire.is_tripped", lambda _: False)
    checker, topology = resident(inspector(node)), node.path("/sys/class/kfd/kfd/topology")
    shutil.copytree(topology.rename(node.path("/old")), topology)
    assert takes_the_short_way(checker)
    shutil.copytree(topology.rename(node.path("/older")), topology)
    (topology / "nodes/2/io_links/1/properties").write_text("type 2\nnode_to 3\n")
    assert ("xgmi.mesh", gpu_address(0)) in failures(checker.recheck())


def test_a_slurmd_that_starts_after_the_agent_is_looked_at(node):
    node.path(f"/proc/{SLURMD_PID}").rename(node.path("/slurmd"))
    node.write("/slurmd", {"limits": "Max locked memory   65536   65536   bytes"})
    checker = resident(inspector(node))
    node.path("/slurmd").rename(node.path(f"/proc/{SLURMD_PID}"))
    assert failures(checker.recheck()) == {("host.memlock", "slurmd")}


def test_a_warning_that_time_alone_makes_a_failure_is_judged_afresh(node):
    node.write(GPU, {"mem_info_vram_used": 50 * GIB})
    checker = resident(inspector(node))
    assert only(checker.recheck(), "gpu.vram_leak", gpu_address(0)).status == "warn"
    wait(checker, 400)
    assert failures(checker.recheck()) == {("gpu.vram_leak", gpu_address(0))}


def test_so_is_one_that_waits_for_the_boot_to_end(tmp_path):
    node = make_node(tmp_path)
    answer_as(node, "amdsmi", {gpu_address(0): {"links": "XUUUUUUD"}})
    node.write("/proc", {"uptime": "30.00 1.00"})
    checker = resident(inspector(node))
    assert not failures(checker.recheck())
    node.write("/proc", {"uptime": "900.00 1.00"})
    assert failures(checker.recheck()) == {("xgmi.links", gpu_address(0))}


def test_and_one_that_waits_for_load(node):
    node.write(HWMON, {"power1_input": 600_000_000})
    answer_as(node, "amdsmi", {gpu_address(0): {"slowdowns": {"PROCHOT": 90}}}, count=2)
    checker = resident(inspector(node))
    assert takes_the_short_way(checker)
    node.write(GPU, {"gpu_busy_percent": 99, "hwmon/hwmon0/power1_input": 200_000_000})
    assert failures(checker.recheck()) == {("gpu.throttling", gpu_address(0))}


def test_a_link_that_was_slow_under_load_at_the_last_pass_is_looked_at(node):
    fast, slow = ({"current_link_speed": f"{speed}.0 GT/s PCIe"} for speed in (32, 16))
    node.write(GPU, slow | {"gpu_busy_percent": 99})
    checker = inspector(node)
    checker.inspect()
    node.write(GPU, fast)
    assert not failures(checker.recheck())
    node.write(GPU, slow)
    assert failures(checker.recheck()) == {("pcie.speed", gpu_address(0))}


def test_a_read_that_hangs_is_the_drivers_fault_and_is_waited_for_once(node, hang):
    checker = resident(inspector(node))
    hang(f"{HWMON}/power1_input")
    for _ in range(2):
        assert failures(checker.recheck()) == {("gpu.responsive", "node")}
    assert len(checker.memory.watch._stuck) == 1


def test_a_pass_of_some_areas_is_not_taken_for_a_whole_one(node):
    checker = resident(inspector(node))
    node.set_port("ionic_0", up=False)
    checker.inspect(["host"])
    assert failures(checker.recheck()) == {("rdma.link", "ionic_0")}


def test_only_new_records_of_a_live_log_are_read_and_no_descriptor_is_kept(tmp_path):
    ring, trail, heard = tmp_path / "kmsg", Trail(), []
    ring.write_text("old\n")
    open_before = set(os.listdir("/proc/self/fd"))
    trail.follow_log(str(ring))
    trail.note_file(KERNEL_LOG, str(ring), b"old\n")
    ((_, holds),) = trail.tests(lambda _: True, lambda _: lambda _, new: heard.append(new))
    with ring.open("a") as file:
        file.write("new\n")
    holds()
    holds()
    assert heard == [b"new\n", b""]
    del trail, holds
    assert set(os.listdir("/proc/self/fd")) <= open_before


def test_the_rules_name_real_checks():
    named = [*ADVICE.values(), *(checks for _, checks in MOVING.values())]
    assert {check for checks in named for check in checks} <= {check.id for check in CATALOGUE}


def damages_to(content):
    yield None
    if len(content) == 4096:
        yield config_space(control=KERNEL_DEFAULT_ACS)
        return
    for number in (b"0", b"99", b"99000", b"999999999999"):
        yield re.sub(rb"\d+", number, content)
    yield re.sub(rb"\d+", lambda digits: b"%d" % (int(digits[0]) // 2), content)
    yield content.replace(b"performance", b"powersave").replace(b"identity", b"DMA")
    yield content.replace(b"[always]", b"[never]")


def one_of_each_kind(files):
    """For a GPU, a NIC, the switch port above the GPU, any other bridge, and the host."""
    endpoints = f"{gpu_address(0)}|{nic_address(0)}|{SWITCH_PORT[-12:]}(?=/\\w+$)"

    def kind(file):
        device = re.search(endpoints, file)
        return device and device[0], re.sub(r"\d", "", re.sub(r".*/0000:[^/]+/", "", file))

    first_slot = (f for f in sorted(files, reverse=True) if "/pci0000:22/" not in f)
    return [(file, files[file]) for file in {kind(file): file for file in first_slot}.values()]


@contextmanager
def holding(path, content):
    before = path.read_bytes()
    path.unlink() if content is None else path.write_bytes(content)
    yield
    path.write_bytes(before)


@pytest.mark.slow
@pytest.mark.parametrize("has_profile", [True, False])
def test_whatever_damage_the_short_way_overlooks_fails_no_check(node, tmp_path, has_profile):
    """Each kind of file that any probe reads, damaged in each way. If a check then warns, a
    profile that makes it fail must send the recheck the long way.
    """
    node.answer(LOG_CLOCK, 1000)
    plain, recorder = inspector(node), Recorder(open_machine(node.root))
    plain.inspect(machine=recorder)
    (tmp_path / "learnt.toml").write_text(learn_profile(Node(plain.facts, plain.profile)))
    base = load_profile(tmp_path / "learnt.toml") if has_profile else Profile()

    def under(**severities):
        checks = {check: {"severity": severity} for check, severity in severities.items()}
        profile = base.model_copy(update={"checks": Profile(checks=checks).checks})
        return resident(Inspector(node.root, profile))

    checker, overlooked = under(), []
    for file, content in one_of_each_kind(recorder.files):
        for damage in sorted({*damages_to(content)} - {content}, key=repr):
            with holding(node.path(file), damage):
                if not takes_the_short_way(checker):
                    continue
                facts = gather_facts(open_machine(node.root), base, last=checker.facts)
                found = problems(checker._judge(facts, checker.profile))
            assert "fail" not in found.values(), (file, damage)
            overlooked += [(check, file, damage) for (check, _), s in found.items() if s == "warn"]

    strict = {check: under(**{check: "fail"}) for check in {check for check, *_ in overlooked}}
    assert {"gpu.temperature", "host.governor", "pcie.aer", "rdma.errors"} <= strict.keys()
    for check, file, damage in overlooked:
        assert takes_the_short_way(strict[check])
        with holding(node.path(file), damage):
            assert not takes_the_short_way(strict[check]), (check, file, damage)


def test_a_failure_is_not_taken_for_an_old_answer_because_it_consults_the_environment(monkeypatch):
    """A recheck drops the failures that go away once every earlier answer is forgotten."""
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "3")
    assert open_machine(None, quick=True).variables() == {"NCCL_IB_GID_INDEX": "3"}
