"""A simulated fleet's reports, cheap enough to make that the load is not what is measured."""

import json
import random
import re
import tempfile
import time
import uuid
from datetime import datetime, timezone
from pathlib import Path

from preflight import check_node
from preflight.simulate.node import gpu_address, make_node

# Each figure in these checks' messages differs from one report to the next.
MOVING = {
    *("host.memory", "host.clock", "host.ecc", "host.shm", "host.disk", "gpu.temperature"),
    *("gpu.vram_leak", "gpu.ecc", "gpu.pcie_replays", "xgmi.errors", "ainic.fec"),
}
DEGRADED_ONE_IN, BLOCKED_ONE_IN = 10, 100
METRICS, SAMPLES = 11, 5


def name_of(number: int) -> str:
    return f"n{number + 1:05}"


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
        self._findings = {}
        for status in ("pass", "warn", "fail"):
            link["status"] = status
            self._findings[status] = json.dumps(findings, separators=(",", ":"))

    def checks(self, number: int) -> bytes:
        status = "warn" if number % DEGRADED_ONE_IN == 1 else "pass"
        status = "fail" if number % BLOCKED_ONE_IN == 2 else status
        findings = self._findings[status] % tuple(self._chance.randbytes(self.figures))
        telemetry = self._telemetry % tuple(self._chance.randbytes(self._readings))
        return f'{self._heading(number)},"findings":{findings},"telemetry":{telemetry}}}'.encode()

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

    def _heading(self, number: int) -> str:
        heading = {
            "schema": 1,
            "id": str(uuid.uuid4()),
            "node": name_of(number),
            "time": datetime.now(timezone.utc).isoformat(),
            "boot_id": str(uuid.UUID(int=number)),
            "seq": time.time_ns() // 1000,
            "uptime": time.monotonic(),
            "simulated": True,
            "agent": {},
        }
        inventory = self._inventory.replace("NODE", f"{number:012x}")
        return f'{json.dumps(heading, separators=(",", ":"))[:-1]},"inventory":{inventory}'
