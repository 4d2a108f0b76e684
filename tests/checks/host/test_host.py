"""The host's memory, CPUs, clock, kernel settings, limits and software versions."""

import shutil

import pytest

from preflight import check_node
from preflight.simulate.node import SLURMD_PID, make_node
from tests.support.checking import (
    advance_time,
    inspect,
    make_inspector,
    only_finding,
    problems,
    statuses,
)
from tests.support.messages import in_order, numbers

EDAC = "/sys/devices/system/edac/mc"
CPUS = "/sys/devices/system/cpu"


def memlock_line(soft, hard):
    return f"Max locked memory   {soft}   {hard}   bytes"


def test_less_memory_than_the_profile_fails(node):
    finding = only_finding(inspect(node, host={"memory_gib": 2400}), "host.memory")
    assert finding.status == "fail"
    assert in_order(finding.message, "2266 GiB", "2400 GiB")


def test_memory_that_is_used_up_warns(node):
    node.write("/proc", {"meminfo": "MemTotal: 2376000000 kB\nMemAvailable: 1000000 kB"})
    assert problems(inspect(node)) == {("host.memory", "node"): "warn"}


def test_an_empty_meminfo_is_not_zero_memory(node):
    node.write("/proc", {"meminfo": ""})
    assert only_finding(inspect(node, host={"memory_gib": 2266}), "host.memory").status == "unknown"


def test_an_uncorrected_memory_error_latches_and_the_next_is_another_event(node):
    events = []
    for count in (1, 1, 2):
        node.write(f"{EDAC}/mc1", {"ue_count": count})
        finding = only_finding(inspect(node), "host.ecc", "mc1")
        assert finding.status == "fail"
        events.append(finding.event)
    assert events[0] == events[1] != events[2]


def test_corrected_memory_errors_count_as_a_rate_and_age_out(node):
    node.write(f"{EDAC}/mc0", {"ce_count": 5000})  # over ten days
    checker = make_inspector(node)
    assert problems(checker.inspect()) == {}
    advance_time(checker, 60)
    node.write(f"{EDAC}/mc0", {"ce_count": 5500})
    assert problems(checker.inspect()) == {("host.ecc", "mc0"): "warn"}
    advance_time(checker, 590)
    assert problems(checker.inspect()) == {}


def test_a_counter_that_was_reset_is_not_a_negative_rate(node):
    node.write(f"{EDAC}/mc0", {"ce_count": 5000})
    checker = make_inspector(node)
    checker.inspect()
    node.write(f"{EDAC}/mc0", {"ce_count": 3})
    assert numbers(only_finding(checker.inspect(), "host.ecc", "mc0").message)[0] == 3


def test_fewer_cpus_than_the_profile_fails(node):
    node.write(CPUS, {"online": "0-3"})
    assert problems(inspect(node, host={"cpus": 8})) == {("host.cpus", "node"): "fail"}


def test_one_cpu_that_saves_power_is_found(node):
    node.write(f"{CPUS}/cpu6/cpufreq", {"scaling_governor": "powersave"})
    finding = only_finding(inspect(node), "host.governor")
    assert (finding.status, numbers(finding.message)) == ("warn", [1, 8])
    assert "powersave" in finding.message


def test_an_unsynchronised_clock_warns(node):
    node.answer("clock error", 16.0)
    assert problems(inspect(node)) == {("host.clock", "node"): "warn"}


def test_a_missing_boot_flag_warns_and_a_profile_may_list_its_own(node):
    node.write("/proc", {"cmdline": "ro iommu=pt nosmt"})
    assert problems(inspect(node)) == {("host.boot_flags", "node"): "warn"}
    assert problems(inspect(node, host={"boot_flags": ["nosmt"]})) == {}


def test_an_iommu_that_translates_is_found_whatever_the_command_line_says(node):
    node.write("/sys/kernel/iommu_groups/3", {"type": "DMA-FQ"})
    finding = only_finding(inspect(node), "host.iommu")
    assert (finding.status, "iommu=pt" in finding.remedy) == ("warn", True)


