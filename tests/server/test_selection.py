"""Picking nodes for a job, and replacing refused ones."""

import random

import pytest

from preflight.model import hostlist
from preflight.model.operator_overrides import Block
from preflight.model.questions.common import QuestionError
from preflight.model.questions.selection import Requirements, SelectionQuestion
from preflight.scheduler.slurm.node import SlurmNode
from preflight_server.features.admission import decide_admission
from preflight_server.features.selection import select_nodes, select_replacements
from preflight_server.ingest.reports import ingest_report
from preflight_server.store import topology
from tests.support.draining import IDLE, DrainingCluster
from tests.support.lifecycle import Site, address, new_gpu
from tests.support.messages import in_order, mentions, numbers
from tests.support.reports import busbw, finding, report

ANY = Requirements()


@pytest.fixture
def site(tmp_path):
    """Twelve healthy nodes, four to a leaf."""
    with DrainingCluster(tmp_path, size=0) as site:
        site.names = hostlist.expand("n[01-12]")
        for name in site.names:
            site.slurm.state[name] = SlurmNode(name, IDLE)
            ingest_report(site.fleet, report(name, findings=[finding("pass")]))
        leaves = {name: [f"leaf{i // 4}", "spine"] for i, name in enumerate(site.names)}
        with site.database.write() as connection:
            topology.save_file(connection, leaves)
        yield site


def measure(site, nodes, gbs, inventory=None, **fields):
    for name in hostlist.expand(nodes):
        ingest_report(
            site.fleet, report(name, measurements=[busbw(gbs, **fields)], inventory=inventory)
        )


def pick(site, count, nodes=None, **requirements):
    return select_nodes(site.fleet, SelectionQuestion(count=count, nodes=nodes, **requirements))


def by_nodes(groups):
    return {group.nodes: group.reason for group in groups}


def test_a_node_is_not_ranked_by_a_gpu_that_has_been_replaced(tmp_path):
    with Site(tmp_path, size=6, spread=0, runs=0) as site:
        site["n003"].slow_down(1.04)
        site.bench(times=2)
        assert pick(site, 1).nodes == ["n003"]

        site.wait()
        site["n003"].gpus[address(0)] = new_gpu(1.04)
        site.check("n003")
        assert "n003" not in pick(site, 5).nodes
        assert list(by_nodes(pick(site, 6).doubts)) == ["n003"]

        site.bench("n003")
        assert (pick(site, 1).nodes, pick(site, 6).doubts) == (["n003"], [])


def test_noise_does_not_scatter_a_job_but_a_real_loss_does(site):
    rng = random.Random(1)
    for _ in range(2):
        for name in site.names:
            measure(site, name, rng.gauss(318, 5))
    assert len(pick(site, 4).switches) == 1
    for _ in range(2):
        measure(site, "n[01-12]", 318)
        measure(site, "n[01,05,09]", 305)
    answer = pick(site, 4)
    assert (len(answer.switches), {"n01", "n05", "n09"} & {*answer.nodes}) == (2, set())
    slowest = pick(site, 12).slowest
    assert (slowest.metric, slowest.loss_pct) == ("allreduce.busbw", 4.1)


def test_doubtful_nodes_are_picked_last_and_listed(site):
    measure(site, "n[01-11]", 318)
    site.post("n01", "warn")
    for _ in range(2):
        site.post("n02", "fail")
        site.now += 86400
        site.post("n02", "pass")
        site.now += 86400
    assert pick(site, 9).hostlist == "n[03-11]"
    assert pick(site, 10).hostlist == "n[01,03-11]"
    answer = pick(site, 12)
    reasons = by_nodes(answer.doubts)
    assert reasons.keys() == {"n01", "n02", "n12"}
    assert mentions(reasons["n01"], "degraded", "rdma.link")
    assert numbers(reasons["n02"]) == [2, 30]
    assert mentions(reasons["n12"], "benchmark")
    assert any(mentions(each, "speed", "1 node") for each in answer.basis.unseen)


