"""What blocks a node, and how only the failed test, passed on the real part, returns it."""

import pytest

from preflight.model.operator_overrides import Block, Silence
from preflight.model.units import GIB, MIB
from preflight_server.features.comparisons import load_straggler_analysis
from preflight_server.features.nodes import node_detail
from preflight_server.ingest.status_updates import update_due_statuses
from tests.support.lifecycle import Node, address, new_gpu
from tests.support.reports import busbw, finding

CABLING = Block(by="ada", reason="cabling")
HUNG = [finding("unknown", "bench.allreduce", "node", code="unfinished")]
FINISHED = [finding("pass", "bench.allreduce", "node")]


def make_slow(site, name="n001", factor=0.69, slots=None):
    site[name].slow_down(factor, slots)
    site.bench(name, times=2)


@pytest.mark.slow
def test_a_released_node_keeps_its_baselines(cluster):
    site = cluster()
    site.operator("n001").block(CABLING)
    site.operator("n001").release("done")
    site.operator("n002").release("at once", force=True)
    for name in site.names[:3]:
        make_slow(site, name, 0.95)
    assert site.unwell == dict.fromkeys(site.names[:3], "degraded")


@pytest.mark.slow
def test_a_slow_node_that_is_released_stays_drained_until_it_runs_at_speed(cluster):
    site = cluster()
    make_slow(site)
    assert site.wait().keys() == {"n001"}
    site.operator("n001").release("hoping")
    assert node_detail(site.fleet, "n001").retest
    site.bench("n001")
    site.check("n001")
    assert (site.wait().keys(), site.state("n001")) == ({"n001"}, "blocked")
    site["n001"].slow_down(1 / 0.69)
    site.bench("n001")
    assert (site.wait(), site.unwell) == ({}, {})


def test_a_node_with_a_dead_port_that_is_released_stays_drained_until_it_is_up(cluster):
    site = cluster(4, runs=0)
    site["n001"].ports["ionic_1"] = False
    site.check("n001")
    assert site.wait().keys() == {"n001"}
    site.operator("n001").release("hoping")
    assert (site.wait().keys(), site.codes("n001")) == ({"n001"}, {"condition"})
    site["n001"].ports["ionic_1"] = True
    site.check("n001")
    assert (site.wait(), site.unwell) == ({}, {})


@pytest.mark.slow
def test_a_forced_release_returns_a_node_at_once_and_is_audited(cluster):
    site = cluster()
    make_slow(site)
    site.wait()
    site.operator("n001").release("we need it", force=True)
    assert (site.wait(), site.unwell) == ({}, {})
    assert [name for name, _ in site.audit("operator")] == ["n001"]
    site.bench("n001", times=2)
    assert site.unwell == {"n001": "blocked"}


@pytest.mark.slow
def test_a_rebaseline_accepts_a_loss_but_ends_no_block_against_peers(cluster):
    site = cluster()
    make_slow(site, "n001", 0.955)
    make_slow(site, "n002", 0.85)
    assert site.unwell == {"n001": "degraded", "n002": "blocked"}
    for name in ("n001", "n002"):
        site.operator(name).rebaseline("a lower power cap")
    assert site.unwell == {"n002": "blocked"}
    site.bench(times=2)
    assert site.unwell == {"n002": "blocked"}


def test_a_run_on_cpus_does_not_clear_the_fault_of_a_gpu_that_is_gone(cluster):
    site = cluster(4)
    node = site["n001"]
    node.gpus[address(3)].error = "1"
    site.check("n001")
    node.gpus.clear()
    node.reboot()
    site.check("n001")
    site.post("n001", **node.report(findings=FINISHED, measurements=[busbw(2, backend="gloo")]))
    assert site.unwell == {"n001": "blocked"}
    assert site.codes("n001") >= {"event", "missing"}


@pytest.mark.parametrize(("kind", "kept"), [("gpus", 4), ("gpus", 0), ("ports", 0), ("ports", 1)])
def test_with_no_profile_a_node_that_has_lost_parts_is_blocked(cluster, kind, kept):
    site = cluster(4)
    node = site["n001"]
    setattr(node, kind, dict(list(getattr(node, kind).items())[:kept]))
    node.reboot()
    site.check("n001")
    site.operator("n001").release("hoping")
    site.operator("n001").rebaseline("without force")
    site.check("n001")
    assert (site.unwell, site.codes("n001")) == ({"n001": "blocked"}, {"missing"})
    site.operator("n001").rebaseline("they went to another node", force=True)
    site.check("n001")
    assert site.unwell == {}


