"""A recheck must find every fault that a full check run finds without running a command."""

import gc
import os
import re
import time
from inspect import getmembers, isfunction

import pytest

from preflight.checks.base import Node, check, fail
from preflight.checks.catalogue import run_checks
from preflight.checks.facts import gather_facts
from preflight.checks.kernel.probe import LOG_CLOCK
from preflight.checks.part_selection import each_gpu
from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.checks.profile_learning import learn_profile
from preflight.checks.profile_loading import load_profile
from preflight.checks.recorder import Recorder
from preflight.checks.runner import Inspector
from preflight.machine import ProbeState, open_machine
from preflight.machine.deadlines import InlineWatchdog
from preflight.machine.files import read_file
from preflight.model.profile import Profile
from preflight.model.remedy import FILE_A_BUG
from preflight.model.units import GIB, to_datetime
from preflight.simulate import mishaps
from preflight.simulate.node import (
    KERNEL_DEFAULT_ACS,
    SLURMD_PID,
    add_gpu_process,
    add_infiniband_port,
    bridges_above,
    config_space,
    gpu_address,
    make_node,
    nic_address,
)
from preflight.simulate.node_files import MachineInMemory, NodeInMemory
from preflight.simulate.running_node import RunningNode
from tests.support.checking import advance_time, make_inspector, only_finding, statuses

GPU = f"{PCI_DEVICES}/{gpu_address(0)}"
HWMON, PORT = f"{GPU}/hwmon/hwmon0", "/sys/class/infiniband/ionic_0/ports/1"
SWITCH_PORT = f"{PCI_DEVICES}/{bridges_above(0, gpu_address(0))[-1]}"
OFF_THE_BUS = "NVRM: Xid (PCI:0000:05:00): 79, GPU has fallen off"
LOW_MEMLOCK = {"limits": "Max locked memory   65536   65536   bytes"}


@pytest.fixture
def node(tmp_path):
    return make_node(tmp_path / "n001", gpus=2, nics=2)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return NodeInMemory.read(make_node(tmp_path_factory.mktemp("template")))


@pytest.fixture
def read_from_memory(monkeypatch):
    """Makes inspectors read a node in memory, and returns the function that opens it."""

    def use(root):
        def open_in_memory(*_, quick=False, log=None):
            state, now = ProbeState(InlineWatchdog()), time.time_ns() // 1000
            machine = MachineInMemory(root, state, to_datetime(0), now)
            machine.runs_commands = not quick
            return machine

        monkeypatch.setattr("preflight.checks.runner.open_machine", open_in_memory)
        return open_in_memory

    return use


def after_a_full_run(checker):
    checker.inspect()
    return checker


def failures(findings):
    return {(f.check, f.component) for f in findings if f.status == "fail"}


def recheck_failures(checker):
    return failures(checker.recheck()[0].findings)


# Each mishap, its arguments, and the checks that it fails.
MISHAPS = {
    "set_port": (lambda node: mishaps.set_port(node, 3, up=False), {"rdma.link", "ainic.port"}),
    "corrupt_memory": (lambda node: mishaps.corrupt_memory(node, 3), {"gpu.ecc"}),
    "narrow_pcie_link": (lambda node: mishaps.narrow_pcie_link(node, 3), {"pcie.width"}),
    "drop_xgmi_link": (lambda node: mishaps.drop_xgmi_link(node, 1, 2), {"xgmi.links"}),
    "overheat": (lambda node: mishaps.overheat(node, 3), set()),
    "log_line": (lambda node: mishaps.log_line(node, OFF_THE_BUS), {"kernel.gpu"}),
    "install_rocm": (lambda node: mishaps.install_rocm(node, "7", "7"), {"software.version"}),
    "install_nic_firmware": (lambda n: mishaps.install_nic_firmware(n, "2"), {"software.version"}),
    "load_gpus": (lambda node: mishaps.load_gpus(node, "7"), set()),
}
NEED_A_COMMAND = {"ainic.port", "xgmi.links"}


def test_every_mishap_that_a_check_can_see_is_tried():
    defined = {n for n, f in getmembers(mishaps, isfunction) if f.__module__ == mishaps.__name__}
    assert {name for name in defined if name[0] != "_"} == {*MISHAPS, "set_loss", "swap_nics"}


@pytest.mark.parametrize("name", MISHAPS)
def test_a_mishap_fails_a_recheck_as_it_does_a_full_run(template, read_from_memory, name):
    node, (inject, failed) = RunningNode("n001", template, time.time, 1), MISHAPS[name]
    read_from_memory(node.root)
    pinned = {"rocm": ["6.*"], "nic_firmware": ["1.*"]}
    strict = {"software.version": {"severity": "fail"}}
    checker = after_a_full_run(make_inspector(node.root, software=pinned, checks=strict))
    inject(node)
    found, full = recheck_failures(checker), failures(checker.inspect().findings)
    assert {check for check, _ in full} == failed
    assert found == {part for part in full if part[0] not in NEED_A_COMMAND}


