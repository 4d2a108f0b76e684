"""A recheck that only looks for changes must miss no fault that a full check run finds."""

import copy
import os
import re
import shutil
from contextlib import contextmanager

import pytest

from preflight.checks.base import Node
from preflight.checks.catalogue import CATALOGUE
from preflight.checks.facts import gather_facts
from preflight.checks.kernel.probe import LOG_CLOCK
from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.checks.profile_learning import learn_profile
from preflight.checks.profile_loading import load_profile
from preflight.checks.recheck_cache import ADVISORY_FILES, CHANGING_FILES
from preflight.checks.runner import Inspector
from preflight.checks.snapshot import Recorder
from preflight.machine import open_machine
from preflight.machine.files import KERNEL_LOG
from preflight.machine.read_tracker import ReadTracker
from preflight.model.profile import Profile
from preflight.model.units import GIB, MIB
from preflight.simulate.node import (
    KERNEL_DEFAULT_ACS,
    NUMA_NODE_KIB,
    SLURMD_PID,
    add_gpu_process,
    bridges_above,
    config_space,
    gpu_address,
    make_node,
    nic_address,
    set_library_output,
)
from tests.support.checking import advance_time, make_inspector, only_finding, problems

GPU = f"{PCI_DEVICES}/{gpu_address(0)}"
HWMON, PORT = f"{GPU}/hwmon/hwmon0", "/sys/class/infiniband/ionic_0/ports/1"
SWITCH_PORT = f"{PCI_DEVICES}/{bridges_above(0, gpu_address(0))[-1]}"
AMDGPU = f"amdgpu {gpu_address(0)}: amdgpu: "


@pytest.fixture
def node(tmp_path):
    return make_node(tmp_path / "n001", gpus=2, nics=2)


def with_warm_cache(checker):
    """Put an inspector in the state of an agent's after its first job."""
    checker.inspect()
    checker.recheck()
    return checker


def is_cache_valid(checker):
    """Return whether a recheck would use the cache, without changing the inspector."""
    cached = copy.copy(checker._cache[0])
    return bool(cached and cached.renew())


def failures(report):
    return {part for part, status in problems(report).items() if status == "fail"}


def append_to_log(node, *lines):
    with node.path(KERNEL_LOG).open("r+") as file:
        first = len(file.readlines())
        file.writelines(f"3,{n},{n}000000,-;{line}\n" for n, line in enumerate(lines, first))


def meminfo(total=2 * NUMA_NODE_KIB, available=2_000_000_000):
    return {"meminfo": f"MemTotal: {total} kB\nMemAvailable: {available} kB"}


def test_routine_changes_keep_the_cache_and_the_report_gets_a_new_time(node):
    add_gpu_process(node, 77, 1, 50 * GIB)
    checker = with_warm_cache(make_inspector(node))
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
    append_to_log(node, "eth0: renamed from veth1", f"{AMDGPU}Runlist is getting oversubscribed")

    now = checker.recheck()
    assert now.findings is before.findings
    assert now.id != before.id
    assert now.time > before.time
    assert now.seq > before.seq
    assert now.uptime > before.uptime
    assert checker.latest_facts.sequence == now.seq


def test_the_facts_of_a_recheck_show_who_holds_memory_now(node):
    checker = with_warm_cache(make_inspector(node))
    for size in (50 * GIB, 60 * GIB):
        add_gpu_process(node, 77, 0, size)
        checker.recheck()
        health = checker.latest_facts.gpu_health
        assert [holder.size for holder in health.holders[gpu_address(0)]] == [size]
        assert health.vitals[gpu_address(0)].vram_used > size
        assert is_cache_valid(checker)


FAULTS = {
    "rdma.link": lambda node: node.set_port("ionic_0", up=False),
    "rdma.flaps": lambda node: node.write(PORT, {"counters/link_downed": 9}),
    "gpu.presence": lambda node: node.path(GPU).unlink(),
    "gpu.driver": lambda node: node.link(f"{GPU}/driver", "/sys/bus/pci/drivers/vfio-pci"),
    "ainic.driver": lambda node: node.path(f"{PCI_DEVICES}/{nic_address(0)}/driver").unlink(),
    "gpu.temperature": lambda node: node.write(HWMON, {"temp2_input": 100_000}),
    "host.memory": lambda node: node.write("/proc", meminfo(total=2_100_000_000)),
    "host.mount": lambda node: node.write("/proc", {"mounts": "/dev/sda / ext4 rw 0 0"}),
    "pcie.acs": lambda node: node.write(
        SWITCH_PORT, {"config": config_space(control=KERNEL_DEFAULT_ACS)}
    ),
    "rdma.selection": lambda node: node.write("/etc", {"rccl.conf": "NCCL_IB_HCA=mlx5"}),
    "kernel.gpu": lambda node: append_to_log(
        node, "NVRM: Xid (PCI:0000:05:00): 79, GPU has fallen off"
    ),
    "host.memlock": lambda node: (
        node.path(f"/proc/{SLURMD_PID}").rename(node.path("/proc/3000")),
        node.write("/proc/3000", {"limits": "Max locked memory   65536   65536   bytes"}),
    ),
}


