import pytest

from preflight.machine.root import FolderMachine
from tests.support.checking import inspector, only, problems, wait
from tests.support.messages import mentions, numbers
from tests.support.nics import AREAS, RAILS, inspect, set_interface, set_port_files


@pytest.fixture
def watcher(node):
    """Gives a function that looks at the node again, so many seconds later."""
    checker = inspector(node)

    def look(after=0):
        wait(checker, after)
        return checker.inspect(AREAS)

    return look


@pytest.fixture
def reads(monkeypatch):
    """Every file that is opened."""
    paths, real = [], FolderMachine.read_bytes
    monkeypatch.setattr(FolderMachine, "read_bytes", lambda m, p: paths.append(p) or real(m, p))
    return paths


def test_a_flapping_rail_fails_and_recovers_once_it_has_been_quiet(node, watcher):
    watcher()
    set_interface(node, 3, carrier_down_count=2)
    assert problems(watcher(after=60)) == {("rdma.flaps", "ionic_3"): "warn"}
    set_interface(node, 3, carrier_down_count=4)
    assert problems(watcher(after=60)) == {("rdma.flaps", "ionic_3"): "fail"}
    assert only(watcher(after=700), "rdma.flaps", "ionic_3").status == "pass"


def test_flaps_while_the_node_boots_are_not_held_against_it(node, watcher):
    node.write("/proc", {"uptime": "40.0 1.0"})
    watcher()
    set_interface(node, 3, carrier_down_count=4)
    node.write("/proc", {"uptime": "100.0 1.0"})
    assert problems(watcher(after=60)) == {}


def test_a_single_look_judges_flaps_against_the_uptime(node):
    for slot in range(8):
        set_interface(node, slot, carrier_down_count=40)
    assert problems(inspect(node)) == {}
    node.write("/proc", {"uptime": "7200.0 1.0"})
    assert problems(inspect(node)) == {("rdma.flaps", rail): "warn" for rail in RAILS}


def test_counters_at_their_ceilings_are_blind_not_quiet(node, watcher):
    ceilings = {"link_downed": 255, "port_xmit_discards": 65535, "port_xmit_wait": 4294967295}
    for nic in RAILS[3:5]:
        set_port_files(node, nic, {f"counters/{name}": n for name, n in ceilings.items()})
    node.path("/sys/class/net/benic4p1/carrier_down_count").unlink()
    for report in (watcher(), watcher(after=60)):
        assert problems(report) == {
            ("rdma.flaps", "ionic_3"): "unknown",  # ionic_4's interface still counts
            ("rdma.errors", "ionic_3"): "unknown",
            ("rdma.errors", "ionic_4"): "unknown",
        }
        assert mentions(only(report, "rdma.flaps", "ionic_3").message, "link_downed", 255)


@pytest.mark.parametrize(
    ("counter", "count"),
    [
        ("hw_counters/req_tx_retry_excd_err", 1541),
        ("hw_counters/packet_seq_err", 50_000),
        ("hw_counters/res_tx_pci_err", 1),
        ("counters/symbol_error", 900),
    ],
)
def test_errors_that_grow_on_one_rail_name_it(node, watcher, counter, count):
    set_port_files(node, "ionic_5", {counter: 7000})
    watcher()
    assert problems(watcher(after=60)) == {}
    set_port_files(node, "ionic_5", {counter: 7000 + count})
    report = watcher(after=60)
    assert problems(report) == {("rdma.errors", "ionic_5"): "warn"}
    assert numbers(only(report, "rdma.errors", "ionic_5").message)[0] == count


def test_congestion_and_a_dead_peer_are_no_fault_of_this_node(node, watcher):
    watcher()
    for nic in RAILS:
        set_port_files(node, nic, {"hw_counters/req_tx_retry_excd_err": 1541})
    busy = ("hw_counters/rx_rdma_ecn_pkts", "hw_counters/tx_rdma_cnp_pkts")
    set_port_files(node, "ionic_5", dict.fromkeys(busy, 10**9))
    assert problems(watcher(after=60)) == {}


def test_a_counter_that_the_driver_refuses_costs_only_itself_and_is_not_read_again(
    node, watcher, reads
):
    refused = "/sys/class/infiniband/ionic_3/ports/1/counters/symbol_error"
    node.path(refused).mkdir(parents=True)  # it is listed, and reading it gives an error
    assert problems(watcher()) == {("rdma.errors", "ionic_3"): "unknown"}
    set_port_files(node, "ionic_3", {"hw_counters/req_tx_retry_excd_err": 1541})
    assert problems(watcher(after=60)) == {("rdma.errors", "ionic_3"): "warn"}
    assert reads.count(refused) == 1


def test_an_ignored_device_is_never_read(node, reads):
    report = inspect(node, rdma={"ignore": ["ionic_3"]})
    assert problems(report) == {}
    assert any("/ionic_2/" in path for path in reads)
    assert not any("/ionic_3/" in path for path in reads)