def test_a_profile_can_say_that_fewer_parts_are_right(cluster):
    site = cluster(4)
    node = site["n001"]
    node.gpus = dict(list(node.gpus.items())[:4])
    site.check("n001")
    assert site.codes("n001") == {"missing"}
    site.post("n001", **node.checks(), expected={"gpus": 4})
    assert site.unwell == {}


def test_a_collective_that_keeps_hanging_blocks_its_node_if_peers_finish_it(cluster):
    site = cluster(4, runs=0)
    for _ in range(6):
        for name in site.names:
            site.post(name, **site[name].report(findings=HUNG if name == "n001" else FINISHED))
    assert (site.unwell, site.codes("n001")) == ({"n001": "blocked"}, {"unfinished"})
    site.post("n001", **site["n001"].report(findings=FINISHED))
    assert site.unwell == {}


def test_a_benchmark_that_cannot_start_blocks_nobody(cluster):
    site = cluster(4)
    no_torch = [finding("unknown", "bench.gemm", "node", code="inconclusive")]
    for _ in range(6):
        site.post("n001", **site["n001"].report(findings=no_torch))
    assert site.unwell == {"n001": "degraded"}


def test_a_collective_that_hangs_everywhere_blocks_nobody(cluster):
    site = cluster(4, runs=0)
    for name in site.names * 6:
        site.post(name, **site[name].report(findings=HUNG))
    assert site.unwell == dict.fromkeys(site.names, "degraded")


def test_a_port_that_keeps_going_down_is_degraded_while_it_is_up(cluster):
    site = cluster(4, runs=0)
    for is_up in [False, True] * 10:
        site.now += 2
        site["n001"].ports["ionic_1"] = is_up
        site.check("n001")
    assert (site.unwell, site.codes("n001")) == ({"n001": "degraded"}, {"flapping"})
    site.wait(3600)
    site.check("n001")
    assert site.unwell == {}


@pytest.mark.parametrize("fault", ["port", "event", "slow"])
def test_a_simulated_report_changes_nothing_about_a_real_node(cluster, fault):
    site = cluster()
    node = site["n001"]
    node.ports["ionic_1"] = fault != "port"
    node.gpus[address(0)].error = "1" if fault == "event" else None
    node.factor = 0.5 if fault == "slow" else 1
    site.check("n001")
    if fault == "slow":
        site.bench("n001", times=2)
    before = node_detail(site.fleet, "n001")
    node.ports["ionic_1"], node.factor = True, 1
    node.reboot()
    for fields in (node.checks(), node.benchmark(lambda: 1), node.benchmark(lambda: 1)):
        site.post("n001", **fields, simulated=True)
    after = node_detail(site.fleet, "n001")
    assert (after.state, after.problems, after.simulated) == ("blocked", before.problems, False)


def test_a_temporary_drain_uses_none_of_the_budget_for_faults(cluster):
    site = cluster(64, runs=0, gpus=2)
    site.post("n001", **site["n001"].checks(), agent={"hold": "171 GiB of VRAM is in use"})
    site["n002"].ports["ionic_0"] = False
    site.check("n002")
    assert site.wait().keys() == {"n001", "n002"}
    del site["n003"].gpus[address(1)]
    site.check("n003")
    assert site.wait().keys() == {"n001", "n002", "n003"}


@pytest.mark.slow
def test_a_straggler_has_a_remedy_that_changes_when_its_gpu_is_replaced(cluster):
    site = cluster()
    make_slow(site, slots=[2])
    detail = node_detail(site.fleet, "n001")
    assert address(2) not in {f.component for f in detail.findings if f.check == "bench.gemm"}
    site["n001"].gpus[address(2)] = new_gpu()
    site["n001"].reboot()
    site.check("n001")
    replaced = node_detail(site.fleet, "n001")
    assert (replaced.state, replaced.retest) == ("blocked", True)
    assert "" != detail.problems[0].remedy != replaced.problems[0].remedy
    site.bench("n001")
    assert site.unwell == {}


