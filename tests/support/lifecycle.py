"""Simulates nodes whose parts break, slow down and are replaced, reporting to the real server."""

import itertools
import random
from dataclasses import dataclass

from preflight_server.features.nodes import node_detail
from tests.support.draining import DrainingCluster
from tests.support.reports import finding

TFLOPS = 650
_serials = itertools.count(1)


@dataclass
class Gpu:
    """A GPU, which keeps its serial number and speed when it is moved."""

    serial: str
    speed: float = 1
    error: str | None = None  # the id of an uncorrectable error, until the next boot


def new_gpu(speed=1.0):
    """Return a GPU with an unused serial number."""
    return Gpu(f"GPU{next(_serials):09}", speed)


def address(slot):
    """Return the PCI address of a GPU slot."""
    return f"0000:{slot + 1:02x}:00.0"


class Node:
    """A node that a test can change, and that builds the fields of its reports."""

    def __init__(self, name, speeds, nics=2):
        self.name = name
        self.gpus = {address(slot): new_gpu(speed) for slot, speed in enumerate(speeds)}
        self.ports = {f"ionic_{number}": True for number in range(nics)}  # whether each is up
        self.software = {"amdgpu": "6.12", "bios": "1.0"}
        self.factor = 1  # by which software and cooling change every GPU's speed
        self.uptime = 10_000
        self._boots, self._seq = 1, 0

    @property
    def boot_id(self):
        return f"{self.name}-{self._boots}"

    def reboot(self):
        self._boots, self._seq = self._boots + 1, 0
        for gpu in self.gpus.values():
            gpu.error = None

    def upgrade(self, factor=1, **versions):
        """Change versions, multiply every GPU's speed by `factor`, and reboot."""
        self.software, self.factor = self.software | versions, self.factor * factor
        self.reboot()

    def slow_down(self, factor, slots=None):
        for pci in self.gpus if slots is None else map(address, slots):
            self.gpus[pci].speed *= factor

    def checks(self):
        """Return the fields of a report of checks."""
        links = [finding("pass" if up else "fail", component=n) for n, up in self.ports.items()]
        ecc = [
            finding("fail", "gpu.ecc", pci, event=gpu.error, action="reboot")
            if gpu.error
            else finding("pass", "gpu.ecc", pci)
            for pci, gpu in self.gpus.items()
        ]
        return self.report(findings=[finding("pass", "host.memory", "node"), *links, *ecc])

    def benchmark(self, noise):
        """Return the fields of a benchmark report. `noise` gives a factor for each sample."""
        measurements = [
            {
                "metric": "gemm.bf16",
                "component": pci,
                "unit": "TFLOP/s",
                "backend": "rocm",
                "samples": [TFLOPS * gpu.speed * self.factor * noise() for _ in range(5)],
            }
            for pci, gpu in self.gpus.items()
        ]
        findings = [finding("pass", "bench.gemm", pci) for pci in self.gpus]
        return self.report(findings=findings, measurements=measurements)

    def report(self, **fields):
        self._seq += 1
        inventory = {
            "gpus": [
                {"pci": pci, "model": "MI300X", "serial": gpu.serial}
                for pci, gpu in self.gpus.items()
            ],
            "nics": [{"name": name} for name in self.ports],
            "software": self.software,
        }
        order = {"boot_id": self.boot_id, "seq": self._seq, "uptime": self.uptime}
        return {"inventory": inventory} | order | fields


class Site(DrainingCluster):
    """A cluster of matching nodes, which have passed their checks and `runs` benchmarks."""

    def __init__(self, folder, size=12, spread=0.006, runs=3, gpus=8, seed=0, **settings):
        super().__init__(folder, size, **settings)
        self.random = random.Random(seed)
        self.nodes = {
            name: Node(name, [self.random.gauss(1, spread) for _ in range(gpus)])
            for name in self.names
        }
        self.check()
        self.bench(times=runs)

    def __getitem__(self, name):
        return self.nodes[name]

    def check(self, *names):
        """Send a report of checks from these nodes, or from all."""
        for name in names or self.names:
            self.now += 1
            self.post(name, **self[name].checks())

    def bench(self, *names, times=1):
        """Send benchmark reports from these nodes, or from all."""
        for name in (names or self.names) * times:
            self.now += 1
            self.post(name, **self[name].benchmark(lambda: self.random.gauss(1, 0.003)))

    def state(self, name):
        return node_detail(self.fleet, name).state

    def codes(self, name):
        problems = node_detail(self.fleet, name).problems
        return {symptom.code for problem in problems for symptom in problem.unmerged}

    def stragglers(self, name):
        return node_detail(self.fleet, name).stragglers

    @property
    def unwell(self):
        """The state of each node that is not healthy."""
        states = {name: self.state(name) for name in self.names}
        return {name: state for name, state in states.items() if state != "healthy"}
