"""The benchmark section of a node's page."""

import re

import pytest
from sqlalchemy import Engine, event

from preflight_dashboard.pages.node.measurements import load_measurements
from preflight_server.ingest.reports import ingest_report
from preflight_server.store import benchmark_runs
from tests.support.messages import in_order, mentions
from tests.support.reports import finding, report
from tests.support.server import Server
from tests.support.speed_pages import (
    GPUS,
    charts,
    get_page,
    measured,
    page_text,
    post_results,
    reference_lines,
    sweep,
)

LOSS = "\N{MINUS SIGN}20.0%"


def gemm(slowest=650):
    speeds = [650, 650, slowest, 650]
    return [
        measured("gemm", speed, component=gpu, unit="TFLOP/s")
        for gpu, speed in zip(GPUS, speeds, strict=False)
    ]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("measurements"), anyone_may_read=True) as server:
        for _ in range(3):
            for node in ("n1", "n2", "n3", "n4"):
                post_results(server, node, *sweep(320), *gemm())
            server.set_date_ahead(3600)
        post_results(server, "n1", *gemm(1), imported=True)
        for _ in range(2):
            ingest_report(server.fleet, report("n1", findings=[finding("pass")]))
            post_results(server, "n1", *gemm(520), rocm="<i>6.4")
        post_results(server, "odd", measured("lonely", 7))
        ingest_report(server.fleet, report("new", findings=[finding("pass")]))
        server.analyse()
        yield server


@pytest.fixture(scope="module")
def page(site):
    return site.client().get("/nodes/n1")


def test_the_slow_part_comes_first_and_each_figure_has_its_references(page):
    text = page_text(page)
    slow = in_order(text, "gemm", "twice", GPUS[2], 4, f"520 TFLOP/s {LOSS} {LOSS}")
    assert slow.start() < in_order(text, "allreduce.busbw", "320 GB/s 0.0% 0.0% +5.3%").start()
    assert in_order(text, GPUS[2], "20%", "15 peers", 520, "650 TFLOP/s")


def test_its_history_has_every_run_but_no_imported_log_and_marks_a_new_version(page):
    figure = charts(page)["speed-history"]
    slow = figure["data"][-1]
    assert (slow["name"], slow["y"]) == (GPUS[2], [650, 650, 650, 520, 520])
    (mark,) = figure["layout"]["annotations"]
    assert (mark["text"], mark["x"]) == ("rocm &lt;i&gt;6.4", slow["x"][3])
    assert in_order(page_text(page), "rocm", "6.3", "<i>6.4")


def test_the_address_chooses_the_chart(site, page):
    (link,) = re.findall(r'href="(\?metric=\w+)#measurement"[^>]*>allreduce', page.text)
    chosen = charts(site.client().get(f"/nodes/n1{link}"))
    assert chosen["speed-history"]["data"][0]["y"] == [320] * 3
    assert "floor 304" in reference_lines(chosen["speed-history"])
    assert chosen["speed-peers"]["data"][1]["x"] == [320]
    assert load_measurements(site.fleet, "n1", "gone").detail.row.result.cohort.metric == "gemm"


def test_missing_peers_or_runs_are_pointed_out(site):
    browser = site.client()
    assert in_order(page_text(browser.get("/nodes/odd")), "lonely", "few peers")
    assert mentions(page_text(browser.get("/nodes/new")), "no benchmark")


def test_a_late_report_is_placed_when_it_ran(site):
    post_results(site, "n2", *gemm(640), backlog=True, inventory=None)
    with site.database.read() as connection:
        oldest = benchmark_runs.load_for_node(connection, "n2", 10)[0]
    assert [work.medians[GPUS[2]] for work in oldest.workloads.values()] == [640]
    assert load_measurements(site.fleet, "n2").detail.changes == []


