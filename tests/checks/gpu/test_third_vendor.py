"""A GPU of a third vendor is never treated as AMD's or NVIDIA's."""

from threading import Event

import pytest

from preflight.bench.plan import torch_indices
from preflight.bench.rccl_tests import measure_collective
from preflight.checks.facts import gather_facts
from preflight.checks.gpu.vendor import GpuVendor
from preflight.checks.gpu.vendors import VENDORS
from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.machine import open_machine
from preflight.simulate.node import gpu_address, swap_in_h100s
from preflight_agent.loop.benchmarking import why_busy
from preflight_cli.settings import load_settings
from tests.support.checking import inspect, is_bug


class Acme(GpuVendor):
    """A vendor that defines only what it must."""

    name, pci_id, driver = "Acme", 0xAC3E, "acme"

    def is_gpu(self, function):
        return function.kind == 0x0302


@pytest.fixture
def acme_node(node):
    """Return a node whose GPUs keep an H100's class and NVML output, so a fallback would pass."""
    swap_in_h100s(node)
    for slot in range(8):
        device = f"{PCI_DEVICES}/{gpu_address(slot)}"
        node.write(device, {"vendor": "0xac3e"})
        node.link(f"{device}/driver", "/sys/bus/pci/drivers/acme")
    return node


@pytest.fixture
def with_acme(monkeypatch):
    monkeypatch.setitem(VENDORS, Acme.pci_id, Acme())


def gpu_statuses(report):
    checks_by_status = {}
    for finding in report.findings:
        if finding.area in ("gpu", "xgmi") or finding.check in ("rdma.gpu_direct", "host.iommu"):
            checks_by_status.setdefault(finding.status.value, set()).add(finding.check)
    return checks_by_status


def test_gpus_of_an_unknown_vendor_are_skipped(acme_node):
    report = inspect(acme_node)
    assert report.inventory.gpus == []
    checks_by_status = gpu_statuses(report)
    # Eight AI NICs with no GPU beside them are worth a warning.
    assert checks_by_status.pop("warn") == {"gpu.presence"}
    assert checks_by_status.keys() == {"skip"}


def test_what_a_vendor_leaves_out_is_unknown_or_skipped(acme_node, with_acme):
    report = inspect(acme_node)
    assert [gpu.model for gpu in report.inventory.gpus] == ["ac3e:2330"] * 8
    checks_by_status = gpu_statuses(report)
    assert checks_by_status.pop("pass") == {"gpu.presence"}
    assert checks_by_status.keys() == {"skip", "unknown"}
    assert checks_by_status["skip"] >= {"gpu.nvlink", "gpu.fabric", "xgmi.mesh", "host.iommu"}
    assert checks_by_status["unknown"] >= {
        "gpu.driver",
        "gpu.ecc",
        "gpu.processes",
        "rdma.gpu_direct",
    }
    assert not any(map(is_bug, report.findings))


def test_a_vendors_own_driver_is_expected(acme_node, with_acme):
    acme_node.link(f"{PCI_DEVICES}/{gpu_address(3)}/driver", "/sys/bus/pci/drivers/nvidia")
    findings = inspect(acme_node).findings
    failed = {
        (finding.check, finding.component) for finding in findings if finding.status.value == "fail"
    }
    assert failed == {("gpu.driver", gpu_address(3))}


def test_gpus_whose_processes_cannot_be_read_are_not_idle(acme_node, monkeypatch):
    monkeypatch.setattr("psutil.process_iter", lambda _: [])  # no slurmd to ask
    machine, settings = open_machine(acme_node.root), load_settings()
    assert why_busy(machine, gather_facts(machine), "n001", settings) is None
    monkeypatch.setitem(VENDORS, Acme.pci_id, Acme())
    assert why_busy(machine, gather_facts(machine), "n001", settings) is not None


def test_benchmarks_assume_neither_cuda_nor_nccl(acme_node, with_acme, tmp_path):
    program = tmp_path / "all_reduce_perf"
    program.write_text("#!/bin/sh\nexit 1\n")
    program.chmod(0o755)
    facts = gather_facts(open_machine(acme_node.root))
    assert torch_indices(facts, [None] * len(facts.known_gpus)) == {}
    outcome = measure_collective(
        collective="allreduce",
        facts=facts,
        largest_bytes=2**20,
        timeout=5,
        cancel=Event(),
        folder=tmp_path,
    )
    assert outcome is None
