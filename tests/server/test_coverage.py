"""Which nodes count as benchmarked, and what a run that a tester sends can change."""

import json

import pytest

from preflight.model.units import to_datetime
from tests.support.processes import preflight
from tests.support.reports import busbw, finding, report_json

DAY = 86400
GPUS = "0000:05:00.0", "0000:15:00.0"
INVENTORY = {"gpus": [{"pci": pci, "model": "MI300X", "serial": f"s-{pci}"} for pci in GPUS]}
PASSING = [finding("pass")]
LOAD_TEST = [finding("pass", "bench.allreduce", "node")]


def gemm(gpu, backend="rocm"):
    return {"metric": "gemm.bf16", "component": gpu, "samples": [600], "backend": backend}


def flags(server, name="n001"):
    node = server.get(f"nodes/{name}")
    return node["benchmark_due"], node["benchmark_overdue"]


def test_a_benchmark_falls_due_after_half_a_week_and_is_overdue_after_a_whole_one(server):
    server.post(findings=PASSING)
    seen = [flags(server)]
    server.post(measurements=[busbw(300)])
    for days in (3, 1, 4):
        server.set_date_ahead(days * DAY)
        seen.append(flags(server))
    assert seen == [(True, True), (False, False), (True, False), (True, True)]


@pytest.mark.parametrize(
    ("fields", "counts"),
    [
        ({"measurements": [gemm(gpu) for gpu in GPUS]}, True),
        ({"measurements": [busbw(300, backend="rccl", params={"ranks": 2})]}, True),
        ({"measurements": [gemm(GPUS[0])]}, False),
        ({"measurements": [busbw(300, backend="rccl", params={"ranks": 1})]}, False),
        ({"measurements": [busbw(1, backend="gloo")]}, False),
        ({"measurements": [busbw(300)], "simulated": True}, False),
        ({"measurements": [busbw(300)], "imported": True}, False),
        ({"findings": [finding("unknown", "bench.gemm", "node")]}, False),
    ],
)
def test_only_a_real_run_on_all_of_its_gpus_covers_a_node(server, fields, counts):
    server.post(findings=PASSING, inventory=INVENTORY)
    server.post(**fields)
    assert flags(server) == (not counts, not counts)


def test_a_run_from_the_spool_counts_from_when_it_ran(server):
    server.post(findings=PASSING, boot_id="b", seq=2)
    ran_at = to_datetime(server.fleet.clock() - 4 * DAY).isoformat()
    server.post(measurements=[busbw(300)], boot_id="b", seq=1, backlog=True, time=ran_at)
    assert flags(server) == (True, False)


@pytest.mark.slow
def test_status_and_the_metrics_count_the_nodes_that_are_not_retired(server):
    server.post("n001", measurements=[busbw(300)])
    for name in ("n002", "n003", "n004"):
        server.post(name, findings=PASSING)
    server.operator.post("/api/v1/nodes/n004/retire", json={}).raise_for_status()
    metrics = server.operator.get("/metrics").text
    assert 'preflight_benchmark_coverage{status="recent"} 1.0' in metrics
    assert 'preflight_benchmark_coverage{status="overdue"} 2.0' in metrics
    settings = {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("reader")}
    (line,) = (x for x in preflight("status", env=settings).stdout.splitlines() if "1 of 3" in x)
    assert line.endswith("n[002-003]")


@pytest.fixture
def send(server):
    """Return a function that sends a report with a tester's token, and returns the status."""
    tester = server.client(server.token("tester"))

    def post(name="n001", **fields):
        status = tester.post("/api/v1/reports", json=report_json(name, **fields)).status_code
        server.analyse()
        return status

    return post


def test_a_testers_run_counts_and_can_block_a_slow_node_but_only_its_own_token_clears_it(
    server, send
):
    for name in ("n001", "n002", "n003", "n004"):
        server.post(name, findings=PASSING)
        assert send(name, measurements=[busbw(200 if name == "n001" else 300)]) == 201
    assert (server.state(), flags(server)) == ("degraded", (False, False))
    states = []
    for gbs in (200, 300, 300):
        send(measurements=[busbw(gbs)], findings=LOAD_TEST)
        states.append(server.state())
    assert states == ["blocked"] * 3
    server.post(measurements=[busbw(300)], findings=LOAD_TEST)
    assert server.state() == "healthy"