def test_runs_are_found_by_their_own_index_and_unpacked_once(site, page):
    statements = []

    def record(connection, cursor, statement, parameters, *_):
        is_pruning = "reports.stored_at < " in statement  # a background task
        if re.search(r"(FROM|JOIN) reports", statement) and not is_pruning:
            statements.append((statement, parameters))

    browser = site.client()
    browser.get("/stragglers")
    event.listen(Engine, "before_cursor_execute", record)
    try:
        load_measurements(site.fleet, "n1")
        browser.get("/stragglers")
    finally:
        event.remove(Engine, "before_cursor_execute", record)
    assert statements
    with site.database.read() as connection:
        for statement, parameters in statements:
            plan = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", parameters).all()
            assert "SEARCH reports USING INDEX benchmarks_by_node" in str(plan), statement


def test_memory_and_the_work_of_one_request_are_bounded(site, monkeypatch):
    def runs_found():
        with site.database.read() as connection:
            return len(benchmark_runs.load_for_node(connection, "n3", 10))

    monkeypatch.setattr(benchmark_runs, "_cache", benchmark_runs._BenchmarkCache())
    monkeypatch.setattr(benchmark_runs, "PAGE_BYTES", 1)
    assert [runs_found() for _ in range(4)] == [1, 2, 3, 3]
    monkeypatch.setattr(benchmark_runs, "_cache", benchmark_runs._BenchmarkCache())
    monkeypatch.setattr(benchmark_runs, "MAX_CACHED_VALUES", 1)
    assert [runs_found() for _ in range(2)] == [1, 1]


def history(server, chart="speed-history"):
    figure = charts(get_page(server, "/nodes/n1"))[chart]
    return {line["name"]: line["y"] for line in figure["data"]}


def inventory(model="MI300X", serial="a1"):
    gpus = [{"pci": GPUS[0], "model": model, "serial": f"9a3f0c51d2e47b{serial}"}]
    return {"gpus": [*gpus, {"pci": GPUS[1], "model": model}], "nics": []}


@pytest.mark.parametrize("is_inventory_apart", [False, True])
@pytest.mark.parametrize(
    ("before", "other_gpu"),
    [
        ({"inventory": inventory(), "simulated": True}, [200, 201]),
        ({"inventory": inventory(model="MI250")}, [200, 201]),
        ({"inventory": inventory(serial="b2")}, [100, 200, 201]),
    ],
    ids=["simulated", "model", "replaced"],
)
def test_a_chart_holds_only_like_runs(server, before, other_gpu, is_inventory_apart):
    now = {"inventory": inventory()}
    for value, fields in ((100, before), (200, now), (201, now)):
        if is_inventory_apart:
            server.post("n1", findings=[finding("pass")], **fields)
            fields = fields | {"inventory": None}
        results = [measured("gemm", value, component=gpu) for gpu in GPUS[:2]]
        server.post("n1", measurements=results, **fields)
    assert history(server) == {GPUS[0]: [200, 201], GPUS[1]: other_gpu}


@pytest.mark.usefixtures("db")
def test_a_late_run_is_counted_only_if_the_server_counted_it(server):
    def post(value, day, **fields):
        time = f"2026-01-{day:02}T10:00:00Z"
        server.post("n1", measurements=[measured("rate", value)], time=time, **fields)
        results = server.get("nodes/n1")["results"]
        return [each["value"] for each in results], server.get("stragglers")["uncounted_nodes"]

    server.post("n1", findings=[finding("pass")], boot_id="now", seq=9)
    assert post(1, 8, backlog=True, boot_id="now", seq=5) == ([1], "")
    assert post(2, 7, backlog=True, boot_id="now", seq=4) == ([1], "n1")
    assert post(3, 5, backlog=True, boot_id="unknown", seq=20) == ([1], "n1")
    assert post(4, 6, imported=True) == ([1], "n1")
    assert [each["lowest"] for each in server.get("nodes/n1")["uncounted"]] == [2, 4, 3]
    assert post(5, 9, boot_id="now", seq=10) == ([5], "")
    assert (history(server), history(server, "speed-uncounted")) == (
        {"node": [1, 5]},
        {"node": [3, 4, 2]},
    )
