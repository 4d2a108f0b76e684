"""Lists this node's NICs, and picks the GPU and environment that bind a worker to each."""

import contextlib
import ipaddress
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import psutil

from preflight.bench.nic_environment import NIC_ONLY, RCCL_LOGGING, rdma_variables
from preflight.bench.plan import torch_indices
from preflight.checks.base import Node
from preflight.checks.rdma.probe import Port
from preflight.checks.rdma.rails import nearest_gpu, rails
from preflight.fabric.messages import MAX_ADDRESSES, MAX_DEVICES, Device
from preflight.machine.missing_readings import GapError, known
from preflight.model.base_record import clip

# After an error torch would set a key in the shared store that stalls every other group.
ISOLATE_ERRORS = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}


@dataclass(frozen=True)
class WorkerConfig:
    """The GPU and the environment variables of one worker."""

    gpu: int | None  # torch's index, or None on CPUs
    environment: dict[str, str]
    needs_rdma: bool


@dataclass(frozen=True)
class LocalNics:
    """This node's NICs and GPUs, as far as a fabric run can use them."""

    node: Node
    visible: list[str | None]  # the PCI address of each GPU that torch sees, if it is known
    interface: str | None = None  # on which the other nodes reach this one

    @cached_property
    def ports(self) -> dict[str, list[Port]]:
        """The RDMA ports of each device that a worker can be bound to, by name and in PCI order.

        A device is usually one port. But EFA's plugin ignores NCCL_IB_HCA, and uses all the NICs on
        its GPU's PCIe switch.
        """
        groups = defaultdict(list)
        for port in sorted(self.node.facts.known_ports, key=lambda port: port.nic.address or ""):
            switch = self.node.facts.switch_above(port.nic.address)
            groups[switch if port.nic.driver == "efa" else port.name].append(port)
        return {clip("+".join(port.name for port in ports)): ports for ports in groups.values()}

    def devices(self) -> list[Device]:
        """Return the RDMA devices and then the network interfaces, each with its problem if any."""
        interfaces = _list_interfaces()
        rail_ports = set()
        with contextlib.suppress(GapError):
            rail_ports = {port.name for port in rails(self.node)}
        rdma = [
            Device(
                name=name,
                slot=ports[0].nic.address and f"{ports[0].nic.address}/{ports[0].number}",
                is_rdma=True,
                is_rail=any(port.name in rail_ports for port in ports),
                gbps=sum(known(port.rate) or 0 for port in ports if port.active) or None,
                problem=next(filter(None, (self._problem(p, interfaces) for p in ports)), None),
            )
            for name, ports in self.ports.items()
        ]
        # A container host has hundreds of interfaces without an address.
        others = sorted(interfaces.values(), key=lambda device: not device.addresses)
        return [*rdma, *others][:MAX_DEVICES]

    def rail_workers(self, devices: Mapping[str, str]) -> dict[str, WorkerConfig]:
        """Configure one worker for each rail, given its device. Each uses only that device."""
        configs: dict[str, WorkerConfig] = {}
        for rail, device in devices.items():
            gpu = self._gpu_for(device, Counter(config.gpu for config in configs.values()))
            configs[rail] = self._configure_worker([device], gpu, NIC_ONLY)
        return configs

    def baseline_workers(self, devices: Mapping[str, str]) -> dict[str, WorkerConfig]:
        """Configure one worker for each GPU, with every rail and path open, as in a job."""
        gpus: Sequence[int | None] = range(len(self.visible)) or [None]
        return {str(gpu or 0): self._configure_worker([*devices.values()], gpu, {}) for gpu in gpus}

    def _configure_worker(
        self, devices: list[str], gpu: int | None, limits: Mapping[str, str]
    ) -> WorkerConfig:
        ports = [port for device in devices for port in self.ports.get(device, ())]
        if gpu is None:
            interfaces = {port.name: known(port.interface) for port in ports}
            names = ",".join(interfaces.get(device) or device for device in devices)
            gloo = {"GLOO_SOCKET_IFNAME": names, "GLOO_DEVICE_TRANSPORT": "TCP"}
            return WorkerConfig(None, gloo, needs_rdma=False)
        if ports:
            network = rdma_variables(ports, self.node.profile)
            # RCCL bootstraps over TCP, by default on the first interface that it finds.
            # That may be a rail that the others have no route to, or the very one that is broken.
            if self.interface and not self._is_configured("NCCL_SOCKET_IFNAME"):
                network["NCCL_SOCKET_IFNAME"] = f"={self.interface}"
        else:
            network = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "=" + ",".join(devices)}
        environment = {**RCCL_LOGGING, **ISOLATE_ERRORS, **limits, **network}
        return WorkerConfig(gpu, environment, needs_rdma=bool(ports))

    def _is_configured(self, name: str) -> bool:
        """Return whether the job or the site's RCCL file sets a variable that ours would hide."""
        rdma = known(self.node.facts.rdma)
        return bool(os.environ.get(name) or (rdma and rdma.settings.readable(name)))

    def _gpu_for(self, device: str, workers_per_gpu: Counter[int | None]) -> int | None:
        """Return the nearest GPU, or of several the least used: sharing one slows both rails."""
        indices = torch_indices(self.node.facts, self.visible)
        visible_gpus = [gpu for gpu in self.node.facts.known_gpus if gpu.address in indices]
        visible_gpus.sort(key=lambda gpu: workers_per_gpu[indices[gpu.address]])
        with contextlib.suppress(GapError):
            ports = self.ports.get(device)
            if ports and (gpu := nearest_gpu(ports[0], visible_gpus, self.node)):
                return indices[gpu.address]
        return min(range(len(self.visible)), key=lambda index: workers_per_gpu[index], default=None)

    def _problem(self, port: Port, interfaces: Mapping[str, Device]) -> str | None:
        if not port.active:
            if known(port.state) is None:
                return clip(f"the state of {port.name} is unknown: {port.state}")
            return clip(f"{port.name} is {port.state}, expected ACTIVE; check its cable and port")
        if self.visible:
            return None
        if interface := interfaces.get(known(port.interface) or ""):
            return interface.problem
        return f"gloo needs a network interface, and {port.name} has none; name one in --rails"


def _list_interfaces() -> dict[str, Device]:
    """Ask the kernel for the interfaces, since /sys may show another network namespace."""
    links = psutil.net_if_stats()
    interfaces = {}
    for name, listed in psutil.net_if_addrs().items():
        addresses = [
            ipaddress.ip_address(entry.address)
            for entry in listed
            if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
        ]
        problem = None
        if name in links and not links[name].isup:
            problem = f"{name} is down; check its cable and port, and `ip link show {name}`"
        elif not addresses:
            problem = f"{name} has no IP address; assign one"
        interfaces[name] = Device(name=name, addresses=addresses[:MAX_ADDRESSES], problem=problem)
    return interfaces
