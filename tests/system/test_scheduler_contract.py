"""What the server does the same in a real Slurm and in a real Kubernetes."""

import pytest

from preflight.model.operator_overrides import Block, Silence
from preflight.model.units import to_datetime
from preflight.scheduler.protocol import SchedulerError
from tests.support.draining import PORT, DrainingCluster
from tests.support.reports import busbw, finding
from tests.support.schedulers import NAMES, slurm_admin
from tests.support.site import quoted, write_script
from tests.support.slurm import RELEASES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[*RELEASES, "kubernetes"])
def admin(request, tmp_path_factory):
    if request.param == "kubernetes":
        yield request.getfixturevalue("kubernetes_admin")
        return
    with slurm_admin(tmp_path_factory.mktemp("slurm"), request.param) as started:
        yield started


@pytest.fixture
def site(admin, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(admin.kubeconfig))
    admin.reset()
    with DrainingCluster(tmp_path, admin=admin) as started:
        yield started


def repair(site, name):
    """Send a passing report and release the node. Return the drains that remain."""
    site.post(name, "pass")
    site.operator(name).release("new cable")
    return site.wait()


def test_nodes_are_read_drained_and_undrained(site, admin):
    scheduler = site.scheduler
    assert list(scheduler.nodes()) == NAMES
    scheduler.drain(["n001", "n003"], "pf:first")
    scheduler.drain(["n003"], reason := "pf:gpu.ecc 0000:05:00.0: $(id); a=b, 'c' é")
    assert admin.reasons == {"n001": "pf:first", "n003": reason}

    drained, other = map(scheduler.nodes(["n002", "n003"]).pop, ["n003", "n002"])
    assert (drained.is_ours, drained.is_out_of_service, drained.reason) == (True, True, reason)
    assert (other.is_drained, other.is_out_of_service, other.reason) == (False, False, "")
    scheduler.undrain(["n001", "n003"])
    assert admin.reasons == {}
    assert not any(node.is_out_of_service for node in scheduler.nodes().values())
    assert admin.keeps_old_reasons or not any(node.reason for node in scheduler.nodes().values())


@pytest.mark.parametrize("name", ["n009", "n001,n002", "n[001-002]", "../namespaces", "a=b"])
def test_a_name_that_is_not_one_nodes_is_an_error(site, name):
    with pytest.raises(SchedulerError):
        site.scheduler.nodes([name])


def test_a_job_outlasts_a_drain_and_keeps_its_node_busy(site, admin):
    def read():
        node = site.scheduler.nodes(["n002"])["n002"]
        return node.is_busy, node.is_idle, site.scheduler.has_jobs("n002")

    admin.start_job("n002")
    site.post("n002", "fail")
    assert (site.wait(), read()) == ({"n002": PORT}, (True, False, True))
    admin.end_jobs()
    assert read() == (False, True, False)


def test_a_fault_drains_its_node_until_it_passes_and_is_released(site):
    site.post("n002", "fail")
    assert site.wait() == {"n002": PORT}
    assert [(each.node, each.status) for each in site.page.drains] == [("n002", "drained")]
    site.operator("n002").release("too soon")
    assert site.wait() == {"n002": PORT}
    assert repair(site, "n002") == {}
    assert [node for node, _ in site.audit("returned")] == ["n002"]


def test_observe_mode_drains_nothing(site):
    site.restart(mode="observe")
    site.post("n002", "fail")
    assert (site.wait(), site.audit("would have drained")) == ({}, [("n002", PORT)])
    site.restart()
    assert site.wait() == {"n002": PORT}


def test_the_budget_stops_a_fault_that_every_node_has(site):
    for name in NAMES:
        site.post(name, "fail")
    assert site.wait() == {"n001": PORT, "n002": PORT}
    assert site.page.budget.tripped_at


def test_a_silenced_fault_drains_nothing_but_a_block_does(site):
    until = to_datetime(site.now + 3600)
    site.operator("n002").silence(Silence(check="rdma.link", owner="ada", until=until))
    site.post("n002", "fail")
    site.operator("n003").block(Block(by="ada", reason="noisy fan"))
    assert list(site.wait()) == ["n003"]
    site.operator("n003").release("new fan")
    assert site.wait(3600) == {}  # the failure is now debounced, like any new one
    assert site.wait() == {"n002": PORT}


def test_a_node_that_an_administrator_took_out_stays_out(site, admin):
    site.post("n002", "fail")
    assert site.wait() == {"n002": PORT}
    admin.take_out("n002")
    site.wait()
    assert (repair(site, "n002"), admin.is_taken_out("n002")) == ({}, True)


def test_faults_on_nodes_that_are_being_worked_on_count_once_they_are_back(site, admin):
    for name in NAMES[:3]:
        admin.take_out(name)
        site.post(name, "fail")
    site.wait()
    assert (site.page.budget.tripped_at, all(map(admin.is_taken_out, NAMES[:3]))) == (None, True)
    site.post("n001", "pass")
    site.post("n003", "pass")
    for name in NAMES[:3]:
        admin.put_back(name)
    assert site.wait() == {"n002": PORT}


def test_a_drain_that_is_ended_by_hand_returns_while_its_fault_lasts(site, admin):
    for name in ("n002", "n003"):
        site.post(name, "fail")
    site.wait()
    site.post("n003", "pass")
    admin.undrain("n002")
    admin.undrain("n003")
    assert site.wait() == {"n002": PORT}
    assert [each.status for each in site.page.drains] == ["drained", "probation"]
    node = site.scheduler.nodes()["n003"]
    assert (node.is_drained, node.reason) == (False, PORT if admin.keeps_old_reasons else "")


def test_a_drain_that_is_not_on_record_is_adopted(site):
    site.scheduler.drain(["n002"], PORT)
    assert site.wait() == {"n002": PORT}
    assert repair(site, "n002") == {}


def test_an_outage_blames_no_node_and_the_drains_catch_up(site, admin):
    site.post("n001", "fail")
    site.wait()
    with admin.outage():
        site.post("n001", "pass")
        site.operator("n001").release("new cable")
        site.post("n002", "fail")
        site.run_tasks(31)
        assert site.page.slurm_trouble
        assert site.post("n003", "pass").state == "healthy"
    assert (site.wait(), site.page.slurm_trouble) == ({"n002": PORT}, None)
    assert [node for node, _ in site.audit("alert")] == [None, None]


def test_the_sites_command_repairs_a_node_once_its_job_has_ended(site, admin, tmp_path):
    (calls := tmp_path / "calls").touch()
    command = write_script(tmp_path / "repair", f'echo "$1 $2" >>{quoted(calls)}')
    site.restart(repair=["power-cycle"], repair_command=[str(command)], boot_grace=0)

    def report(status, boot_id, **fields):
        result = finding(status, "gpu.state", "0000:05:00.0", **fields)
        for _ in range(3):
            site.post("n002", findings=[result], boot_id=boot_id, seq=int(site.now), uptime=1e4)
            site.wait(121)

    admin.start_job("n002")
    report("fail", "first", action="power-cycle")
    assert (list(admin.reasons), calls.read_text()) == (["n002"], "")
    admin.end_jobs()
    site.wait()
    assert calls.read_text() == "power-cycle n002\n"
    report("pass", "second")
    assert list(admin.reasons) == ["n002"]
    site.post("n002", measurements=[busbw(318)], boot_id="second", seq=int(site.now))
    assert site.wait() == {}
