"""A benchmark never shares its node with a GPU pod, on a real API server."""

import pytest

from preflight.policy.benchmark_slots import BUSY, NO_SLOT, SlotRequest
from preflight.policy.drains import POD_WAIT_SECONDS, RETEST_PAUSE_SECONDS
from preflight.scheduler.protocol import SchedulerError
from preflight_server.draining import benchmark_slots
from tests.support.draining import PORT
from tests.support.reports import busbw
from tests.support.schedulers import our_condition

pytestmark = pytest.mark.slow

CLAIM = {"gpus": 0, "resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}


def asking_for(resource, amount="1"):
    return [{"name": "first", "image": "job", "resources": {"limits": {resource: amount}}}]


@pytest.fixture
def site(kubernetes_site, monkeypatch):
    monkeypatch.setattr(benchmark_slots, "SETTLE_SECONDS", 0)
    kubernetes_site.wait()
    return kubernetes_site


def ask(site, name, is_waiting=False, seconds=600):
    slots = benchmark_slots.DrainingSlots(site.fleet, site.scheduler)
    return slots.request(SlotRequest(name, seconds, is_waiting))


def finish(site, name, **report):
    site.post(name, **{"measurements": [busbw(318)]} | report)
    benchmark_slots.DrainingSlots(site.fleet, site.scheduler).release(name)


def test_a_node_is_tainted_from_before_its_benchmark_until_after_it(
    site, kubernetes_admin, control_plane
):
    control_plane.add_pod("needs-no-gpu", containers=asking_for("cpu", "12"), nodeName="n002")
    control_plane.add_pod("has-ended", nodeName="n002")
    control_plane.end_pod("has-ended")
    assert ask(site, "n002").granted
    assert list(kubernetes_admin.reasons) == ["n002"]
    assert our_condition(control_plane.node("n002"))["status"] == "False"  # it is no fault
    assert list(site.wait()) == ["n002"]
    assert ask(site, "n002").renew_after
    finish(site, "n002")
    assert (site.wait(), site.page.drains) == ({}, [])


@pytest.mark.parametrize(
    "pod",
    [
        {"gpus": 1},
        CLAIM,
        {"containers": asking_for("amd.com/cpx_nps4")},
        {"gpus": 0, "initContainers": asking_for("nvidia.com/mig-1g.10gb")},
        {"containers": asking_for("cpu", "12900m")},  # of 128
    ],
    ids=["request", "claim", "partition", "init container", "many CPUs"],
)
def test_a_pod_that_has_not_even_started_makes_its_node_busy(site, control_plane, pod):
    control_plane.add_pod("job", nodeName="n002", **pod)
    version = control_plane.node("n002")["metadata"]["resourceVersion"]
    assert ask(site, "n002").why_not == BUSY
    assert control_plane.node("n002")["metadata"]["resourceVersion"] == version


def test_a_pod_that_is_bound_just_before_the_taint_wins(site, control_plane, monkeypatch):
    def bind_first(*arguments):
        monkeypatch.setattr(site.scheduler.api, "patch", patch)
        control_plane.add_pod("job", nodeName="n002")
        return patch(*arguments)

    patch = site.scheduler.api.patch
    monkeypatch.setattr(site.scheduler.api, "patch", bind_first)
    assert (ask(site, "n002").why_not, site.wait()) == (BUSY, {})


@pytest.mark.parametrize("event", ["start_job", "take_out"])
def test_a_pod_that_ignores_the_taint_or_a_cordon_stops_the_benchmark(
    site, kubernetes_admin, event
):
    assert ask(site, "n002").granted
    getattr(kubernetes_admin, event)("n002")
    assert not ask(site, "n002").granted


def test_the_taint_of_a_dead_agent_ends_by_itself(site):
    assert ask(site, "n002").granted
    assert site.wait(601) == {}


def test_observe_mode_taints_for_no_benchmark_unless_told_to(site):
    site.restart(mode="observe")
    assert (ask(site, "n002").granted, site.wait()) == (False, {})
    site.restart(mode="observe", enforce=["gate.benchmark"])
    assert (ask(site, "n002").granted, list(site.wait())) == (True, ["n002"])


def test_only_so_many_nodes_benchmark_at_once(site):
    site.restart(max_benchmarks=1, drain_at_least=8)
    assert (ask(site, "n001").granted, ask(site, "n002").why_not) == (True, NO_SLOT)
    site.restart(max_benchmarks=4)  # the budget of four nodes has room for one temporary drain
    assert (ask(site, "n002").granted, list(site.wait())) == (False, ["n001"])


def test_a_faulty_node_benchmarks_under_its_own_drain_and_keeps_it(site):
    site.post("n002", "fail")
    site.wait()
    assert ask(site, "n002").granted
    finish(site, "n002")
    assert site.wait() == {"n002": PORT}


def test_an_overdue_node_is_measured_between_two_jobs(site, kubernetes_admin):
    kubernetes_admin.start_job("n002")
    for _ in range(3):
        assert not ask(site, "n002", is_waiting=True).granted
        assert list(site.wait(500)) == ["n002"]
    kubernetes_admin.end_jobs()
    assert list(site.wait()) == ["n002"]
    assert ask(site, "n002").granted
    finish(site, "n002")
    assert site.wait() == {}

    kubernetes_admin.start_job("n003")
    site.post("n003", measurements=[busbw(318)])
    assert (ask(site, "n003", is_waiting=True).why_not, site.wait()) == (BUSY, {})


def test_waiting_for_a_job_leaves_no_gpu_idle_and_starves_no_other_node(site, control_plane):
    for name, node, gpus in (("small", "n001", 4), ("other", "n001", 4), ("large", "n002", 8)):
        control_plane.add_pod(name, gpus, nodeName=node)
    ask(site, "n001", is_waiting=True)
    ask(site, "n002", is_waiting=True)
    assert (ask(site, "n003").granted, list(site.wait())) == (True, ["n002", "n003"])


def test_a_job_that_never_ends_keeps_its_node_tainted_on_every_other_day(site, kubernetes_admin):
    kubernetes_admin.start_job("n002")
    ask(site, "n002", is_waiting=True, seconds=POD_WAIT_SECONDS)
    site.run_tasks(POD_WAIT_SECONDS - 400)
    ask(site, "n002", is_waiting=True)
    assert list(site.wait(301)) == ["n002"]
    for _ in range(2):
        ask(site, "n002", is_waiting=True)
        assert site.wait(301) == {}
    site.run_tasks(RETEST_PAUSE_SECONDS)
    site.post("n002")
    ask(site, "n002", is_waiting=True)
    assert list(site.wait()) == ["n002"]


def test_a_pod_that_never_ends_keeps_a_slow_node_tainted_for_a_day(site, control_plane):
    control_plane.add_pod("service", gpus=1, nodeName="n002")
    for name, speed in {"n001": 318, "n003": 319, "n004": 317, "n002": 150}.items():
        site.post(name, measurements=[busbw(speed)])
    assert list(site.wait()) == ["n002"]
    assert (site.wait(POD_WAIT_SECONDS), site.wait(3600), len(site.audit("alert"))) == ({}, {}, 1)
    control_plane.end_pod("service")
    assert ask(site, "n002").granted


def test_a_taint_that_lands_after_its_patch_timed_out_ends_by_itself(site, monkeypatch):
    def time_out(*arguments):
        late.append(arguments)
        raise SchedulerError("no answer", is_unavailable=True)

    late, patch = [], site.scheduler.api.patch
    with monkeypatch.context() as slow:
        slow.setattr(site.scheduler.api, "patch", time_out)
        assert not ask(site, "n002").granted
        site.wait()
    patch(*late[0])
    assert site.wait(601) == {}


def test_no_slot_is_granted_while_the_api_server_is_down(site, kubernetes_admin):
    assert ask(site, "n001").granted
    with kubernetes_admin.outage():
        assert [ask(site, name).granted for name in ("n001", "n002")] == [False, False]
    assert site.wait(601) == {}
