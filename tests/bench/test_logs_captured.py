"""The log parsers on real logs, against the values that the logs' README gives."""

import re

import pytest

from preflight.bench.logs import parse_log
from preflight.model.units import GIB, MIB

# Ranks, rows, and the peak out of place with its size.
COLLECTIVES = {
    "rccl-allreduce-mi355x-1node": (8, 2, 406.76, 8 * GIB),
    "rccl-allreduce-mi355x-pollara-2node": (16, 2, 370.34, 16 * GIB),
    "nccl-5tests-10node-80gpu": (80, 10, 344.87, GIB),
    "nccl-allreduce-a100-old-layout": (8, 34, 235.26, 8 * GIB),
    "nccl-k80-2node-unchecked": (2, 11, 0.63, 256 * MIB),
    "nccl-allreduce-dgxa100-4node-error-column": (32, 13, 191.05, 4 * GIB),
    "nccl-allreduce-mpirun-tagged": (8, 32, 483.05, 16 * GIB),
    "nccl-allreduce-srun-labelled-p5": (16, 32, 487.09, 16 * GIB),
    "nccl-h200-openmpi-warnings": (2, 24, 31.89, 8 * GIB),
    "nccl-allgather-b200-2node": (16, 24, 261.57, 4 * GIB),
}
CUT_SHORT = "nccl-allreduce-srun-labelled-p5"
PERFTEST = {
    "loopback-8M": ("ok", 2, 24056.72 * MIB / 1e9, 8 * MIB),
    "completion-error": ("failed", 16, 381.41 / 8, 65536),
    "cpu-frequency-warning": ("ok", 1, 92.40 / 8, 65536),
    "bidirectional-rocm": ("ok", 23, 204.59 / 8, 2 * MIB),
}


def parse_file(path):
    return parse_log(path.read_text())


@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives(captures, name):
    run = parse_file(captures / f"collectives/{name}.log")[0]
    peak = max(run.rows, key=lambda row: row.out_of_place)
    seen = run.params["ranks"], len(run.rows), peak.out_of_place, peak.size
    assert seen == COLLECTIVES[name]
    assert run.status == ("incomplete" if name == CUT_SHORT else "ok")
    assert run.tool.startswith(name[:4])


def test_five_tests_in_one_file(captures):
    runs = parse_file(captures / "collectives/nccl-5tests-10node-80gpu.log")
    names = ["allreduce", "allgather", "reducescatter", "alltoall", "sendrecv"]
    assert [(run.metric, len(run.hosts)) for run in runs] == [(f"{n}.busbw", 10) for n in names]


def test_a_network_failure_and_a_status_report(captures):
    runs = parse_file(captures / "collectives/nccl-network-failure-2node.log")
    assert [(run.status, run.rows) for run in runs] == [("failed", [])] * 2
    assert parse_file(captures / "collectives/rccl-ras-status-degraded-2node.txt") == []


@pytest.mark.parametrize("name", PERFTEST)
def test_perftest_bandwidth(captures, name):
    (run,) = parse_file(captures / f"perftest/ib_write_bw-{name}.log")
    peak = max(run.rows, key=lambda row: row.value)
    assert (run.status, len(run.rows), run.peak_gbs, peak.size) == pytest.approx(PERFTEST[name])
    assert run.params["bidirectional"] == ("bidirectional" in name)
    assert run.spans_nodes == ("loopback" not in name)


def test_perftest_latency_and_a_crash(captures):
    (run,) = parse_file(captures / "perftest/ib_read_lat-infiniband.log")
    (latency,) = run.measurements()
    assert (latency.params["bytes"], latency.samples, latency.better) == (2, [5.49], "lower")
    assert run.peak_gbs is None
    (run,) = parse_file(captures / "perftest/ib_write_bw-no-queue-pair.log")
    assert (run.status, run.rows) == ("failed", [])


def test_soft_roce_logs_agree_with_their_exit_codes_and_their_json(captures):
    folder = captures / "soft-roce/perftest"
    sides = [
        (folder / f"{line.partition(':')[0]}.{side}.txt", code, line)
        for line in (folder / "runs.txt").read_text().splitlines()
        for side, code in re.findall(r"(client|server) rc=(\d+)", line)
    ]
    assert len(sides) == 43
    for path, code, line in sides:
        runs = parse_file(path)
        assert [run.status for run in runs] == {"0": ["ok"], "1": ["failed"], "124": []}[code], path
        if code == "0":
            reported = re.search(
                r"(BW_average|t_typical): (.*),", path.with_suffix(".json").read_text()
            )
            scale = 1 if "_lat" in line else 1 / 8 if "gbits" in line else MIB / 1e9
            assert runs[0].rows[0].value == pytest.approx(float(reported[2]) * scale, rel=1e-5), (
                path
            )
