"""The congestion counters of each driver, as a report carries them."""

import json
import shutil

import pytest

from preflight.checks.runner import check_node
from preflight.machine.root_folder import FolderMachine
from preflight.model.report import CONGESTION_COUNTERS
from tests.support.checking import inspect, make_inspector, problems

PORT = "/sys/class/infiniband/ionic_0/ports/1"
ETHTOOL = "ethtool -S benic1p1"


def first_port(report):
    return [(getattr(report.telemetry.ports, name) or [None])[0] for name in CONGESTION_COUNTERS]


def set_counters(node, files, ethtool):
    shutil.rmtree(node.path(f"{PORT}/hw_counters"))
    node.write(f"{PORT}/hw_counters", files)
    node.command(ETHTOOL, ethtool)


@pytest.mark.parametrize(
    ("files", "statistics"),
    [
        pytest.param(
            {"rx_rdma_ecn_pkts": 3, "rx_rdma_cnp_pkts": 4, "tx_rdma_retx_pkts": 5},
            {"frames_rx_pause": 4, "frames_rx_pripause": 6, "frames_tx_pripause": 20}
            | {"rx_pripause_3_1us_count": 99},
            id="ionic",
        ),
        pytest.param(
            {"np_ecn_marked_roce_packets": 3, "rp_cnp_handled": 4, "roce_adp_retrans": 5}
            | {"local_ack_timeout_err": 0},
            {"rx_pause_ctrl_phy": 10, "tx_pause_ctrl_phy": 20, "rx_prio3_pause": 10},
            id="mlx5",
        ),
        pytest.param(
            {"rx_ecn_marked_pkts": 3, "rx_cnp_pkts": 4, "to_retransmits": 5},
            {"rx_pause_frames": 4, "rx_pfc_frames": 6, "tx_pfc_frames": 20}
            | {"rx_pfc_ena_frames_pri3": 6},
            id="bnxt_re",
        ),
    ],
)
def test_each_drivers_counters_are_read(node, files, statistics):
    set_counters(node, files, "".join(f"     {k}: {n}\n" for k, n in statistics.items()))
    assert first_port(inspect(node)) == [10, 20, 3, 4, 5]


def test_unreadable_counters_are_null_and_neither_they_nor_high_ones_are_a_problem(node):
    files = {"rx_rdma_ecn_pkts": "garbage", "rx_rdma_cnp_pkts": 10**15}
    node.write(f"{PORT}/hw_counters", files | {"tx_rdma_retx_pkts": 2**64 - 1})
    node.command(ETHTOOL, "     frames_rx_pause: 1\n", code=None)
    report = inspect(node)
    assert (first_port(report), problems(report)) == ([None, None, None, 10**15, None], {})


@pytest.mark.parametrize("one_thread_seconds", [60, 0])
def test_a_recheck_reads_none(node, monkeypatch, one_thread_seconds):
    monkeypatch.setattr("preflight.checks.runner.ONE_THREAD_SECONDS", one_thread_seconds)
    paths, read = [], FolderMachine.read_bytes
    monkeypatch.setattr(FolderMachine, "read_bytes", lambda m, p: paths.append(p) or read(m, p))
    inspector, counter = make_inspector(node), f"{PORT}/hw_counters/rx_rdma_cnp_pkts"
    inspector.inspect()
    inspector.recheck()
    assert paths.count(counter) == 1


def test_a_real_pollaras_output_has_all_but_retransmits(node, captures):
    files = json.loads((captures / "nic-tools/rdma-statistic-ionic.json").read_text())[0]
    set_counters(node, files, (captures / "nic-tools/ethtool-S-ionic-pf.txt").read_text())
    assert first_port(inspect(node)) == [0, 0, 0, 0, None]


def test_roces_counters_are_not_read_on_a_real_infiniband_port(captures):
    ports = check_node(root=captures / "sysfs/infiniband-mlx5-h100.tar.gz").telemetry.ports
    read = [name for name, n in zip(ports.names, ports.retransmits, strict=True) if n is not None]
    assert read == ["mlx5_bond_0"]