@pytest.mark.parametrize(
    "fault",
    [
        finding("fail", "gpu.ecc", GPUS[0], event="1"),
        finding("fail", "bench.allreduce", "node", event="wrong"),
        finding("fail", "bench.allreduce", "node"),
    ],
)
@pytest.mark.usefixtures("db")
def test_a_testers_pass_clears_no_fault(server, send, fault):
    server.post(findings=[fault], inventory=INVENTORY)
    run = {"findings": LOAD_TEST, "measurements": [busbw(300)], "inventory": INVENTORY}
    assert send(**run) == 201
    assert server.state() == "blocked"
    server.post(**run)
    assert server.state() == "healthy"


def test_a_testers_wrong_result_blocks_but_a_missing_pytorch_changes_nothing(server, send):
    server.post(findings=PASSING)
    send(findings=[finding("unknown", "bench.gemm", "node", code="inconclusive")])
    assert server.state() == "healthy"
    send(findings=[finding("fail", "bench.checksum", GPUS[0], event="wrong")])
    assert server.state() == "blocked"


def test_a_hang_in_a_testers_run_degrades_the_node_until_a_later_one_finishes(server, send):
    server.post(findings=PASSING)
    hang = finding("unknown", "bench.gemm", "node", code="unfinished")
    send(findings=[hang], measurements=[busbw(300)])
    assert server.state() == "degraded"
    send(findings=[finding("pass", "bench.gemm", "node")], measurements=[busbw(300)])
    assert server.state() == "healthy"


def test_a_testers_warning_does_not_replace_a_failure_nor_do_many_faults_push_one_out(server, send):
    old = [
        finding("fail", "bench.checksum", GPUS[0], event="1"),
        finding("fail", "bench.hbm", "node"),
    ]
    server.post(findings=old)
    send(findings=[finding("warn", "bench.hbm", "node")])
    send(findings=[finding("fail", "bench.gemm", "node", event=str(n)) for n in range(300)])
    server.post(findings=[finding("pass", "bench.gemm", "node")])
    problems = server.get("nodes/n001")["problems"]
    assert {p["check"] for p in problems if p["severity"] == "blocked"} == {f["check"] for f in old}


def test_a_tester_changes_neither_a_nodes_parts_nor_whether_it_is_alive(server, send):
    server.post(findings=PASSING, inventory=INVENTORY, boot_id="a", seq=1, machine_id="m")
    server.run_for(400)
    before = server.get("nodes/n001")
    other = {"inventory": {"gpus": [], "nics": []}, "boot_id": "b", "seq": 9, "machine_id": "x"}
    assert send(measurements=[busbw(300)], **other) == 201
    after = server.get("nodes/n001")
    assert after["state"] == "unknown"
    assert [after[key] == before[key] for key in ("inventory", "last_report")] == [True, True]
    assert server.post(findings=PASSING, boot_id="a", seq=2, machine_id="m")["state"] == "healthy"


@pytest.mark.parametrize(
    "more",
    [
        {"findings": PASSING},
        {"agent": {}},
        {"telemetry": {}},
        {"jobs": [{"job": "7", "event": "start", "time": "2026-01-05T10:00:00Z"}]},
        {"simulated": True},
        {"measurements": []},
    ],
)
def test_a_tester_may_send_nothing_but_a_benchmark(server, send, more):
    assert send(**{"measurements": [busbw(300)]} | more) == 403
    assert server.get("nodes")["nodes"] == []


@pytest.mark.slow
def test_bench_sends_a_run_but_not_one_that_measured_nothing(server):
    settings = {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_NODE": "n001"}
    command = "bench", "--only", "hostmem", "--send", "--json"
    assert preflight(*command, env=settings).returncode == 2
    settings["PREFLIGHT_TOKEN"] = server.token("agent", "n001")
    assert preflight(*command, env=settings | {"PREFLIGHT_BENCH_PYTHON": "false"}).returncode == 2
    no_torch = settings | {"PREFLIGHT_BENCH_PYTHON": "false"}
    assert preflight(*command, "--strict", env=no_torch).returncode == 1
    no_profile = preflight(*command, env=settings | {"PREFLIGHT_TOKEN": "pf_wrong"})
    assert (no_profile.returncode, no_profile.stdout) == (2, "")
    assert server.get("nodes")["nodes"] == []

    done = preflight(*command, env=settings)
    (entry,) = server.get("nodes/n001/history")["history"]
    assert (done.returncode, entry["report"]["id"]) == (0, json.loads(done.stdout)["id"])
    assert flags(server) == (False, False)
