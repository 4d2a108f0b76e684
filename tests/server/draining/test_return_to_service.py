"""How a drained node returns to service."""

from preflight.model.operator_overrides import Silence
from preflight.model.units import to_datetime
from tests.support.draining import FAULT, LOAD_TEST, PORT, boot, drained, with_straggler
from tests.support.messages import mentions, numbers
from tests.support.reports import busbw, finding


def test_a_reboot_does_not_return_a_node_that_was_drained_for_a_fault(start_cluster):
    site = drained(start_cluster, auto_undrain=True)
    boot(site, "n002", "fail")
    assert site.wait() == {"n002": PORT}
    boot(site, "n002", "pass")
    assert site.wait() == {"n002": PORT}


def test_a_repaired_node_waits_for_an_operator_by_default(start_cluster):
    site = drained(start_cluster)
    site.post("n002", *["pass"] * 5)
    assert site.wait() == {"n002": PORT}
    assert mentions(site.note("n002"), "drained:", "repaired", "`preflight release`")
    site.operator("n002").release("cable")
    assert site.wait() == {}


def test_a_release_does_not_return_a_node_whose_fault_persists(start_cluster):
    site = drained(start_cluster)
    site.operator("n002").release("")
    assert site.wait() == {"n002": PORT}
    site.post("n002", "fail", "unknown", "skip")
    assert site.wait() == {"n002": PORT}
    site.post("n002", "pass")
    assert site.wait() == {}


def test_the_failed_test_must_pass_several_times_in_a_row(start_cluster):
    site = drained(start_cluster, auto_undrain=True)
    site.post("n002", "pass", "pass", "fail", "pass", "pass", "unknown", "skip")
    site.post("n002", **LOAD_TEST)
    assert site.wait() == {"n002": PORT}
    assert (site.note("n002").startswith("drained: "), numbers(site.note("n002"))) == (True, [2, 3])
    site.post("n002", "pass")
    assert site.wait(1) == {}
    assert mentions(site.note("n002"), "probation:", "UTC")
    assert [(each.node, each.status) for each in site.page.drains] == [("n002", "probation")]
    site.wait(86400)
    assert site.page.drains == []


def test_an_event_needs_tests_under_load_and_idle_passes_do_not_count(start_cluster):
    site = start_cluster(auto_undrain=True)
    assert site.post("n002", **FAULT).retest
    site.wait()
    receipts = [site.post("n002", **LOAD_TEST) for _ in range(2)]
    assert [(each.retest, each.retests_passed) for each in receipts] == [(True, 1), (True, 2)]
    site.post("n002", *["pass"] * 5)
    assert site.wait()
    assert not site.post("n002", **LOAD_TEST).retest
    assert site.wait() == {}


def test_a_straggler_needs_runs_at_normal_speed(start_cluster):
    site = with_straggler(start_cluster, auto_undrain=True)
    for gbs in (280, 318, 318, 318, 280, 318, 318, 318):  # the run that clears it is not counted
        site.post("n005", measurements=[busbw(gbs)])
        assert "n005" in site.wait()
    site.post("n005", measurements=[busbw(318)])
    assert site.wait() == {}


def test_relapses_are_drained_at_once_and_end_automatic_returns(start_cluster):
    site = drained(start_cluster, auto_undrain=True)
    for _ in range(2):
        site.post("n002", *["pass"] * 3)
        assert site.wait(3600) == {}
        site.post("n002", "fail")
        assert site.wait(1) == {"n002": PORT}
    site.post("n002", *["pass"] * 3)
    assert site.wait() == {"n002": PORT}
    assert mentions(site.note("n002"), 2, "`preflight release`")
    site.operator("n002").release("")
    site.post("n002", "pass")
    assert site.wait() == {}


def test_a_fault_after_probation_is_not_a_relapse(start_cluster):
    site = drained(start_cluster, auto_undrain=True, max_relapses=1)
    for _ in range(2):
        site.post("n002", *["pass"] * 3)
        assert site.wait() == site.wait(86400) == {}
        site.post("n002", "fail")
        assert site.wait() == {"n002": PORT}


def test_after_a_reboot_through_slurm_the_failed_test_must_still_pass(start_cluster):
    site = drained(start_cluster, auto_undrain=True)
    site.slurm.change("n002", flags=frozenset({"DOWN", "DRAIN", "REBOOT_ISSUED"}))
    assert (site.wait(), site.page.budget.in_all) == ({"n002": PORT}, 1)
    site.slurm.change("n002", flags=frozenset({"IDLE", "DRAIN"}))
    site.wait()
    for _ in range(3):
        site.post("n002", findings=[finding("pass", "host.memory", "node")])
    site.post("n002", "pass")
    assert site.wait() == {"n002": PORT}
    site.post("n002", "pass", "pass")
    assert site.wait() == {}


def test_slow_runs_do_not_count_as_passes_while_silenced(start_cluster):
    site = with_straggler(start_cluster, auto_undrain=True)
    site.post("n005", measurements=[busbw(280)])
    site.wait()
    site.operator("n005").silence(
        Silence(check="*", owner="ada", until=to_datetime(site.now + 999))
    )
    for _ in range(3):
        site.post("n005", measurements=[busbw(280)])
    assert "n005" in site.wait()
