"""A made-up node over time: it boots, runs jobs, is checked and is benchmarked."""

import random
import uuid
from collections.abc import Callable, Collection
from dataclasses import replace

from preflight.checks.pcie.bus_probe import DEVICES
from preflight.checks.reporting import make_report
from preflight.checks.runner import Inspector
from preflight.machine import Memory
from preflight.model.profile import Profile
from preflight.model.report import AgentStatus, JobEvent, Report, Status
from preflight.model.units import moment
from preflight.simulate.benchmarks import MadeUpBench
from preflight.simulate.in_memory_root import MachineInMemory, NodeInMemory, NoWatch
from preflight.simulate.nics import Pollara, set_nicctl
from preflight.simulate.pci import GPU_BUSES, gpu_address

SLOTS = range(len(GPU_BUSES))


class Resident:
    """Its reports come from the real probes and checks, dated by `clock`."""

    def __init__(self, name: str, model: NodeInMemory, clock: Callable[[], float], seed: int):
        self.name, self.root, self._clock = name, model.copy(), clock
        self._luck = random.Random(f"{seed} {name}")
        self.bench = MadeUpBench(self._luck)
        self.cards = [Pollara(slot, serial=f"SIM{self._digits(32).upper()}") for slot in SLOTS]
        self.untold: list[JobEvent] = []
        self.is_busy = self.is_silent = False
        self._inspector = Inspector(None, Profile())
        self._last: Report | None = None
        self._files_then: dict[str, bytes] = {}
        self._booted_at, self._sequence = 0.0, 0
        self._engrave()
        self.boot(seconds_ago=self._luck.uniform(5, 40) * 86400)

    def boot(self, seconds_ago: float) -> None:
        self._booted_at, self._sequence = self._clock() - seconds_ago, 0
        self.root.write("/proc/sys/kernel/random", {"boot_id": uuid.UUID(self._digits(128))})

    @property
    def uptime(self) -> float:
        return self._clock() - self._booted_at

    def change_card(self, slot: int, **changes: str) -> None:
        self.cards[slot] = replace(self.cards[slot], **changes)  # type: ignore[arg-type]
        set_nicctl(self.root, self.cards)

    def check(self) -> Report:
        """While a node is well and no file of it changes, its last findings are told again."""
        last = self._last
        if not last or last.verdict is not Status.PASS or self.root.files != self._files_then:
            last = self._inspect()
        jobs, self.untold = self.untold or None, []
        return self._dated(last).model_copy(update={"agent": AgentStatus(), "jobs": jobs})

    def benchmark(self, only: Collection[str] = ()) -> Report:
        """Of the parts that its last check saw."""
        facts = self._inspector.facts
        assert facts, "check it first"
        found = self.bench.run(facts, only)
        return self._dated(
            make_report(facts, None, found.findings, found.measurements, found.checksums)
        )

    def _inspect(self) -> Report:
        self.root.write("/proc", {"uptime": f"{self.uptime:.2f} 0.00"})
        time, sequence = moment(self._clock()), self._next_sequence()
        machine = MachineInMemory(self.root, Memory(NoWatch()), time, sequence)
        self._last = self._inspector.inspect(machine=machine)
        self._files_then = dict(self.root.files)
        return self._last

    def _dated(self, report: Report) -> Report:
        now = {"time": moment(self._clock()), "seq": self._next_sequence(), "uptime": self.uptime}
        return report.model_copy(update={"id": uuid.uuid4(), **now})

    def _next_sequence(self) -> int:
        self._sequence = max(self._sequence + 1, int(self.uptime * 1e6))
        return self._sequence

    def _engrave(self) -> None:
        """All that tells it from the model."""
        root = self.root
        root.write("/proc/sys/kernel", {"hostname": self.name})
        root.write("/sys/class/dmi/id", {"product_uuid": uuid.UUID(self._digits(128))})
        for slot in SLOTS:
            serial = f"SIM{self._digits(32).upper()}"
            gpu = {"unique_id": self._digits(64), "serial_number": serial}
            root.write(f"{DEVICES}/{gpu_address(slot)}", gpu)
            guid = ":".join(self._digits(16) for _ in range(4))
            nic = {"node_guid": guid, "sys_image_guid": guid}
            root.write(f"/sys/class/infiniband/ionic_{slot}", nic)
        set_nicctl(root, self.cards)

    def _digits(self, bits: int) -> str:
        return f"{self._luck.getrandbits(bits):0{bits // 4}x}"