FAULTS = {
    "rdma.flaps": lambda node: node.write(PORT, {"counters/link_downed": 9}),
    "gpu.presence": lambda node: node.path(GPU).unlink(),
    "gpu.driver": lambda node: node.link(f"{GPU}/driver", "/sys/bus/pci/drivers/vfio-pci"),
    "ainic.driver": lambda node: node.path(f"{PCI_DEVICES}/{nic_address(0)}/driver").unlink(),
    "gpu.temperature": lambda node: node.write(HWMON, {"temp2_input": 100_000}),
    "host.memory": lambda node: node.write("/proc", {"meminfo": "MemTotal: 2100000000 kB"}),
    "host.mount": lambda node: node.write("/proc", {"mounts": "/dev/sda / ext4 rw 0 0"}),
    "pcie.acs": lambda node: node.write(
        SWITCH_PORT, {"config": config_space(control=KERNEL_DEFAULT_ACS)}
    ),
    "rdma.selection": lambda node: node.write("/etc", {"rccl.conf": "NCCL_IB_HCA=mlx5"}),
    "xgmi.mesh": lambda node: node.write(
        "/sys/class/kfd/kfd/topology/nodes/2/io_links/1", {"properties": "type 2\nnode_to 3"}
    ),
    "host.memlock": lambda node: (
        node.path(f"/proc/{SLURMD_PID}").rename(node.path("/proc/3000")),
        node.write("/proc/3000", LOW_MEMLOCK),
    ),
}


@pytest.mark.parametrize("check", FAULTS)
def test_a_fault_in_a_file_fails_a_recheck_as_it_does_a_full_run(node, check):
    node.write(PORT, {"counters/link_downed": 0})
    host = {"mounts": ["/dev/shm"], "memory_gib": 2260}
    checker = after_a_full_run(make_inspector(node, host=host))
    FAULTS[check](node)
    found = recheck_failures(checker)
    assert check in {failed for failed, _ in found}
    assert found == failures(checker.inspect().findings)


WARNINGS = {
    "host.governor": ("/sys/devices/system/cpu/cpu0/cpufreq", {"scaling_governor": "powersave"}),
    "pcie.aer": (GPU, {"aer_dev_nonfatal": "TOTAL_ERR_NONFATAL 3"}),
    "pcie.speed": (GPU, {"current_link_speed": "16.0 GT/s PCIe"}),
    "gpu.power_cap": (HWMON, {"power1_cap": 300_000_000}),
    "rdma.errors": (PORT, {"hw_counters/req_tx_retry_excd_err": 9000}),
}


@pytest.mark.parametrize("check", WARNINGS)
def test_a_warning_fails_a_recheck_only_if_the_profile_raises_it(node, check):
    plain = after_a_full_run(make_inspector(node))
    strict = after_a_full_run(make_inspector(node, checks={check: {"severity": "fail"}}))
    node.write(*WARNINGS[check])
    assert not recheck_failures(plain)
    assert {failed for failed, _ in recheck_failures(strict)} == {check}


def test_a_new_check_runs_before_a_job_unless_it_says_otherwise(node, monkeypatch):
    new = [
        check("gpu.new", each_gpu, reads="")(lambda *_: fail("", FILE_A_BUG)),
        check("gpu.slow", each_gpu, reads="", before_job=False)(lambda *_: fail("", FILE_A_BUG)),
    ]
    monkeypatch.setattr("preflight.checks.catalogue.CATALOGUE", new)
    assert {failed for failed, _ in recheck_failures(make_inspector(node))} == {"gpu.new"}


def test_a_healthy_recheck_reports_nothing_and_reads_only_what_could_fail(node, monkeypatch):
    add_infiniband_port(node, "mlx5_0", SWITCH_PORT, gbps=100)
    checker, names = make_inspector(node, checks={"pcie.acs": {"severity": "off"}}), set()

    def note_read(location, path, *flags):
        names.add(os.path.basename(path))
        return read_file(location, path, *flags)

    monkeypatch.setattr("preflight.machine.root_folder.read_file", note_read)
    unneeded = {"vpd", "cpuinfo", "config", "aer_dev_correctable", "unique_id", "amdsmi.json"}
    checker.inspect()
    assert unneeded <= names
    names.clear()
    report, _ = checker.recheck()
    assert (report.findings, report.inventory, names & unneeded) == ([], None, set())


def test_a_suspect_reports_its_pass_unless_only_a_command_could_show_the_fault(node):
    node.command("amdsmi", '{"stuck": 10}')
    node.set_port("ionic_0", up=False)
    checker = make_inspector(node)
    suspects = {check for check, _ in failures(checker.inspect().findings)}
    node.set_port("ionic_0", up=True)
    report, _ = checker.recheck(suspects)
    assert suspects == {"gpu.responsive", "rdma.link"}
    assert {(f.check, f.status.value) for f in report.findings} == {("rdma.link", "pass")}


def test_the_facts_of_a_recheck_show_who_holds_memory_now(node):
    checker = after_a_full_run(make_inspector(node))
    add_gpu_process(node, 77, 0, 50 * GIB)
    health = checker.recheck()[1].gpu_health
    assert [holder.size for holder in health.holders[gpu_address(0)]] == [50 * GIB]


