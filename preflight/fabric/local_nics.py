"""What this node has to test with, and how a worker is held to one NIC of it."""

import contextlib
import ipaddress
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import psutil

from preflight.bench.plan import choose_gpus, driver_order
from preflight.checks.base import Node
from preflight.checks.gpu.readings import Gpu
from preflight.checks.rdma.probe import Port
from preflight.checks.rdma.rails import nearest_gpu, rails
from preflight.fabric.messages import MAX_ADDRESSES, MAX_DEVICES, Device
from preflight.machine.readings import GapError, known
from preflight.model.report import clip

# RCCL buffers its standard output, but not a file that it opens itself.
LOGGING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", "NCCL_DEBUG_FILE": "/dev/stdout"}
# After an error torch leaves a key in the store that all groups share, and the others then sleep.
OWN_ERRORS_ONLY = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
# Nothing but the NIC may carry a pair's traffic: no NVLink between nodes, no sums in a switch.
ONLY_THE_NIC = {
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_COLLNET_ENABLE": "0",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
}


@dataclass(frozen=True)
class Post:
    """Where one worker runs."""

    gpu: int | None
    environment: dict[str, str]
    needs_rdma: bool


@dataclass(frozen=True)
class Local:
    node: Node
    visible: list[str | None]  # the address of each GPU that torch sees, if it tells
    interface: str | None = None  # at which the other nodes reach this one

    @property
    def gpus(self) -> list[Gpu]:
        gpus = known(self.node.facts.gpus)
        return gpus.devices if gpus else []

    @cached_property
    def ports(self) -> dict[str, list[Port]]:
        """What a worker can be held to, by name and in PCI order. That is usually one port.

        But EFA's plugin ignores NCCL_IB_HCA, and uses all the NICs on its GPU's PCIe switch.
        """
        rdma, together = known(self.node.facts.rdma), defaultdict(list)
        for port in sorted(rdma.ports if rdma else [], key=lambda port: port.nic.address or ""):
            switch = self.node.facts.switch_above(port.nic.address)
            together[switch if port.nic.driver == "efa" else port.name].append(port)
        return {clip("+".join(p.name for p in ports)): ports for ports in together.values()}

    def devices(self) -> list[Device]:
        interfaces, used = _interfaces(), set()
        with contextlib.suppress(GapError):
            used = {port.name for port in rails(self.node)}
        rdma = [
            Device(
                name=name,
                slot=ports[0].nic.address and f"{ports[0].nic.address}/{ports[0].number}",
                is_rdma=True,
                is_rail=any(port.name in used for port in ports),
                gbps=sum(known(port.rate) or 0 for port in ports if port.active) or None,
                problem=next(filter(None, (self._problem_of(p, interfaces) for p in ports)), None),
            )
            for name, ports in self.ports.items()
        ]
        # A container host has hundreds of interfaces without an address.
        others = sorted(interfaces.values(), key=lambda device: not device.addresses)
        return [*rdma, *others][:MAX_DEVICES]

    def rail_posts(self, devices: Mapping[str, str]) -> dict[str, Post]:
        posts: dict[str, Post] = {}
        for rail, device in devices.items():
            gpu = self._gpu_for(device, Counter(post.gpu for post in posts.values()))
            posts[rail] = self._post([device], gpu, ONLY_THE_NIC)
        return posts

    def baseline_posts(self, devices: Mapping[str, str]) -> dict[str, Post]:
        """As a job would run: on every GPU, with every path open."""
        gpus: Sequence[int | None] = range(len(self.visible)) or [None]
        return {str(gpu or 0): self._post([*devices.values()], gpu, {}) for gpu in gpus}

    def _post(self, devices: list[str], gpu: int | None, limits: Mapping[str, str]) -> Post:
        ports = [port for device in devices for port in self.ports.get(device, ())]
        if gpu is None:
            under = {port.name: known(port.interface) for port in ports}
            names = ",".join(under.get(device) or device for device in devices)
            return Post(None, {"GLOO_SOCKET_IFNAME": names, "GLOO_DEVICE_TRANSPORT": "TCP"}, False)
        if ports:
            way = {"NCCL_IB_HCA": "=" + ",".join(f"{p.nic.name}:{p.number}" for p in ports)}
            way |= self._as_jobs_set()
            # RCCL's ranks meet over TCP, and by itself it takes the first interface that it finds.
            # That may be a rail that the others have no route to, or the very one that is broken.
            if self.interface and not self._is_set("NCCL_SOCKET_IFNAME"):
                way["NCCL_SOCKET_IFNAME"] = f"={self.interface}"
        else:
            way = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "=" + ",".join(devices)}
        return Post(gpu, {**LOGGING, **OWN_ERRORS_ONLY, **limits, **way}, bool(ports))

    def _as_jobs_set(self) -> dict[str, str]:
        """The profile's GID and traffic class, unless this job has its own."""
        profile = self.node.profile
        wanted = {
            "NCCL_IB_GID_INDEX": profile.rdma.gid_index,
            "NCCL_IB_TC": profile.ainic.traffic_class,
        }
        return {
            name: str(value)
            for name, value in wanted.items()
            if value is not None and not os.environ.get(name)
        }

    def _is_set(self, name: str) -> bool:
        """By the job, or in the site's file, which a variable of ours would override."""
        rdma = known(self.node.facts.rdma)
        return bool(os.environ.get(name) or (rdma and rdma.settings.readable(name)))

    def _gpu_for(self, device: str, taken: Counter[int | None]) -> int | None:
        """The nearest. Of equals the least used, since rails that share a GPU slow each other."""
        index_of = self._indices()
        seen = [gpu for gpu in self.gpus if gpu.address in index_of]
        seen.sort(key=lambda gpu: taken[index_of[gpu.address]])
        with contextlib.suppress(GapError):
            if device in self.ports and (
                gpu := nearest_gpu(self.ports[device][0], seen, self.node)
            ):
                return index_of[gpu.address]
        return min(range(len(self.visible)), key=lambda index: taken[index], default=None)

    def _indices(self) -> dict[str, int]:
        addresses = [gpu.address for gpu in self.gpus]
        order = driver_order(self.node.facts) if addresses else []
        return {a: index for a in addresses for index in choose_gpus([a], self.visible, order)}

    def _problem_of(self, port: Port, interfaces: Mapping[str, Device]) -> str | None:
        if not port.active:
            if known(port.state) is None:
                return clip(f"the state of {port.name} is unknown: {port.state}")
            return clip(f"{port.name} is {port.state}, expected ACTIVE; check its cable and port")
        if self.visible:
            return None
        if interface := interfaces.get(known(port.interface) or ""):
            return interface.problem
        return f"gloo needs a network interface, and {port.name} has none; name one in --rails"


def _interfaces() -> dict[str, Device]:
    """Asked of the kernel, since /sys may show another network namespace than ours."""
    links, found = psutil.net_if_stats(), {}
    for name, listed in psutil.net_if_addrs().items():
        addresses = [
            ipaddress.ip_address(each.address)
            for each in listed
            if each.family in (socket.AF_INET, socket.AF_INET6) and "%" not in each.address
        ]
        problem = None
        if name in links and not links[name].isup:
            problem = f"{name} is down; check its cable and port, and `ip link show {name}`"
        elif not addresses:
            problem = f"{name} has no IP address; give it one"
        found[name] = Device(name=name, addresses=addresses[:MAX_ADDRESSES], problem=problem)
    return found