def test_a_refusal_accounts_for_every_node(site):
    measure(site, "n[01-10]", 318)
    measure(site, "n11", 309)
    site.post("n01", "fail", "fail", "fail")
    assert "n01" in site.wait()
    site.post("n01", "pass")
    site.post("n02", "fail")
    site.operator("n03").block(Block(by="ada", reason="sold", is_retirement=True))
    answer = pick(site, 8, "n[01-13]", min_busbw=310)
    assert (answer.nodes, answer.hostlist, answer.available) == ([], "", 7)
    assert answer.basis.oldest < answer.basis.newest
    assert numbers(answer.refusal) == [8, 7, 13]
    reasons = by_nodes(answer.left_out)
    assert reasons.keys() == {"n01", "n02", "n[03,13]", "n11", "n12"}
    assert mentions(reasons["n01"], "drained")
    assert mentions(reasons["n02"], "blocked", "rdma.link")
    assert mentions(reasons["n[03,13]"], "retired")
    assert mentions(reasons["n11"], "all-reduce", "310 GB/s")
    assert mentions(reasons["n12"], "no all-reduce")


def test_a_set_has_one_kind_of_hardware_and_the_fastest_that_suffices(site):
    def inventory(model, rocm="6.4"):
        return {"gpus": [{"pci": "0000:05:00.0", "model": model}], "software": {"rocm": rocm}}

    measure(site, "n[01-03]", 370, inventory("MI355X"))
    measure(site, "n[04-06]", 318, inventory("MI300X"))
    measure(site, "n07", 319, inventory("MI300X", rocm="6.3"))
    measure(site, "n[08-12]", 900, {"cpu_model": "EPYC"})
    assert pick(site, 3).hostlist == "n[01-03]"
    assert pick(site, 2, "n[05-07]").hostlist == "n[05-06]"
    four = pick(site, 4)
    assert (four.hostlist, four.differ_in) == ("n[04-07]", ["rocm"])
    assert mentions(by_nodes(four.left_out)["n[01-03]"], "hardware", "MI355X")
    assert numbers(pick(site, 6).refusal) == [6, 5, 12]
    assert (
        select_replacements(site.fleet, ["n04", "n01"], ["n01"], None, ANY).hardware
        == four.hardware
    )


def test_only_the_latest_run_of_a_benchmark_counts(site):
    measure(site, "n[01-03]", 318, params={"level": "sustained"})
    measure(site, "n04", 305, params={"level": "sustained"})
    assert pick(site, 4).slowest.loss_pct == 4.1
    site.wait()
    measure(site, "n[01-04]", 300)
    assert pick(site, 4, min_busbw=300).slowest.loss_pct == 0
    assert pick(site, 1, min_busbw=301).available == 0


def test_evidence_ages_while_the_server_is_down(site):
    measure(site, "n[01-04]", 318)
    site.wait(60)
    site.now += 7 * 86400
    measure(site, "n[05-06]", 318)
    site.wait(60)
    measure(site, "n01", 650, metric="gemm.bf16")
    assert pick(site, 3, max_age=3600).hostlist == "n[01,05-06]"
    assert pick(site, 1, max_age=3600, min_busbw=1).available == 2
    basis = pick(site, 6).basis
    assert (basis.newest - basis.oldest).days == 7
    answer = decide_admission(site.fleet, ["n02", "n12"], False, Requirements(max_age=86400))
    (old,), (never,) = (each.reasons for each in answer.nodes.values())
    assert in_order(old, "max_age:", "7 d", "24 h")
    assert mentions(never, "max_age:", "never")


def test_a_replacement_comes_from_under_the_jobs_own_switch(site):
    measure(site, "n[01-12]", 318)
    measure(site, "n[01,12]", 321)
    assert select_replacements(site.fleet, ["n05", "n06", "n07"], ["n07"], None, ANY).nodes == [
        "n08"
    ]


def test_the_figures_of_replacements_describe_the_jobs_whole_set(site):
    measure(site, "n[02-11]", 318)
    measure(site, "n01", 309)
    site.post("n02", "warn")
    job = hostlist.expand("n[01-04,12]")
    answer = select_replacements(site.fleet, job, ["n04"], ["n05"], ANY)
    assert (answer.hostlist, answer.job_hostlist) == ("n05", "n[01-03,05,12]")
    assert (answer.slowest.node, answer.switches) == ("n01", ["leaf0", "leaf1", "leaf2"])
    assert by_nodes(answer.doubts).keys() == {"n02", "n12"}
    assert any(mentions(each, "speed", "1 node") for each in answer.basis.unseen)


