"""Every page and route takes the same names, and tells of the same shared faults."""

import pytest

from preflight.model import hostlist
from tests.support.fabric_runs import run_json
from tests.support.reports import busbw, finding
from tests.support.server import Server
from tests.support.speed_pages import page_text

NODES = hostlist.expand("n[01-12]")


@pytest.fixture
def site(tmp_path):
    with Server(tmp_path, anyone_may_read=True) as server:
        for name in NODES:
            server.post(name, findings=[finding("pass")], inventory={"software": {"os": "real"}})
        yield server


@pytest.mark.parametrize("typed", ["N01,N02", "n01-n02", "n[01-02].example.org"])
def test_names_are_matched_by_every_question(site, typed):
    site.post("n01", findings=[finding("fail")])
    assert site.get("forecast", nodes=typed)["exclude"] == "n01"
    assert site.get("acceptance", nodes=typed)["hostlist"] == "n[01-02]"
    assert site.get("selection", count=1, nodes=typed)["nodes"] == ["n02"]
    assert site.get("admission", nodes="n01", spares=typed)["replacements"]["nodes"] == ["n02"]
    assert [each["node"] for each in site.get("offenders", nodes=typed)["offenders"]] == ["n01"]
    job = site.get("jobs/7/diagnosis", nodes=typed, start="2027-01-15T07:00:00Z")["job"]
    assert job["nodes"] == "n[01-02]"


def test_a_nodes_page_is_found_by_another_spelling(site):
    assert site.client().get("/nodes/N01").headers["location"] == "../nodes/n01"


@pytest.mark.parametrize(
    ("check", "status"),
    [
        ("rdma.lnk", 422),
        ("gpu.ecc", 200),
        ("pf:rdma.link", 200),
        ("gpu.ecc, rdma", 200),
        ("slurm.state", 200),
        ("kubernetes.state", 200),
        ("bench.gpu.throttling", 200),
        ("bench.gpu.throtling", 422),
    ],
)
def test_the_fleet_refuses_a_check_that_does_not_exist(site, check, status):
    site.post("n01", findings=[finding("fail")])
    page = site.client().get("/", params={"check": check})
    assert (page.status_code, "n01, blocked" in page.text) == (
        status,
        "rdma" in check and status == 200,
    )


def test_a_faulty_switch_is_shown_wherever_its_nodes_are_offered(site):
    leaves = {name: [f"leaf{number // 4}", "spine"] for number, name in enumerate(NODES)}

    def speed(*pair):
        return 0.5 if [leaves[name][0] for name in pair].count("leaf1") == 1 else 1

    run = run_json("n[01-12]", speed=speed, switches=leaves, time="2027-01-15T08:00:00Z")
    site.operator.post("/api/v1/fabric-runs", json=run)
    (alert,) = site.get("stragglers")["alerts"]
    for path in ("nodes", "drains"):
        assert site.get(path)["alerts"] == [alert]
    for path in ("admission", "forecast"):
        assert site.get(path, nodes="n[01-08]")["alerts"] == [alert]
        assert site.get(path, nodes="n[01-04]")["alerts"] == []
    for path in ("/", "/drains", "/admission?nodes=n05", "/forecast?nodes=n05", "/pick?count=12"):
        assert alert["message"] in page_text(site.client().get(path)), path
    assert site.get("selection", count=8)["hostlist"] == "n[01-04,09-12]"


def test_a_rail_on_which_every_test_failed_makes_no_node_a_suspect(site):
    run = run_json("n[01-08]")
    for test in run["rails"][1]["tests"]:
        test[3:] = ["failed", 0]
    verdict = site.operator.post("/api/v1/fabric-runs", json=run).json()["verdict"]
    assert [(part["kind"], part["rails"]) for part in verdict["culprits"]] == [("fabric", ["ib1"])]
    assert (verdict["inconclusive"], verdict["exclude"]) == ([], "n[01-08]")


def test_simulated_nodes_are_neither_picked_nor_compared_with_real_ones(site):
    for name in hostlist.expand("a[01-13]"):
        site.post(
            name, findings=[finding("pass")], inventory={"software": {"os": "x"}}, simulated=True
        )
    assert site.get("drift")["drift"] == []
    assert site.get("selection", count=14)["nodes"] == []
    assert site.get("admission", nodes="n01,n99", spares="a01")["replacements"]["nodes"] == []


def test_a_speed_of_zero_gives_no_absurd_forecast(site):
    for name in NODES[:6]:
        gemm = busbw(0 if name == "n01" else 600, metric="gemm.bf16", component="0000:05:00.0")
        site.post(name, measurements=[gemm])
    page = page_text(site.client().get("/forecast?nodes=n[01-06]"))
    assert ("gemm.bf16" in page, "999" in page) == (True, False)


def test_the_fleets_links_hold_only_its_filter(site):
    site.post("n01", findings=[finding("fail")])
    assert 'href="?state=blocked&amp;check=rdma"' in site.client().get("/?check=rdma").text
