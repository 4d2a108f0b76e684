"""The reconciler works with a scheduler that shares no code, states or words with Slurm."""

import pytest

from preflight.policy.drain_state import SchedulerNode
from preflight.scheduler.protocol import SchedulerError
from tests.support.draining import PORT


class TaintingScheduler:
    """Drains a node with a taint of ours. Anybody else takes one out with a cordon."""

    def __init__(self, names):
        self.names, self.reasons, self.cordoned, self.is_down = names, {}, set(), False

    def nodes(self, names=()):
        if self.is_down:
            raise SchedulerError("connection refused")
        return {name: self._node(name) for name in names or self.names}

    def drain(self, names, reason):
        self.reasons |= dict.fromkeys(names, reason)

    def undrain(self, names):
        for name in names:
            del self.reasons[name]

    def _node(self, name):
        is_cordoned = name in self.cordoned
        is_out = is_cordoned or name in self.reasons
        return SchedulerNode(
            name,
            state="Ready",
            reason=self.reasons.get(name, ""),
            is_drained=is_out,
            is_out_of_service=is_out,
            is_someone_elses=is_cordoned,
            description="it is cordoned" if is_cordoned else "",
        )


@pytest.fixture
def scheduler(site):
    return site.slurm


@pytest.fixture
def site(start_cluster):
    site = start_cluster()
    site.slurm = TaintingScheduler(site.names)
    site.restart()
    return site


def repair(site, name):
    """Send a passing report and release the node. Return the drains that remain."""
    site.post(name, "pass")
    site.operator(name).release("cable")
    return site.wait()


def test_a_fault_drains_the_node_and_its_repair_returns_it(site):
    site.post("n002", "fail")
    assert site.wait() == {"n002": PORT}
    assert repair(site, "n002") == {}
    assert [node for node, _ in site.audit("returned")] == ["n002"]


def test_a_node_that_somebody_else_has_taken_out_is_left_alone(site, scheduler):
    scheduler.cordoned.add("n002")
    site.post("n002", "fail")
    assert site.wait() == {}
    scheduler.cordoned.clear()
    assert site.wait() == {"n002": PORT}
    scheduler.cordoned.add("n002")
    assert repair(site, "n002") == {"n002": PORT}


def test_an_outage_is_reported_and_the_drain_follows_it(site, scheduler):
    scheduler.is_down = True
    site.post("n002", "fail")
    assert (site.wait(), site.page.slurm_trouble) == ({}, "connection refused")
    scheduler.is_down = False
    assert (site.wait(), site.page.slurm_trouble) == ({"n002": PORT}, None)