def test_a_second_block_replaces_neither_the_first_nor_a_retirement(cluster):
    site = cluster(4, runs=0)
    site.operator("n001").block(CABLING)
    site.operator("n002").block(Block(by="ada", reason="sold", is_retirement=True))
    for name in ("n001", "n002"):
        site.operator(name).block(Block(by="grace", reason="firmware"))
    assert [p.code for p in node_detail(site.fleet, "n001").problems] == ["blocked", "blocked"]
    assert node_detail(site.fleet, "n002").retired
    assert "retired" in site.codes("n002")


def test_a_silence_outlives_a_clock_that_jumps_forward_and_back(cluster):
    site = cluster(4, runs=0)
    site.operator("n001").silence(Silence(check="rdma.link", owner="ada", until=site.now + 3600))
    site["n001"].ports["ionic_1"] = False
    site.check("n001")
    for jump, state in [(0, "degraded"), (86400, "blocked"), (-86400, "degraded")]:
        site.now += jump
        update_due_statuses(site.fleet)
        site.check("n001")
        assert site.state("n001") == state


def test_a_real_node_inherits_nothing_from_a_simulation_under_its_name(cluster):
    site = cluster(4, runs=0)
    simulated, real = Node("new", [1] * 8), Node("new", [1] * 4)
    simulated.gpus[address(0)].error, simulated.ports["ionic_7"] = "1", False
    assert site.post("new", **simulated.checks(), simulated=True).state == "blocked"
    assert site.post("new", **real.checks()).state == "healthy"


@pytest.mark.slow
def test_a_repaired_node_does_not_wait_for_ever_for_a_retest(cluster):
    site = cluster()
    site["n001"].ports["ionic_1"] = False
    site.check("n001")
    site.wait()
    site["n001"].ports["ionic_1"] = True
    site["n001"].slow_down(0.95)
    site.check("n001")
    site.bench("n001")
    site.operator("n001").release("cable")
    assert site.wait().keys() == {"n001"}
    assert "gemm.bf16" in site.note("n001")
    assert (site.wait(3601), site.unwell) == ({}, {"n001": "degraded"})


def all_reduce(site, name, value, size, **fields):
    measurement = busbw(value, params={"bytes": size, "ranks": 8}, **fields)
    site.now += 1
    site.post(name, **site[name].report(findings=FINISHED, measurements=[measurement]))


@pytest.mark.parametrize(
    ("engine", "size", "state"),
    [("torch", MIB, "blocked"), ("torch", GIB, "healthy"), ("rccl-tests", GIB, "blocked")],
)
def test_an_easier_workload_ends_no_block(cluster, engine, size, state):
    """With rccl-tests, the block is against the floor."""
    site = cluster(6, runs=0)
    for name in site.names * 2:
        all_reduce(site, name, 200, size, engine="torch")
        is_slow = name == "n001" or engine == "rccl-tests"
        all_reduce(site, name, 250 if is_slow else 318, 8 * GIB, engine=engine)
    assert site.state("n001") == "blocked"
    all_reduce(site, "n001", 200, size, engine="torch")
    assert site.state("n001") == state
    all_reduce(site, "n001", 318, 8 * GIB, engine=engine)
    assert site.state("n001") == "healthy"


@pytest.mark.parametrize("findings", [HUNG, [finding("fail", "bench.allreduce", "node")]])
def test_a_run_on_cpus_clears_no_benchmark_that_failed_or_hung_on_gpus(cluster, findings):
    site = cluster(4, runs=0)
    for name in site.names * 3:
        site.post(name, **site[name].report(findings=findings if name == "n001" else FINISHED))
    for backend, state in [("gloo", "blocked"), ("rccl", "healthy")]:
        all_reduce(site, "n001", 318, GIB, backend=backend)
        assert site.state("n001") == state


def test_one_gpus_run_does_not_clear_anothers_hang(cluster):
    site = cluster(4)
    hung = finding("unknown", "bench.gemm", address(0), code="unfinished")
    for findings in [hung], [hung], [hung], [finding("pass", "bench.gemm", address(3))]:
        site.post("n001", **site["n001"].report(findings=findings))
    assert site.codes("n001") == {"unfinished"}
    site.bench("n001")
    assert site.unwell == {}


