"""The Prometheus metrics."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from preflight.model.settings import Settings
from preflight_server.features.monitoring import FleetGauges
from preflight_server.ingest.reports import ingest_report
from preflight_server.ingest.server_context import Fleet
from preflight_server.store.database import open_database
from preflight_server.tasks.cohort_analysis import analyse_cohorts
from tests.support.draining import DrainingCluster
from tests.support.processes import wait_for
from tests.support.reports import busbw, finding, report

pytestmark = pytest.mark.usefixtures("db")


def values(families, name):
    """Return one metric's values, keyed by their label values."""
    samples = (sample for family in families for sample in family.samples)
    return {" ".join(s.labels.values()): s.value for s in samples if s.name == f"preflight_{name}"}


def scrape(server):
    return list(text_string_to_metric_families(server.operator.get("/metrics").text))


def test_only_enforced_faults_count_as_not_drained(tmp_path):
    settings = {"mode": "observe", "enforce_nodes": "n[001-003]", "drain_at_least": 1}
    with DrainingCluster(tmp_path, size=6, **settings) as site:
        for number in range(1, 6):
            site.post(f"n00{number}", "fail")
        site.wait()
        found = list(FleetGauges(site.fleet).collect())
    assert values(found, "drains")["undrained"] == 4
    assert values(found, "faults_not_drained") == {"": 2}


def test_nodes_that_were_deleted_neither_raise_the_budget_nor_count_as_silent(tmp_path):
    with DrainingCluster(tmp_path, size=12, silent_after=300, drain_total_pct=50) as site:
        site.wait()
        assert values(list(FleetGauges(site.fleet).collect()), "drain_budget_limit")["total"] == 6
        site.slurm.state = {name: site.slurm.state[name] for name in site.names[:6]}
        site.run_tasks(400)
        site.post("n001", "pass")
        site.post("n012", "pass")  # it is not in the scheduler, but it is alive
        found = list(FleetGauges(site.fleet).collect())
    assert values(found, "drain_budget_limit")["total"] == 3
    assert values(found, "nodes") == {"healthy": 2, "degraded": 0, "blocked": 0, "unknown": 5}
    assert values(found, "benchmark_coverage") == {"recent": 0, "overdue": 7}


def test_faults_are_counted_by_known_check_and_no_label_holds_text_from_a_node(server):
    links = [finding("fail", component=f"secret{n}", message="secret") for n in (1, 2)]
    server.post("secret1", findings=[*links, finding("fail", "site.secret_a")])
    server.post("secret2", findings=[finding("fail", f"site.secret_{end}") for end in "ab"])
    server.post("secret3", findings=[finding("fail", "gpu.secret")])
    for name, value in [("n1", 300), ("n2", 301), ("n3", 299), ("secret4", 150), ("secret4", 150)]:
        server.post(name, measurements=[busbw(value)])
    found = scrape(server)
    failing = {"rdma.link": 1, "site.*": 2, "other": 1, "bench.straggler": 1}
    assert values(found, "failing_nodes") == failing
    assert values(found, "nodes") == {"healthy": 3, "degraded": 0, "blocked": 4, "unknown": 0}
    assert values(found, "stragglers") == {"true": 1, "false": 0}
    assert values(found, "drains") == {"drained": 0, "held": 0, "undrained": 4}
    assert values(found, "faults_not_drained") == {"": 0}  # they are only observed
    assert values(found, "leader") == {"": 1}
    assert values(found, "slurm_up") == {}
    assert "secret" not in server.operator.get("/metrics").text


@pytest.mark.slow
def test_requests_are_counted_by_route_template_whatever_the_path(server, monkeypatch):
    for path in ("n1", "n2", "n3/history", "-bad-"):
        server.operator.get(f"/api/v1/nodes/{path}")
    server.operator.get("/made/up")
    server.operator.get("/static/made/up")
    server.operator.request("PURGE", "/api/v1/nodes/n1")
    server.client().get("/api/v1/nodes")
    monkeypatch.setattr("preflight_server.features.comparisons.load_drift", lambda _: 1 / 0)
    assert server.client(server.token("reader")).get("/api/v1/drift").status_code == 500

    def counted():
        found = values(scrape(server), "http_requests_total")
        found = {key: count for key, count in found.items() if count and "/metrics" not in key}
        return sum(found.values()) == 9 and found  # each is counted just after it is answered

    assert wait_for(counted, "every request to be counted") == {
        "GET /api/v1/nodes/{name} 2xx": 2,
        "GET /api/v1/nodes/{name} 4xx": 1,
        "GET /api/v1/nodes/{name}/history 2xx": 1,
        "GET /api/v1/drift 5xx": 1,
        "other other 4xx": 4,
    }
    timed = values(scrape(server), "http_request_duration_seconds_count")
    assert timed["GET /api/v1/nodes/{name}"] == 3


def test_analysis_lags_only_while_the_same_benchmarks_wait(db):
    with open_database(db) as database:
        now = 1_800_000_000
        fleet = Fleet(database, Settings(), clock=lambda: now)
        gauges, lags = FleetGauges(fleet), []
        for is_analysed in (False, False, False, True):
            if is_analysed:
                analyse_cohorts(fleet)
            ingest_report(fleet, report(measurements=[busbw(300)]))
            lags += values(gauges.collect(), "analysis_lag_seconds").values()
            now += 60
    assert lags == [0, 60, 120, 0]
