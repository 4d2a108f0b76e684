"""The faults that the demo plants, and the states that they should cause."""

from dataclasses import dataclass

from preflight.simulate.node import gpu_address
from preflight_cli.demo.scenario import OFFENDER


@dataclass(frozen=True)
class Planted:
    """A planted fault and the state that it should cause."""

    node: str
    component: str | None
    check: str | None  # or the metric, or what has drifted
    state: str
    what: str


PLANTED = (
    Planted("n007", "ionic_3", "rdma.link", "blocked", "a NIC's port is down"),
    Planted("n019", "ionic_3", "rdma.link", "blocked", "a NIC's port is down"),
    Planted("n012", gpu_address(5), "gemm.bf16", "blocked", "a GPU was slow twice"),
    Planted("n023", gpu_address(2), "gpu.ecc", "blocked", "a GPU has uncorrectable errors"),
    Planted("n028", gpu_address(6), "pcie.width", "blocked", "a PCIe link is at half width"),
    Planted("n038", gpu_address(1), "xgmi.links", "blocked", "an XGMI link is down"),
    Planted("n038", gpu_address(4), "xgmi.links", "blocked", "an XGMI link is down"),
    Planted("n052", "ionic_6", "bench.fabric", "blocked", "a rail is slow with every partner"),
    Planted("n030", gpu_address(0), "hbm.copy", "degraded", "a GPU was slow once"),
    Planted("n045", gpu_address(3), "gpu.throttling", "degraded", "a GPU throttles under a job"),
    Planted("n061", None, None, "unknown", "it has stopped reporting"),
    Planted("n057", None, "nic_firmware", "healthy", "its NICs have older firmware"),
    Planted("n058", None, "nic_firmware", "healthy", "its NICs have older firmware"),
    Planted(OFFENDER, "ionic_1", "rdma.link", "healthy", "one port has failed three times"),
)