@pytest.mark.slow
def test_a_slow_node_that_is_retired_and_released_must_still_pass(cluster):
    site = cluster()
    make_slow(site, slots=[0])
    site.operator("n001").block(Block(by="ada", reason="sold", is_retirement=True))
    site.bench("n002")
    assert load_straggler_analysis(site.fleet).stragglers == []
    site.operator("n001").release("bought back")
    site.check("n001")
    assert site.unwell == {"n001": "blocked"}
    site["n001"].gpus[address(0)] = new_gpu()
    site.bench("n001")
    assert site.unwell == {}


@pytest.mark.parametrize("by", ["rebaseline", "profile"])
@pytest.mark.slow
def test_a_slow_gpu_that_is_removed_for_good_takes_its_block_along(cluster, by):
    site = cluster()
    make_slow(site, slots=[7])
    del site["n001"].gpus[address(7)]
    site.check("n001")
    assert site.codes("n001") == {"slow", "missing"}
    if by == "rebaseline":
        site.operator("n001").rebaseline("seven will do", force=True)
    site.post("n001", **site["n001"].checks(), expected={"gpus": 7} if by == "profile" else None)
    assert site.unwell == {}


@pytest.mark.parametrize("is_replaced", [False, True])
def test_an_event_stays_with_its_gpu_while_the_neighbours_take_its_address(cluster, is_replaced):
    site = cluster(4, runs=0)
    node, (faulty, *others) = site["n001"], site["n001"].gpus.values()
    faulty.error = "1"
    for gpus in [faulty, *others], others, [new_gpu() if is_replaced else faulty, *others]:
        node.gpus = {address(slot): gpu for slot, gpu in enumerate(gpus)}
        site.check("n001")
        node.reboot()
        faulty.error = None
    problems = node_detail(site.fleet, "n001").problems
    assert [(problem.code, problem.component) for problem in problems] == [("event", address(0))]


@pytest.mark.parametrize("name", ["n002", "new"])
def test_an_event_follows_its_gpu_to_another_node(cluster, name):
    site = cluster(4, runs=0)
    site.nodes["new"], faulty = Node("new", [1] * 8), site["n001"].gpus[address(0)]
    faulty.error = "1"
    site.check("n001")
    faulty.error, site[name].gpus[address(3)] = None, faulty
    site.check(name)
    assert (site.state(name), site.codes(name)) == ("blocked", {"event"})


@pytest.mark.slow
def test_a_report_that_lists_no_gpus_is_compared_by_those_on_record(cluster):
    site = cluster()
    site["n001"].slow_down(0.1)
    for _ in range(2):
        fields = site["n001"].benchmark(lambda: 1)
        site.post("n001", **fields | {"inventory": {"software": site["n001"].software}})
    assert site.unwell == {"n001": "blocked"}


def test_the_recovery_steps_for_an_event_name_its_tests(cluster):
    site = cluster(4, runs=0)
    site["n001"].gpus[address(0)].error = "1"
    site.check("n001")
    site.wait()
    assert "bench.gemm" in site.note("n001")


@pytest.mark.slow
def test_a_temporary_drain_lasts_while_a_new_failure_is_debounced(cluster):
    site = cluster(64, runs=0, gpus=1)
    site.post("n001", **site["n001"].checks(), agent={"hold": "VRAM is in use"})
    drains = site.wait()
    site["n001"].ports["ionic_0"] = False
    site.post("n001", **site["n001"].checks(), agent={})
    assert site.wait(1) == drains != {}
    assert site.wait(60)["n001"].startswith("pf:rdma.link")


@pytest.mark.parametrize(("silenced", "stays"), [("host.mount", False), ("rdma.link", True)])
def test_a_silence_keeps_a_node_drained_only_if_it_hides_the_fault(cluster, silenced, stays):
    site = cluster(4, runs=0, auto_undrain=True)
    site["n001"].ports["ionic_1"] = False
    site.check("n001")
    site.wait()
    site.operator("n001").silence(Silence(check=silenced, owner="ada", until=site.now + 3600))
    site.post(
        "n001", findings=[finding("fail" if silenced == "host.mount" else "pass", "host.mount")]
    )
    site["n001"].ports["ionic_1"] = not stays
    site.check(*["n001"] * 3)
    assert ("n001" in site.wait()) == stays
