"""Learning a profile, applying it, and reporting mistakes in it."""

import re

import pytest

from preflight import PreflightError, check_node
from preflight.simulate.node import gpu_address, make_node, nic_address
from tests.support.checking import only_finding, problems
from tests.support.processes import preflight


@pytest.fixture
def profile(tmp_path):
    return tmp_path / "profile.toml"


@pytest.fixture
def learnt(node, profile):
    result = preflight("profile", "learn", "--root", node.root)
    assert (result.returncode, result.stderr) == (0, "")
    profile.write_text(result.stdout)
    return profile


@pytest.mark.slow
def test_an_identical_node_passes_a_learnt_profile(learnt, tmp_path):
    twin = make_node(tmp_path / "n002", "n002")
    assert problems(check_node(root=twin.root, profile=learnt)) == {}
    assert "# None" not in learnt.read_text()
    assert "simulated" in learnt.read_text()


@pytest.mark.slow
def test_with_a_learnt_profile_whatever_is_missing_or_downgraded_fails(learnt, tmp_path):
    other = make_node(tmp_path / "n002", "n002", gpus=4, nics=4)
    other.write("/proc", {"meminfo": "MemTotal: 2178000000 kB\nMemAvailable: 2100000000 kB"})
    other.write("/proc/sys/kernel", {"osrelease": "6.11.0-1"})
    other.write(f"/sys/bus/pci/devices/{nic_address(1)}", {"current_link_speed": "16.0 GT/s PCIe"})
    narrow = {"current_link_width": 8, "max_link_width": 8}
    other.write(f"/sys/bus/pci/devices/{gpu_address(1)}", narrow)
    other.write("/sys/class/infiniband/ionic_2/ports/1", {"rate": "200 Gb/sec (4X HDR)"})
    found = problems(check_node(root=other.root, profile=learnt))
    assert (
        found.items()
        >= {
            ("host.memory", "node"): "fail",
            ("gpu.presence", "node"): "fail",
            ("rdma.link", "ionic_7"): "fail",
            ("rdma.rate", "ionic_2"): "fail",
            ("pcie.speed", nic_address(1)): "fail",
            ("pcie.width", gpu_address(1)): "fail",
            ("software.version", "kernel"): "warn",
        }.items()
    )


@pytest.mark.slow
def test_learning_from_a_faulty_node_says_so(node):
    node.set_port("ionic_3", up=False)
    assert "rdma.link" in preflight("profile", "learn", "--root", node.root).stderr


@pytest.mark.slow
def test_this_machine_passes_its_own_profile(profile):
    profile.write_text(preflight("profile", "learn").stdout)
    assert only_finding(check_node(profile=profile), "host.cpus").status == "pass"


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("gpu.count = 8", "warn"),
        ('[checks."numa.balancing"]\nseverity = "fail"', "fail"),
        ('[checks.numa.balancing]\nseverity = "off"', "skip"),
    ],
)
def test_a_profile_can_change_a_checks_severity(node, profile, text, status):
    node.write("/proc/sys/kernel", {"numa_balancing": 1})
    profile.write_text(text)
    assert (
        only_finding(check_node(root=node.root, profile=profile), "numa.balancing").status == status
    )


def test_no_severity_turns_unknown_into_a_failure(node, profile):
    node.write("/proc/sys/kernel", {"numa_balancing": ""})
    profile.write_text('checks."numa.balancing".severity = "fail"')
    assert (
        only_finding(check_node(root=node.root, profile=profile), "numa.balancing").status
        == "unknown"
    )


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("[gpus]\ncount = 8", "gpus: .*'gpu'"),
        ("[gpu]\ncuont = 8", "gpu.cuont: .*'count'"),
        ("software.kernal = '6'", "software.kernal: .*'kernel'"),
        ("software.rocm = 6.4", "software.rocm: .*quotes"),
        ("[checks.'rdma.lnk']", "checks.rdma.lnk: .*'rdma.link'"),
        (
            "checks.host.memory.tolerance = 4",
            "checks.host.memory.tolerance: .*'tolerance_pct'",
        ),
        ("checks.host.memory.tolerance_pct = 'x'", "checks.host.memory.tolerance_pct: Input"),
        ("checks.host.memory.severity = 'error'", "checks.host.memory.severity: .*'warn'"),
        ("host.mounts = ['data']", "host.mounts.0: .*absolute"),
        ("# nothing", ".*profile learn"),
        ("scripts.x = 'reboot'", "scripts: "),
    ],
)
def test_an_error_names_the_file_the_key_and_the_nearest_valid_name(node, profile, text, error):
    profile.write_text(text)
    with pytest.raises(PreflightError) as raised:
        check_node(root=node.root, profile=profile)
    assert re.match(f"{re.escape(str(profile))}: {error}", str(raised.value))