@pytest.mark.parametrize("check", FAULTS)
def test_a_fault_in_a_file_that_may_change_is_caught(node, check):
    node.write(PORT, {"counters/link_downed": 0})
    checker = with_warm_cache(
        make_inspector(node, host={"mounts": ["/dev/shm"], "memory_gib": 2260})
    )
    assert is_cache_valid(checker)
    FAULTS[check](node)
    for _ in range(2):
        assert check in {failed for failed, _ in failures(checker.recheck())}


@pytest.mark.parametrize("how", ["written", "replaced", "removed"])
def test_a_file_that_the_kernel_never_changes_is_noticed_if_it_does(node, how):
    link = "/sys/class/kfd/kfd/topology/nodes/2/io_links/1"
    checker, file = with_warm_cache(make_inspector(node)), node.path(f"{link}/properties")
    assert is_cache_valid(checker)
    if how == "written":
        file.write_text("type 2\nnode_to 3\n")
    elif how == "replaced":
        node.write(link, {"properties": "type 2\nnode_to 3"})
    else:
        node.path(link).rename(node.path("/elsewhere"))
    assert ("xgmi.mesh", gpu_address(0)) in failures(checker.recheck())


def test_a_device_that_sysfs_recreates_without_an_event_is_noticed(node, monkeypatch):
    monkeypatch.setattr("preflight.checks.recheck_cache.ChangeWatcher.saw_change", lambda _: False)
    checker, topology = (
        with_warm_cache(make_inspector(node)),
        node.path("/sys/class/kfd/kfd/topology"),
    )
    shutil.copytree(topology.rename(node.path("/old")), topology)
    assert is_cache_valid(checker)
    shutil.copytree(topology.rename(node.path("/older")), topology)
    (topology / "nodes/2/io_links/1/properties").write_text("type 2\nnode_to 3\n")
    assert ("xgmi.mesh", gpu_address(0)) in failures(checker.recheck())


def test_a_slurmd_that_starts_after_the_agent_is_checked(node):
    node.path(f"/proc/{SLURMD_PID}").rename(node.path("/slurmd"))
    node.write("/slurmd", {"limits": "Max locked memory   65536   65536   bytes"})
    checker = with_warm_cache(make_inspector(node))
    node.path("/slurmd").rename(node.path(f"/proc/{SLURMD_PID}"))
    assert failures(checker.recheck()) == {("host.memlock", "slurmd")}


def test_a_warning_that_fails_with_time_is_evaluated_again(node):
    node.write(GPU, {"mem_info_vram_used": 50 * GIB})
    checker = with_warm_cache(make_inspector(node))
    assert only_finding(checker.recheck(), "gpu.vram_leak", gpu_address(0)).status == "warn"
    advance_time(checker, 400)
    assert failures(checker.recheck()) == {("gpu.vram_leak", gpu_address(0))}


@pytest.mark.slow
def test_a_warning_that_fails_once_the_boot_has_ended_is_evaluated_again(tmp_path):
    node = make_node(tmp_path)
    set_library_output(node, "amdsmi", {gpu_address(0): {"links": "XUUUUUUD"}})
    node.write("/proc", {"uptime": "30.00 1.00"})
    checker = with_warm_cache(make_inspector(node))
    assert not failures(checker.recheck())
    node.write("/proc", {"uptime": "900.00 1.00"})
    assert failures(checker.recheck()) == {("xgmi.links", gpu_address(0))}


def test_a_warning_that_fails_under_load_is_evaluated_again(node):
    node.write(HWMON, {"power1_input": 600_000_000})
    set_library_output(node, "amdsmi", {gpu_address(0): {"slowdowns": {"PROCHOT": 90}}}, count=2)
    checker = with_warm_cache(make_inspector(node))
    assert is_cache_valid(checker)
    node.write(GPU, {"gpu_busy_percent": 99, "hwmon/hwmon0/power1_input": 200_000_000})
    assert failures(checker.recheck()) == {("gpu.throttling", gpu_address(0))}


