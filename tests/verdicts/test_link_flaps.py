"""A node notices a link that flaps, from its counters or from the kernel log."""

import pytest

from preflight.simulate.node import nic_address
from tests.support import nics
from tests.support.checking import advance_time, make_inspector, problems
from tests.support.nics import set_interface, set_port_files

FLAPPING = ("rdma.flaps", "ionic_3")
UPTIME = 864_000


def set_uptime(node, seconds):
    node.write("/proc", {"uptime": f"{seconds}.0 1.0"})


def rdma_problems(node_inspector, after=0):
    advance_time(node_inspector, after)
    return problems(node_inspector.inspect(["rdma"]))


def log_flaps(node, down, up, times=10, ago=0):
    lines = [down, up] * times
    began = UPTIME - ago - len(lines) * 3
    log = [f"6,{n},{(began + 3 * n) * 10**6},-;{line}" for n, line in enumerate(lines)]
    node.write("/dev", {"kmsg": "\n".join([*log, f"6,{len(log)},{UPTIME * 10**6},-;now"])})


def test_an_agent_that_starts_after_the_flaps_warns_until_it_has_watched_the_port(node):
    set_interface(node, 3, carrier_down_count=11)
    node_inspector = make_inspector(node)
    assert (
        rdma_problems(node_inspector)
        == rdma_problems(node_inspector, 10)
        == rdma_problems(node_inspector, 60)
        == {FLAPPING: "warn"}
    )
    assert rdma_problems(node_inspector, 400) == {}


def test_flaps_during_a_boot_still_count_after_it(node):
    node_inspector = make_inspector(node)
    for uptime in (230, 290, 350, 410):
        set_uptime(node, uptime)
        assert rdma_problems(node_inspector, 60) == ({} if uptime == 230 else {FLAPPING: "warn"})
        set_interface(node, 3, carrier_down_count=11)


@pytest.mark.parametrize(("uptime", "drops"), [(100, 4), (400, 4), (200 * 86400, 30)])
def test_bring_up_and_years_of_switch_reboots_are_not_flaps(node, uptime, drops):
    set_uptime(node, uptime)
    for slot in range(8):
        set_interface(node, slot, carrier_down_count=drops + slot % 2)
    assert problems(nics.inspect(node)) == {}


@pytest.mark.parametrize(("ago", "expected"), [(0, {FLAPPING: "warn"}), (86400, {})])
def test_the_kernel_log_tells_a_single_check_when_the_flaps_were(node, ago, expected):
    set_interface(node, 3, carrier_down_count=11)
    nic = f"ionic {nic_address(3)} benic4p1"
    log_flaps(node, f"{nic}: Link down", f"{nic}: Link up - 400 Gbps", ago=ago)
    assert problems(nics.inspect(node)) == expected


def test_flaps_count_although_link_downed_does_not_rise(node):
    set_port_files(node, "ionic_3", {"counters/link_downed": 0})
    node_inspector = make_inspector(node)
    rdma_problems(node_inspector)
    set_interface(node, 3, carrier_down_count=11)
    assert rdma_problems(node_inspector, 60) == {FLAPPING: "fail"}


@pytest.mark.parametrize("readings", [(0, 10, 0), (8, 10), (40, 10)])
def test_clearing_the_counter_hides_no_flap(node, readings):
    node_inspector = make_inspector(node)
    for count in readings:
        set_port_files(node, "ionic_3", {"counters/link_downed": count})
        found = rdma_problems(node_inspector, 60)
    assert found == {FLAPPING: "warn" if readings == (8, 10) else "fail"}


@pytest.mark.parametrize(
    ("line", "down", "up", "part"),
    [
        ("mlx5_core 0000:06:00.0 eth2: Link {}", "down", "up", "0000:06:00.0"),
        ("bnxt_en 0000:06:00.0 eth2: NIC Link is {}", "Down", "Up", "0000:06:00.0"),
        ("infiniband mlx5_3: Port: 1 Link {}", "DOWN", "ACTIVE", "mlx5_3"),
        ("mlx5_core 0000:06:00.0 mlx5_3: Port: 1 Link {}", "DOWN", "ACTIVE", "0000:06:00.0"),
    ],
)
def test_the_kernel_log_shows_flaps_that_no_counter_does(node, line, down, up, part):
    for times, expected in ((2, {}), (10, {("kernel.nic", part): "warn"})):
        log_flaps(node, line.format(down), line.format(up), times)
        assert problems(make_inspector(node).inspect(["kernel"])) == expected
