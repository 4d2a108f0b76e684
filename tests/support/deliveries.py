"""Sends a server the results that a delivery of nodes needs to be accepted."""

import csv
import io

from preflight.model import hostlist
from preflight.model.units import GIB, to_datetime
from preflight_server.ingest.reports import ingest_report
from tests.support.fabric_runs import run_json
from tests.support.reports import finding, report
from tests.support.speed_pages import GPUS, measured

DAY = 86400
ON_GPUS = ("gemm.bf16", "hbm.copy", "hostcopy.h2d", "hostcopy.d2h")


def bench(server, nodes, busbw=320, speed=600, level="sustained", size=8 * GIB, **changes):
    """`changes` are `gpus`, `metrics` and fields of the report."""
    gpus, metrics = changes.pop("gpus", GPUS), changes.pop("metrics", ON_GPUS)
    runs = [measured("allreduce.busbw", busbw, params={"bytes": size, "ranks": 8})]
    runs += [
        measured(metric, speed, component=gpu, params={"level": level})
        for metric in metrics
        for gpu in gpus
    ]
    for name in hostlist.expand(nodes):
        parts = [{"pci": gpu, "model": "MI300X", "serial": f"{name}-{gpu}"} for gpu in GPUS]
        fields = {"inventory": {"gpus": parts}, "findings": [finding("pass")]} | changes
        ingest_report(server.fleet, report(name, measurements=runs, **fields))


def fabric(server, nodes, days_ago=0, **fields):
    time = to_datetime(server.fleet.clock() - days_ago * DAY).isoformat()
    run = run_json(nodes, **({"backend": "rccl", "time": time} | fields))
    server.operator.post("/api/v1/fabric-runs", json=run).raise_for_status()


def csv_rows(content):
    """Return the rows of a report's CSV file."""
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))
