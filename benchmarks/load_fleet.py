"""A simulated fleet's reports, cheap enough to make that the load is not what is measured."""

import json
import random
import re
import tempfile
import time
import uuid
from array import array
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from preflight import Report, check_node
from preflight.model.heartbeat import Heartbeat
from preflight.model.report import CONGESTION_COUNTERS
from preflight.simulate.node import gpu_address, make_node
from preflight_agent.reporting.backend import WHOLE_REPORT_SECONDS
from preflight_server.store.reports import PreparedReport

# Each figure in these checks' messages differs from one report to the next.
MOVING = {
    *("host.memory", "host.clock", "host.ecc", "host.shm", "host.disk", "gpu.temperature"),
    *("gpu.vram_leak", "gpu.ecc", "gpu.pcie_replays", "xgmi.errors", "ainic.fec"),
}
DEGRADED_ONE_IN, BLOCKED_ONE_IN = 10, 100
METRICS, SAMPLES = 11, 5
INTERVAL = 60
NAME_PREFIX = "n"
CHANGING_SHARE = 0.01  # of the nodes, in each interval


def name_of(number: int) -> str:
    return f"{NAME_PREFIX}{number + 1:05}"


def usual_status(number: int) -> str:
    if number % BLOCKED_ONE_IN == 2:
        return "fail"
    return "warn" if number % DEGRADED_ONE_IN == 1 else "pass"


class Reports:
    """Reports from the real checks of a simulated eight-GPU node, with changing counters."""

    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            report = json.loads(check_node(root=make_node(Path(folder)).root).to_json())
        inventory, self._chance = report["inventory"], random.Random(0)
        for place, part in enumerate(inventory["gpus"] + inventory["nics"]):
            part["serial"] = f"5a{place:02x}NODE"
        self._inventory = json.dumps(inventory, separators=(",", ":"))
        findings, self.figures = report["findings"], 0
        for finding in findings:
            finding["message"] = finding["message"].replace("%", "%%")
            if finding["check"] in MOVING:
                finding["message"], count = re.subn(r"\d+(\.\d+)?", "%d", finding["message"])
                self.figures += count
        link = next(finding for finding in findings if finding["check"] == "rdma.link")
        telemetry = json.dumps(report["telemetry"], separators=(",", ":"))
        self._telemetry, self._readings = re.subn(r"(?<=[\[,])\d+", "%d", telemetry)
        ports = report["telemetry"]["ports"]  # its last columns, whose totals grow large
        self._totals = sum(len(ports[counter]) for counter in CONGESTION_COUNTERS)
        self._findings = {}
        for status in ("pass", "warn", "fail"):
            link["status"] = status
            self._findings[status] = json.dumps(findings, separators=(",", ":"))

    def checks(self, number: int, status: str = "") -> bytes:
        findings = self._findings[status or usual_status(number)]
        findings %= tuple(self._chance.randbytes(self.figures))
        return f'{self._heading(number)},"findings":{findings},{self._readings_now()}}}'.encode()

    def heartbeat(self, number: int, same_as: uuid.UUID) -> bytes:
        return f'{_opening(number)},"same_as":"{same_as}",{self._readings_now()}}}'.encode()

    def benchmark(self, number: int) -> bytes:
        measurements = [
            {
                "metric": f"simulated.{metric}",
                "component": gpu_address(gpu),
                "unit": "GB/s",
                "samples": [self._chance.gauss(300, 2) for _ in range(SAMPLES)],
            }
            for metric in range(METRICS)
            for gpu in range(8)
        ]
        return f'{self._heading(number)},"measurements":{json.dumps(measurements)}}}'.encode()

    def _readings_now(self) -> str:
        small = self._chance.randbytes(self._readings - self._totals)
        large = array("I", self._chance.randbytes(4 * self._totals))
        return '"telemetry":' + self._telemetry % (*small, *large)

    def _heading(self, number: int) -> str:
        boot, inventory = uuid.UUID(int=number), self._inventory.replace("NODE", f"{number:012x}")
        fields = f'"schema":1,"boot_id":"{boot}","simulated":true,"agent":{{}}'
        return f'{_opening(number)},{fields},"inventory":{inventory}'


def _opening(number: int) -> str:
    return (
        f'{{"id":"{uuid.uuid4()}","node":"{name_of(number)}",'
        f'"time":"{datetime.now(timezone.utc).isoformat()}",'
        f'"seq":{time.time_ns() // 1000},"uptime":{time.monotonic():.2f}'
    )


class Request(NamedTuple):
    path: str
    body: bytes

    @property
    def id(self) -> uuid.UUID:
        return uuid.UUID(self.body.split(b'"', 4)[3].decode())

    def parse(self) -> Heartbeat | PreparedReport:
        if self.path == "heartbeats":
            return Heartbeat.model_validate_json(self.body)
        return PreparedReport.from_report(Report.model_validate_json(self.body), self.body)


class SimulatedAgent:
    """Sends what an agent would: heartbeats, changes, renewed reports and its spool."""

    def __init__(self, reports: Reports, number: int, sends_heartbeats: bool = True) -> None:
        self._reports, self._number, self._chance = reports, number, random.Random(number)
        self.name, self.status = name_of(number), usual_status(number)
        self.phase = self._chance.uniform(0, INTERVAL)
        self._renewed_share = 2 * INTERVAL / sum(WHOLE_REPORT_SECONDS) if sends_heartbeats else 1
        self._same_as: uuid.UUID | None = None
        self._spool: list[Request] = []

    def next_requests(self) -> list[Request]:
        if self._chance.random() < CHANGING_SHARE:
            problem = "fail" if self._chance.random() < 0.1 else "warn"
            self.status, self._same_as = problem if self.status == "pass" else "pass", None
        if self._same_as and self._chance.random() >= self._renewed_share:
            requests = [Request("heartbeats", self._reports.heartbeat(self._number, self._same_as))]
        else:
            requests = [self.checks()]
        spooled, self._spool = self._spool, []
        return requests + spooled

    def spool(self, failed: Request) -> None:
        if failed.id == self._same_as:
            self._same_as = None
        self._spool.append(failed._replace(body=failed.body[:-1] + b',"backlog":true}'))

    def checks(self) -> Request:
        request = Request("reports", self._reports.checks(self._number, self.status))
        self._same_as = request.id
        return request

    def benchmark(self) -> Request:
        return Request("reports", self._reports.benchmark(self._number))