@pytest.mark.parametrize(("flag", "status"), [("", "warn"), ("iommu=pt", "pass")])
def test_without_iommu_groups_the_command_line_decides(node, flag, status):
    shutil.rmtree(node.path("/sys/kernel/iommu_groups"))
    node.write("/proc", {"cmdline": f"pci=realloc=off {flag}"})
    assert only_finding(inspect(node), "host.iommu").status == status


@pytest.mark.parametrize(("modes", "status"), [("[madvise] never", "pass"), ("[never]", "warn")])
def test_huge_pages_may_be_on_request_but_not_off(node, modes, status):
    node.write("/sys/kernel/mm/transparent_hugepage", {"enabled": f"always {modes}"})
    assert only_finding(inspect(node), "host.huge_pages").status == status


@pytest.mark.parametrize(
    ("soft", "hard", "status"),
    [(65536, 65536, "fail"), (8 << 20, 8 << 20, "fail"), (65536, "unlimited", "warn")],
)
def test_slurmds_memlock_limit_counts_and_our_own_does_not(node, soft, hard, status):
    node.write("/proc", {"self/limits": memlock_line(65536, 65536)})
    assert problems(inspect(node)) == {}
    node.write(f"/proc/{SLURMD_PID}", {"limits": memlock_line(soft, hard)})
    assert problems(inspect(node)) == {("host.memlock", "slurmd"): status}


def test_inside_a_job_its_own_memlock_limit_warns(node):
    node.answer("variables", {"SLURM_JOB_ID": "7"})
    node.write("/proc", {"self/limits": memlock_line(65536, 65536)})
    assert problems(inspect(node)) == {("host.memlock", "job"): "warn"}


def test_a_laptop_gets_no_tuning_advice(tmp_path):
    laptop = make_node(tmp_path, gpus=0, nics=0)
    laptop.write("/proc", {"sys/kernel/numa_balancing": 1, "cmdline": "quiet splash"})
    laptop.write(f"{CPUS}/cpu0/cpufreq", {"scaling_governor": "powersave"})
    laptop.write(f"/proc/{SLURMD_PID}", {"limits": memlock_line(65536, 65536)})
    laptop.answer("clock error", 16.0)
    report = inspect(laptop)
    assert (report.verdict, statuses(report, "numa.balancing")) == ("pass", {"skip"})


def test_a_version_that_the_profile_does_not_accept_warns(node):
    accepted = {"kernel": ["5.15.0-1", "6.8.0-*"], "amdgpu": "6.14.14", "nvidia": "570.1"}
    report = inspect(node, software=accepted)
    assert problems(report) == {
        ("software.version", "amdgpu"): "warn",
        ("software.version", "nvidia"): "warn",
    }
    assert report.inventory.software["amdgpu"] == "6.12.12"


def test_this_machines_own_kernel_is_read(tmp_path):
    profile = tmp_path / "profile.toml"
    profile.write_text(
        'host = {cpus = 1, mounts = ["/proc", "/no/such/mount"]}\nsoftware.kernel = "*.*"'
    )
    report = check_node(profile=profile)
    for check in ("host.cpus", "software.version"):
        assert statuses(report, check) == {"pass"}
    for check in ("host.memory", "host.disk", "numa.memory"):
        assert "unknown" not in statuses(report, check)
    assert only_finding(report, "host.mount", "/proc").status == "pass"
    assert only_finding(report, "host.mount", "/no/such/mount").status == "fail"


@pytest.mark.parametrize("status", ["Uid:\t1000\t1000\nNSpid:\t900", "Uid:\t0\t0\nNSpid:\t900\t1"])
def test_a_slurmd_of_a_user_or_a_container_is_ignored(node, status):
    node.write(
        "/proc/900", {"comm": "slurmd", "status": status, "limits": memlock_line(65536, 65536)}
    )
    node.write(f"/proc/{SLURMD_PID}", {"status": f"Uid:\t0\t0\nNSpid:\t{SLURMD_PID}\nNSpgid:\t1"})
    assert only_finding(inspect(node), "host.memlock").status == "pass"