MODELS = {
    "n[01-02]": "MI300X",
    "n[03-04]": "H100 SXM",
    "n[05-06]": "10de:2331",  # an H100 on a PCIe card
    "n[07-08]": "A100 SXM 80GB",
    "n[09-10]": "Acme Z9",
}


@pytest.fixture
def mixed_site(site):
    for nodes, model in MODELS.items():
        measure(site, nodes, 318, {"gpus": [{"pci": "0000:05:00.0", "model": model}]})
    return site


def test_a_gpu_model_is_named_as_for_a_projection_or_as_its_nodes_report_it(mixed_site):
    names = {model: nodes for nodes, model in MODELS.items()} | {
        "AMD Instinct MI300X": "n[01-02]",
        "h100": "n[03-04]",
        "NVIDIA H100 80GB HBM3": "n[03-04]",
        "H100-PCIe": "n[05-06]",
        "A100": "n[07-08]",
        "acme-z9": "n[09-10]",
    }
    assert {name: pick(mixed_site, 2, gpu=name).hostlist for name in names} == names
    refusal = pick(mixed_site, 3, gpu="MI300X")
    assert (refusal.nodes, sum(group.count for group in refusal.left_out)) == ([], 10)


@pytest.mark.parametrize("name", ["MI355X", "A100-40GB", "SXM", "AMD", ""])
def test_another_gpu_model_gets_the_fleets_own_and_each_of_those_is_accepted(mixed_site, name):
    with pytest.raises(QuestionError) as error:
        pick(mixed_site, 2, gpu=name)
    offered = str(error.value).rpartition(": ")[2].split(", ")
    assert {pick(mixed_site, 2, gpu=each).hostlist for each in offered} == MODELS.keys()


def test_a_gpu_model_may_be_followed_by_its_partition_mode(site):
    for nodes, mode in (("n[01-02]", "SPX"), ("n[03-04]", "CPX")):
        gpu = {"pci": "0000:05:00.0", "model": "MI300X", "partition": mode}
        measure(site, nodes, 318, {"gpus": [gpu]})
    picked = [pick(site, 2, gpu=name).hostlist for name in ("MI300X SPX", "mi300x cpx")]
    assert picked == ["n[01-02]", "n[03-04]"]


def test_a_set_that_is_mended_says_if_its_hardware_differs(mixed_site):
    answer = select_replacements(mixed_site.fleet, ["n01", "n03", "n04"], ["n04"], None, ANY)
    assert answer.differ_in == ["hardware"]


def test_the_selection_and_admission_routes_apply_requirements(server):
    assert numbers(server.get("selection", count=1)["refusal"]) == [1]
    for name, gbs in {"n1": 318, "n2": 310, "n3": 319, "n4": 317}.items():
        server.post(name, measurements=[busbw(gbs)], simulated=True)
    answer = server.get("selection", count=2, nodes="n[2-4]")
    assert (answer["nodes"], answer["hostlist"]) == (["n3", "n4"], "n[3-4]")
    assert answer["basis"]["simulated"]
    question = {"count": 2, "nodes": ["n2", "n3", "n4"]}
    assert server.operator.post("/api/v1/selection", json=question).json()["hostlist"] == "n[3-4]"

    requirements = {"nodes": "n[1-2]", "min_busbw": 315}
    refused = server.get("admission", **requirements)
    assert (refused["exclude"], refused["replacements"]) == ("n2", None)
    assert refused["nodes"]["n2"]["state"] == "healthy"
    (reason,) = refused["nodes"]["n2"]["reasons"]
    assert in_order(reason, "min_busbw:", "310 GB/s", "315 GB/s")
    assert server.get("admission", **requirements, replace=True)["replacements"]["nodes"] == ["n3"]
    assert server.get("admission", **requirements, spares="n[1-2,4]")["replacements"]["nodes"] == [
        "n4"
    ]
    assert server.get("admission", nodes="n[1-2]", replace=True)["replacements"] is None

    for query in ("count=0", "nodes=", "min_busbw=nan", "max_age=-1"):
        answer = server.operator.get(f"/api/v1/selection?count=1&{query}")
        assert (answer.status_code, answer.json()["detail"][:5]) == (422, query[:5])


def test_a_plain_admission_reads_no_benchmarks(server, monkeypatch):
    monkeypatch.delattr(server.fleet, "relative_speeds")
    assert server.get("admission", nodes="ghost")["exclude"] == "ghost"
