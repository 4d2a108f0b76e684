"""Several server processes on one database."""

from contextlib import ExitStack

import pytest

from preflight import PreflightError
from preflight.model.settings import Settings
from preflight_server.draining.reconciler import Reconciler
from preflight_server.ingest.server_context import Fleet
from preflight_server.store.database import open_database
from preflight_server.tasks.leadership import Leadership
from tests.support.draining import DrainingCluster
from tests.support.processes import wait_for
from tests.support.reports import finding
from tests.support.server import Server

pytestmark = pytest.mark.usefixtures("db")


@pytest.fixture
def start(db):
    def start(**settings):
        database = stack.enter_context(open_database(db))
        return database, Leadership(Fleet(database, Settings(**settings)))

    with ExitStack() as stack:
        yield start


def wait_until_leader(leadership):
    return wait_for(lambda: leadership.renew() or leadership.is_leader, "the lead to pass on")


def test_one_leads_until_it_is_gone(start):
    (database, first), (_, second) = start(), start()
    second.renew()
    assert (first.confirm(), second.confirm()) == (True, False)
    database.close()
    wait_until_leader(second)
    assert (first.confirm(), second.confirm()) == (False, True)


def test_a_process_with_other_settings_does_not_start(start):
    start(mode="enforce", rate_limit=1)
    start(mode="enforce", rate_limit=2)
    with pytest.raises(PreflightError, match=r"mode.*enforce.*observe"):
        start()


def test_a_process_stops_answering_while_another_leads_with_other_settings(start):
    (database, _), (_, follower) = start(), start()
    database.close()

    def start_with_other_settings():
        try:
            return start(mode="enforce")[0]
        except PreflightError:  # PostgreSQL has yet to notice that the first is gone
            return None

    database = wait_for(start_with_other_settings, "a new leader")
    follower.renew()
    assert "mode = enforce" in follower.conflict
    database.close()
    wait_until_leader(follower)
    assert follower.conflict is None


def test_a_leader_that_was_replaced_sends_slurm_no_order(tmp_path):
    with DrainingCluster(tmp_path, debounce=0) as site:
        site.post("n002", "fail")
        answers = iter([True, False])  # it is replaced between deciding and acting
        Reconciler(site.fleet, site.slurm, lambda: next(answers)).reconcile()
        assert site.slurm.updates == []
        assert list(site.wait()) == ["n002"]


def test_two_servers_give_the_same_answers_in_the_same_order(tmp_path):
    names = ["N2", "n-3", "n1", "n_0"]  # as bytes sort, and no language does
    with Server(tmp_path) as one, Server(tmp_path) as other:
        for name, server in zip(names, (one, other, one, other), strict=True):
            server.post(name, findings=[finding("fail" if name == "n1" else "pass")])
        other.operator.post("/api/v1/nodes/N2/block")
        for path in ("nodes", "audit", "nodes/n1/history"):
            assert one.get(path) == other.get(path)
        asked = [each.get("admission", nodes=",".join(names)) for each in (one, other)]
        assert (asked[0], asked[0]["exclude"]) == (asked[1], "N2,n1")
        assert [node["name"] for node in one.get("nodes")["nodes"]] == names
