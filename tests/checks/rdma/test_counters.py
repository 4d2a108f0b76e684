"""Tests link flaps and error counters across several check runs."""

import pytest

from preflight.machine.root_folder import FolderMachine
from tests.support.checking import advance_time, make_inspector, only_finding, problems
from tests.support.messages import mentions, numbers
from tests.support.nics import AREAS, RAILS, inspect, set_interface, set_port_files


@pytest.fixture
def check_again(node):
    """Return a function that checks the node again, `after` seconds later."""
    checker = make_inspector(node)

    def check(after=0):
        advance_time(checker, after)
        return checker.inspect(AREAS)

    return check


@pytest.fixture
def paths_read(monkeypatch):
    """Return a list that collects the path of every file that is read."""
    paths, real = [], FolderMachine.read_bytes
    monkeypatch.setattr(FolderMachine, "read_bytes", lambda m, p: paths.append(p) or real(m, p))
    return paths


def test_a_flapping_rail_fails_and_recovers_once_it_has_been_quiet(node, check_again):
    check_again()
    set_interface(node, 3, carrier_down_count=2)
    assert problems(check_again(after=60)) == {("rdma.flaps", "ionic_3"): "warn"}
    set_interface(node, 3, carrier_down_count=4)
    assert problems(check_again(after=60)) == {("rdma.flaps", "ionic_3"): "fail"}
    assert only_finding(check_again(after=700), "rdma.flaps", "ionic_3").status == "pass"


def test_flaps_during_boot_are_ignored(node, check_again):
    node.write("/proc", {"uptime": "40.0 1.0"})
    check_again()
    set_interface(node, 3, carrier_down_count=4)
    node.write("/proc", {"uptime": "100.0 1.0"})
    assert problems(check_again(after=60)) == {}


def test_a_single_check_run_compares_flaps_with_the_uptime(node):
    for slot in range(8):
        set_interface(node, slot, carrier_down_count=40)
    assert problems(inspect(node)) == {}
    node.write("/proc", {"uptime": "7200.0 1.0"})
    assert problems(inspect(node)) == {("rdma.flaps", rail): "warn" for rail in RAILS}


def test_saturated_counters_are_unknown(node, check_again):
    ceilings = {"link_downed": 255, "port_xmit_discards": 65535, "port_xmit_wait": 4294967295}
    for nic in RAILS[3:5]:
        set_port_files(node, nic, {f"counters/{name}": n for name, n in ceilings.items()})
    node.path("/sys/class/net/benic4p1/carrier_down_count").unlink()
    for report in (check_again(), check_again(after=60)):
        assert problems(report) == {
            ("rdma.flaps", "ionic_3"): "unknown",  # ionic_4's interface still counts
            ("rdma.errors", "ionic_3"): "unknown",
            ("rdma.errors", "ionic_4"): "unknown",
        }
        assert mentions(only_finding(report, "rdma.flaps", "ionic_3").message, "link_downed", 255)


@pytest.mark.parametrize(
    ("counter", "count"),
    [
        ("hw_counters/req_tx_retry_excd_err", 1541),
        ("hw_counters/packet_seq_err", 50_000),
        ("hw_counters/res_tx_pci_err", 1),
        ("counters/symbol_error", 900),
    ],
)
def test_errors_that_grow_on_one_rail_warn_on_that_rail(node, check_again, counter, count):
    set_port_files(node, "ionic_5", {counter: 7000})
    check_again()
    assert problems(check_again(after=60)) == {}
    set_port_files(node, "ionic_5", {counter: 7000 + count})
    report = check_again(after=60)
    assert problems(report) == {("rdma.errors", "ionic_5"): "warn"}
    assert numbers(only_finding(report, "rdma.errors", "ionic_5").message)[0] == count


def test_congestion_and_a_dead_peer_are_no_fault_of_this_node(node, check_again):
    check_again()
    for nic in RAILS:
        set_port_files(node, nic, {"hw_counters/req_tx_retry_excd_err": 1541})
    busy = ("hw_counters/rx_rdma_ecn_pkts", "hw_counters/tx_rdma_cnp_pkts")
    set_port_files(node, "ionic_5", dict.fromkeys(busy, 10**9))
    assert problems(check_again(after=60)) == {}


def test_an_unreadable_counter_hides_no_other_and_is_not_read_again(node, check_again, paths_read):
    refused = "/sys/class/infiniband/ionic_3/ports/1/counters/symbol_error"
    node.path(refused).mkdir(parents=True)  # it is listed, and reading it gives an error
    assert problems(check_again()) == {("rdma.errors", "ionic_3"): "unknown"}
    set_port_files(node, "ionic_3", {"hw_counters/req_tx_retry_excd_err": 1541})
    assert problems(check_again(after=60)) == {("rdma.errors", "ionic_3"): "warn"}
    assert paths_read.count(refused) == 1


def test_an_ignored_device_is_never_read(node, paths_read):
    report = inspect(node, rdma={"ignore": ["ionic_3"]})
    assert problems(report) == {}
    assert any("/ionic_2/" in path for path in paths_read)
    assert not any("/ionic_3/" in path for path in paths_read)
