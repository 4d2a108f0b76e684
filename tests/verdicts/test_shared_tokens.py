"""Only what a node has said with a token of its own can get it rebooted."""

import pytest

from preflight_server.draining.reconciler import Reconciler
from preflight_server.draining.repairer import Repairer
from preflight_server.features.evidence import build_evidence
from preflight_server.ingest.server_context import Fleet
from tests.support.draining import MemorySlurm
from tests.support.lifecycle import Node, address, new_gpu
from tests.support.reports import finding, report_json
from tests.support.server import Server


class Site:
    """A real server that takes n001's reports, and a second process that repairs from them."""

    def __init__(self, server):
        self.server, self.node, self.slurm = server, Node("n001", [1, 1]), MemorySlurm(["n001"])
        self.own = server.client(server.token("agent", "n001"))
        self.shared = server.client(server.token("agent", "n[001-002]"))
        self.operator, self.tester = server.operator, server.client(server.token("tester"))
        self.send(self.own)

    def send(self, client, path="reports", **fields):
        report = report_json("n001", **fields or self.node.checks())
        body = report if path == "reports" else {"report": report}
        assert client.post(f"/api/v1/{path}", json=body).is_success

    def is_rebooted(self):
        fleet = self.server.fleet
        settings = fleet.settings.model_copy(update={"slurm": True, "repair": ["reboot"]})
        for later in (200, 201, 202):
            other = Fleet(fleet.database, settings, lambda later=later: fleet.clock() + later)
            Reconciler(other, self.slurm).reconcile()
            Repairer(other, self.slurm, build_evidence).repair()
        assert list(self.slurm.reasons) == ["n001"]
        return bool(self.slurm.reboots)


@pytest.fixture
def site(tmp_path):
    with Server(tmp_path, mode="enforce", boot_grace=0) as server:
        yield Site(server)


@pytest.mark.parametrize("path", ["reports", "nodes/n001/leave"])
@pytest.mark.parametrize("token", ["own", "shared", "operator"])
def test_a_fault_starts_a_repair_only_if_it_came_with_the_nodes_own_token(site, token, path):
    site.node.gpus[address(0)].error = "1"
    site.send(getattr(site, token), path)
    site.node.gpus[address(0)].error = None
    site.send(site.own)  # the fault is latched, so it outlasts this
    assert site.is_rebooted() == (token == "own")


def test_a_testers_benchmark_starts_no_repair(site):
    site.send(site.tester, findings=[finding("fail", "bench.gemm", address(0), action="reboot")])
    site.send(site.own)
    assert not site.is_rebooted()


def test_a_part_that_only_a_shared_token_has_listed_starts_no_repair_by_being_missing(site):
    site.node.gpus[address(2)] = new_gpu()
    site.send(site.shared)
    del site.node.gpus[address(2)]
    site.send(site.own, **site.node.checks() | {"inventory": None})
    site.send(site.own)
    assert not site.is_rebooted()


def test_a_shared_token_is_forgotten_once_the_nodes_own_shows_it_healthy(site):
    site.send(site.shared)
    site.send(site.own)
    del site.node.gpus[address(1)]
    site.send(site.own)
    assert site.is_rebooted()