def test_a_link_that_was_slow_under_load_in_the_last_run_is_read_again(node):
    fast, slow = ({"current_link_speed": f"{speed}.0 GT/s PCIe"} for speed in (32, 16))
    node.write(GPU, slow | {"gpu_busy_percent": 99})
    checker = make_inspector(node)
    checker.inspect()
    node.write(GPU, fast)
    assert not failures(checker.recheck())
    node.write(GPU, slow)
    assert failures(checker.recheck()) == {("pcie.speed", gpu_address(0))}


def test_a_read_that_hangs_is_the_drivers_fault_and_is_waited_for_once(node, hang):
    checker = with_warm_cache(make_inspector(node))
    hang(f"{HWMON}/power1_input")
    for _ in range(2):
        assert failures(checker.recheck()) == {("gpu.responsive", "node")}
    assert len(checker.probe_state.watchdog._stuck) == 1


def test_a_run_of_some_areas_is_not_cached_as_a_full_one(node):
    checker = with_warm_cache(make_inspector(node))
    node.set_port("ionic_0", up=False)
    checker.inspect(["host"])
    assert failures(checker.recheck()) == {("rdma.link", "ionic_0")}


def test_only_new_records_of_a_live_log_are_read_and_no_descriptor_is_kept(tmp_path):
    ring, trail, received = tmp_path / "kmsg", ReadTracker(), []
    ring.write_text("old\n")
    open_before = set(os.listdir("/proc/self/fd"))
    trail.follow_log(str(ring))
    trail.note_file(KERNEL_LOG, str(ring), b"old\n")
    ((_, holds),) = trail.tests(lambda _: True, lambda _: lambda _, new: received.append(new))
    with ring.open("a") as file:
        file.write("new\n")
    holds()
    holds()
    assert received == [b"new\n", b""]
    del trail, holds
    assert set(os.listdir("/proc/self/fd")) <= open_before


def test_the_rules_name_real_checks():
    named = [*ADVISORY_FILES.values(), *(checks for _, checks in CHANGING_FILES.values())]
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
    """Pick each kind of file for a GPU, a NIC, the GPU's switch port, a bridge and the host."""
    endpoints = f"{gpu_address(0)}|{nic_address(0)}|{SWITCH_PORT[-12:]}(?=/\\w+$)"

    def kind(file):
        device = re.search(endpoints, file)
        return device and device[0], re.sub(r"\d", "", re.sub(r".*/0000:[^/]+/", "", file))

    first_slot = (f for f in sorted(files, reverse=True) if "/pci0000:22/" not in f)
    return [(file, files[file]) for file in {kind(file): file for file in first_slot}.values()]


@contextmanager
def with_content(path, content):
    before = path.read_bytes()
    path.unlink() if content is None else path.write_bytes(content)
    yield
    path.write_bytes(before)


@pytest.mark.slow
@pytest.mark.parametrize("has_profile", [True, False])
def test_damage_that_the_cache_overlooks_fails_no_check(node, tmp_path, has_profile):
    """Damage each kind of file that any probe reads, in each way. If a check then warns, a
    profile that makes it fail must invalidate the cache.
    """
    node.answer(LOG_CLOCK, 1000)
    plain, recorder = make_inspector(node), Recorder(open_machine(node.root))
    plain.inspect(machine=recorder)
    (tmp_path / "learnt.toml").write_text(learn_profile(Node(plain.facts, plain.profile)))
    base = load_profile(tmp_path / "learnt.toml") if has_profile else Profile()

    def checker_with(**severities):
        checks = {check: {"severity": severity} for check, severity in severities.items()}
        profile = base.model_copy(update={"checks": Profile(checks=checks).checks})
        return with_warm_cache(Inspector(node.root, profile))

    checker, overlooked = checker_with(), []
    for file, content in one_of_each_kind(recorder.files):
        for damage in sorted({*damages_to(content)} - {content}, key=repr):
            with with_content(node.path(file), damage):
                if not is_cache_valid(checker):
                    continue
                facts = gather_facts(open_machine(node.root), base, last=checker.facts)
                found = problems(checker._build_report(facts, checker.profile))
            assert "fail" not in found.values(), (file, damage)
            overlooked += [(check, file, damage) for (check, _), s in found.items() if s == "warn"]

    strict = {
        check: checker_with(**{check: "fail"}) for check in {check for check, *_ in overlooked}
    }
    assert {"gpu.temperature", "host.governor", "pcie.aer", "rdma.errors"} <= strict.keys()
    for check, file, damage in overlooked:
        assert is_cache_valid(strict[check])
        with with_content(node.path(file), damage):
            assert not is_cache_valid(strict[check]), (check, file, damage)


def test_a_recheck_reads_the_environment_and_not_an_earlier_copy(monkeypatch):
    """A recheck drops the failures that go away once every earlier answer is forgotten."""
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "3")
    assert open_machine(None, quick=True).variables() == {"NCCL_IB_GID_INDEX": "3"}
