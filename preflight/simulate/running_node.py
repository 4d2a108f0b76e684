"""A simulated node that runs over time: it boots, runs jobs, and is checked and benchmarked."""

import random
import uuid
from collections.abc import Callable, Collection
from dataclasses import replace

from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.checks.report_builder import make_report
from preflight.checks.runner import Inspector
from preflight.machine import ProbeState
from preflight.machine.deadlines import InlineWatchdog
from preflight.machine.files import KERNEL_LOG
from preflight.model.profile import Profile
from preflight.model.report import AgentStatus, JobEvent, Report, Status
from preflight.model.units import to_datetime
from preflight.simulate.benchmarks import SimulatedBench
from preflight.simulate.congestion import SimulatedCongestion
from preflight.simulate.node import GPU_BUSES, Pollara, gpu_address, set_nicctl
from preflight.simulate.node_files import MachineInMemory, NodeInMemory

SLOTS = range(len(GPU_BUSES))


class RunningNode:
    """A running simulated node. Its reports come from the real checks, and are dated by `clock`."""

    def __init__(self, name: str, template: NodeInMemory, clock: Callable[[], float], seed: int):
        self.name = name
        self.root = template.copy()
        self._clock, self._boot_log = clock, template.text(KERNEL_LOG)
        self._rng = random.Random(f"{seed} {name}")
        self.bench = SimulatedBench(self._rng)
        self.congestion = SimulatedCongestion(random.Random(f"{seed} {name} ports"), len(SLOTS))
        self.cards = [Pollara(slot, serial=f"SIM{self._random_hex(32).upper()}") for slot in SLOTS]
        self.unsent_job_events: list[JobEvent] = []
        self.is_busy = self.is_silent = False
        self._inspector = Inspector(None, Profile())
        self._last_report: Report | None = None
        self._last_files: dict[str, bytes] = {}
        self._booted_at, self._sequence = 0.0, 0
        self._assign_identity()
        self.boot(seconds_ago=self._rng.uniform(5, 40) * 86400)

    def boot(self, seconds_ago: float) -> None:
        """Start a new boot that began the given number of seconds ago."""
        self._booted_at, self._sequence = self._clock() - seconds_ago, 0
        self.root.write("/proc/sys/kernel/random", {"boot_id": uuid.UUID(self._random_hex(128))})

    def reboot(self) -> None:
        """Boot again now, with an empty kernel log."""
        self.root.write("", {KERNEL_LOG: self._boot_log})
        self.boot(seconds_ago=0)

    @property
    def uptime(self) -> float:
        return self._clock() - self._booted_at

    def change_card(self, slot: int, **changes: str) -> None:
        """Change what `nicctl` reports about one NIC."""
        self.cards[slot] = replace(self.cards[slot], **changes)  # type: ignore[arg-type]
        set_nicctl(self.root, self.cards)

    def check(self) -> Report:
        """Return a check report. Findings are reused while the node passes and is unchanged."""
        last = self._last_report
        if not last or last.verdict is not Status.PASS or self.root.files != self._last_files:
            last = self._inspect()
        jobs, self.unsent_job_events = self.unsent_job_events or None, []
        # Rising counters are not written to the files, or no findings could be reused.
        telemetry = last.telemetry and self.congestion.add_to(last.telemetry, self.uptime)
        return self._stamp(last).with_changes(agent=AgentStatus(), jobs=jobs, telemetry=telemetry)

    def benchmark(self, only: Collection[str] = ()) -> Report:
        """Return a benchmark report for the parts that the last check found."""
        facts = self._inspector.facts
        assert facts, "check the node before benchmarking it"
        outcome = self.bench.run(facts, only)
        return self._stamp(
            make_report(facts, None, outcome.findings, outcome.measurements, outcome.checksums)
        )

    def _inspect(self) -> Report:
        self.root.write("/proc", {"uptime": f"{self.uptime:.2f} 0.00"})
        time, sequence = to_datetime(self._clock()), self._next_sequence()
        machine = MachineInMemory(self.root, ProbeState(InlineWatchdog()), time, sequence)
        self._last_report = self._inspector.inspect(machine=machine)
        self._last_files = dict(self.root.files)
        return self._last_report

    def _stamp(self, report: Report) -> Report:
        """Return a copy of a report with a new id and the current time."""
        now = {"id": uuid.uuid4(), "time": to_datetime(self._clock()), "uptime": self.uptime}
        return report.with_changes(**now, seq=self._next_sequence())

    def _next_sequence(self) -> int:
        self._sequence = max(self._sequence + 1, int(self.uptime * 1e6))
        return self._sequence

    def _assign_identity(self) -> None:
        """Give the node its own name, ids and serial numbers in place of the template's."""
        root = self.root
        root.write("/proc/sys/kernel", {"hostname": self.name})
        board_uuid = uuid.UUID(self._random_hex(128))
        system = {"product_uuid": board_uuid, "product_serial": f"SIM-{self.name}"}
        root.write("/sys/class/dmi/id", system)
        for slot in SLOTS:
            serial = f"SIM{self._random_hex(32).upper()}"
            gpu = {"unique_id": self._random_hex(64), "serial_number": serial}
            root.write(f"{PCI_DEVICES}/{gpu_address(slot)}", gpu)
            guid = ":".join(self._random_hex(16) for _ in range(4))
            nic = {"node_guid": guid, "sys_image_guid": guid}
            root.write(f"/sys/class/infiniband/ionic_{slot}", nic)
        set_nicctl(root, self.cards)

    def _random_hex(self, bits: int) -> str:
        return f"{self._rng.getrandbits(bits):0{bits // 4}x}"