def test_a_slurmd_that_starts_after_the_agent_is_checked(node):
    node.path(f"/proc/{SLURMD_PID}").rename(node.path("/slurmd"))
    node.write("/slurmd", LOW_MEMLOCK)
    checker = after_a_full_run(make_inspector(node))
    node.path("/slurmd").rename(node.path(f"/proc/{SLURMD_PID}"))
    assert recheck_failures(checker) == {("host.memlock", "slurmd")}


def test_a_warning_fails_once_it_has_lasted(node):
    node.write(GPU, {"mem_info_vram_used": 50 * GIB})
    checker = after_a_full_run(make_inspector(node))
    assert only_finding(checker.recheck()[0], "gpu.vram_leak", gpu_address(0)).status == "warn"
    advance_time(checker, 400)
    assert recheck_failures(checker) == {("gpu.vram_leak", gpu_address(0))}


def test_a_link_fails_if_it_is_slow_under_load_as_it_was_in_the_last_run(node):
    fast, slow = ({"current_link_speed": f"{speed}.0 GT/s PCIe"} for speed in (32, 16))
    node.write(GPU, slow | {"gpu_busy_percent": 99})
    checker = after_a_full_run(make_inspector(node))
    assert recheck_failures(checker) == {("pcie.speed", gpu_address(0))}
    node.write(GPU, fast)
    assert not recheck_failures(checker)


def test_a_read_that_hangs_is_the_drivers_fault_and_is_waited_for_once(node, hang):
    checker = after_a_full_run(make_inspector(node))
    hang(f"{HWMON}/power1_input")
    for _ in range(2):
        assert recheck_failures(checker) == {("gpu.responsive", "node")}
    assert len(checker.probe_state.watchdog._stuck) == 1


def test_a_live_log_is_read_on_from_its_end_and_no_command_is_started(tmp_path, monkeypatch):
    ring, open_before = tmp_path / "kmsg", set(os.listdir("/proc/self/fd"))
    ring.write_text(boot := "5,0,0,-;Linux version 6.8.0\n")
    for module in ("machine.live", "checks.kernel.probe"):
        monkeypatch.setattr(f"preflight.{module}.KERNEL_LOG", str(ring))
    checker = after_a_full_run(Inspector(None, Profile()))
    monkeypatch.setattr(checker.probe_state.commands, "run", lambda *_: pytest.fail("a command"))
    ring.write_text(f"{'?' * len(boot)}3,1,1000000,-;{OFF_THE_BUS}\n")  # its start is not reread
    for _ in range(2):
        report, facts = checker.recheck()
        assert statuses(report, "kernel.gpu") == {"fail"}
        assert [event.count for event in facts.kernel_log.events] == [1]
    del checker, facts
    gc.collect()
    assert set(os.listdir("/proc/self/fd")) <= open_before


def damages_to(content):
    yield None
    if len(content) == 4096:
        yield config_space(control=KERNEL_DEFAULT_ACS)
        return
    for number in (b"0", b"150000", b"999999999999"):
        yield re.sub(rb"\d+", number, content)
    yield re.sub(rb"\d+", lambda digits: b"%d" % (int(digits[0]) // 2), content)


def one_of_each_kind(files):
    """Pick each kind of file for a GPU, a NIC, the GPU's switch port, a bridge and the host."""
    endpoints = f"{gpu_address(0)}|{nic_address(0)}|{SWITCH_PORT[-12:]}(?=/\\w+$)"

    def kind(file):
        device = re.search(endpoints, file)
        return device and device[0], re.sub(r"\d", "", re.sub(r".*/0000:[^/]+/", "", file))

    first_slot = (f for f in sorted(files, reverse=True) if "/pci0000:22/" not in f)
    return [(file, files[file]) for file in {kind(file): file for file in first_slot}.values()]


@pytest.mark.slow
@pytest.mark.parametrize("has_profile", [True, False])
def test_damage_to_any_file_fails_a_recheck_as_it_does_every_check(
    node, tmp_path, read_from_memory, has_profile
):
    """This finds a check that wrongly has `before_job=False`, or gives up too soon."""
    node.answer(LOG_CLOCK, 1000)
    plain, recorder = make_inspector(node), Recorder(open_machine(node.root))
    plain.inspect(machine=recorder)
    (tmp_path / "learnt.toml").write_text(learn_profile(Node(plain.facts, plain.profile)))
    profile = load_profile(tmp_path / "learnt.toml") if has_profile else Profile()
    root, failed = NodeInMemory.read(node), set()
    open_in_memory = read_from_memory(root)
    checker = after_a_full_run(Inspector(None, profile))
    for file, content in one_of_each_kind({file: root.files[file] for file in recorder.files}):
        for damage in {*damages_to(content)} - {content}:
            root.files.pop(file) if damage is None else root.files.update({file: damage})
            facts = gather_facts(open_in_memory(quick=True), profile)
            expected = failures(run_checks(Node(facts, profile, checker.earlier)))
            assert recheck_failures(checker) == expected, (file, damage)
            failed |= {check for check, _ in expected}
            root.files[file] = content
    assert {"pcie.width", "pcie.aer", "gpu.ecc", "host.ecc"} <= failed
