"""Builds small reports, as plain JSON in the way that an outside program would."""

import base64
import gzip
import uuid

from preflight import Report


def report_json(node="n001", *, findings=(), measurements=(), **fields):
    """Return the JSON of a report with a new id."""
    required = {"schema": 1, "id": str(uuid.uuid4()), "node": node, "time": "2026-01-05T10:00:00Z"}
    return required | {"findings": list(findings), "measurements": list(measurements)} | fields


def report(node="n001", **fields):
    """Return a validated `Report`."""
    return Report.model_validate(report_json(node, **fields))


def finding(status, check="rdma.link", component="ionic_3", **fields):
    """Return the JSON of a finding, by default about one RDMA link."""
    return {"check": check, "status": status, "component": component, "message": status} | fields


def busbw(value, **fields):
    """Return the JSON of an all-reduce measurement whose median is `value` GB/s."""
    return {
        "metric": "allreduce.busbw",
        "unit": "GB/s",
        "samples": [value * 0.999, value, value * 1.001],
        "params": {"bytes": 2**30, "ranks": 8},
    } | fields


def snapshot_json(check="rdma.link", component="ionic_3", archive=None, **fields):
    """Return the JSON of a snapshot's upload, with a new id. By default its archive is empty."""
    return {
        "id": str(uuid.uuid4()),
        "time": "2026-01-05T10:00:00Z",
        "faults": [{"check": check, "component": component, "why": f"{check} {component}: fail"}],
        "archive": base64.b64encode(archive or gzip.compress(bytes(1024))).decode(),
    } | fields
