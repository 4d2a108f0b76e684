"""How a sequence of reports decides one node's state."""

import pytest

from preflight.model.settings import Settings
from preflight.policy.drain_state import DrainState
from preflight.policy.node_evidence import Evidence, apply_report, force_release
from preflight.policy.problems import assess
from preflight.policy.verdict import build_verdict
from tests.support.reports import busbw, finding, report

SILENT_AFTER = 300
EVENT = finding("fail", "gpu.ecc", "0000:05:00.0", event="boot-a:1")
LOAD_TEST = finding("pass", "bench.allreduce", "node")


class Node:
    """One node's evidence, which gets a report each second."""

    def __init__(self):
        self.evidence, self.now = Evidence(), 0

    def send(self, *findings, boot=None, seq=None, **fields):
        """Apply a report with these findings, and return the node's state."""
        self.now += 1
        sent = report(findings=findings, boot_id=boot, seq=seq, **fields)
        self.evidence, _ = apply_report(self.evidence, sent, self.now, SILENT_AFTER)
        return self.verdict.state

    @property
    def verdict(self):
        settings = Settings(silent_after=SILENT_AFTER)
        assessment = assess(self.evidence, [], None, self.now, settings)
        verdict = build_verdict(assessment, DrainState(), self.now, settings)
        return verdict.at(self.now, self.evidence.heard_at, SILENT_AFTER)


@pytest.fixture
def node():
    return Node()


@pytest.mark.parametrize(
    ("status", "state"),
    [
        ("pass", "healthy"),
        ("warn", "degraded"),
        ("unknown", "degraded"),
        ("fail", "blocked"),
        ("skip", "unknown"),
    ],
)
def test_a_findings_status_decides_the_state(node, status, state):
    assert node.send(finding(status)) == state


def test_a_node_with_no_findings_is_unknown(node):
    assert node.verdict.state == "unknown"
    assert node.send(verdict="pass") == "unknown"


@pytest.mark.parametrize(("status", "state"), [("pass", "unknown"), ("fail", "blocked")])
def test_a_node_that_stops_reporting_becomes_unknown_unless_it_is_blocked(node, status, state):
    node.send(finding(status))
    node.now += SILENT_AFTER + 1
    assert node.verdict.state == state


@pytest.mark.parametrize(
    "later",
    [
        [],
        [finding("unknown")],
        [finding("skip")],
        [finding("pass", component="ionic_4")],
        [finding("pass", check="rdma.rate")],
        [LOAD_TEST],
        [finding("fail"), finding("pass")],
    ],
)
def test_only_seeing_the_part_work_clears_a_failure(node, later):
    node.send(finding("fail"))
    assert node.send(*later, measurements=[busbw(300)]) == "blocked"
    assert node.send(finding("pass")) == "healthy"


def test_an_unknown_finding_clears_when_its_check_is_next_reported(node):
    node.send(finding("unknown", component="node"))
    assert node.send(finding("pass", check="host.memory")) == "degraded"
    assert node.send(finding("pass")) == "healthy"


@pytest.mark.parametrize("event", [EVENT, finding("fail", "kernel.gpu", "node")])
def test_an_event_stays_latched_through_passing_checks_and_reboots(node, event):
    node.send(event, boot="a", seq=1)
    assert node.send(event | {"status": "pass", "event": None}, boot="b", seq=1) == "blocked"
    assert node.send(LOAD_TEST | {"status": "unknown"}, boot="b", seq=2) == "blocked"
    assert node.send(LOAD_TEST, boot="b", seq=3) == "healthy"


def test_a_load_test_does_not_clear_an_event_from_while_it_ran(node):
    node.send(EVENT, boot="a", seq=20)
    assert node.send(LOAD_TEST, boot="a", seq=10) == "blocked"


def test_a_cleared_event_is_ignored_when_repeated_but_a_new_one_latches(node):
    node.send(EVENT, finding("pass"))
    node.evidence = force_release(node.evidence)
    assert node.send(EVENT, finding("pass")) == "healthy"
    assert node.send(EVENT | {"event": "boot-a:2"}) == "blocked"


def test_a_fault_that_persists_blocks_again_after_release(node):
    node.send(finding("fail"))
    node.evidence = force_release(node.evidence)
    assert node.verdict.state == "unknown"
    assert node.send(finding("fail")) == "blocked"


def test_order_comes_from_seq_and_not_from_the_clock(node):
    node.send(finding("fail"), boot="a", seq=5, time="2001-01-01T00:00:00Z")
    assert node.send(finding("pass"), boot="a", seq=4, time="2099-01-01T00:00:00Z") == "blocked"


def test_an_overtaken_report_still_counts_for_what_it_alone_covers(node):
    node.send(LOAD_TEST, boot="a", seq=5)
    assert node.send(finding("fail"), boot="a", seq=4) == "blocked"


def test_a_late_report_from_before_a_reboot_changes_nothing(node):
    node.send(finding("pass"), boot="a", seq=1)
    node.send(finding("pass"), boot="b", seq=1)
    assert node.send(finding("fail"), boot="a", seq=2) == "healthy"
    assert node.send(finding("fail"), boot="a", seq=3) == "healthy"


def test_a_late_report_does_not_show_that_the_node_is_alive(node):
    node.send(finding("pass"), boot="a", seq=5)
    node.now += SILENT_AFTER
    assert node.send(finding("pass"), boot="a", seq=4) == "unknown"


def test_a_second_machine_with_the_same_name_clears_nothing(node):
    node.send(finding("fail"), boot="a", seq=1, machine_id="one")
    assert node.send(finding("pass"), boot="b", seq=1, machine_id="two") == "blocked"
    assert node.verdict.problems[1].code == "name-conflict"


def test_a_replacement_machine_takes_over_once_the_old_one_stops_reporting(node):
    node.send(finding("fail"), boot="a", seq=1, machine_id="one")
    node.now += SILENT_AFTER
    assert node.send(finding("pass"), boot="b", seq=1, machine_id="two") == "healthy"


def test_two_boots_that_report_alternately_are_two_machines(node):
    for seq in range(3):
        node.send(finding("fail"), boot="a", seq=seq)
        state = node.send(finding("pass"), boot="b", seq=seq)
    assert state == "blocked"


def test_a_node_recovers_its_name_from_a_stray_report(node):
    node.send(finding("pass"), boot="a", seq=0)
    node.send(finding("pass"), boot="stray", seq=0)
    for seq in range(1, 10):
        node.now += 60
        state = node.send(finding("pass"), boot="a", seq=seq)
    assert state == "healthy"


def test_a_counter_that_was_reset_can_raise_the_same_event_again(node):
    node.send(EVENT)
    node.evidence = force_release(node.evidence)
    node.send(EVENT | {"status": "pass", "event": None})
    assert node.send(EVENT) == "blocked"


def test_a_fault_that_comes_back_after_a_passing_test_needs_an_operator(node):
    node.send(EVENT)
    assert node.send(LOAD_TEST) == "healthy"
    node.send(EVENT | {"event": "boot-a:2"})
    assert node.send(LOAD_TEST) == "blocked"
    node.evidence = force_release(node.evidence)
    assert node.verdict.state == "healthy"


@pytest.mark.parametrize(
    ("check", "other_test", "clearing_test"),
    [
        ("kernel.nic", "bench.allreduce", "bench.rdma"),
        ("gpu.ecc", "bench.host_memory", "bench.gemm"),
        ("bench.checksum", "bench.gemm", "bench.checksum"),
    ],
)
def test_an_event_is_cleared_only_by_a_test_that_loads_its_part(
    node, check, other_test, clearing_test
):
    node.send(EVENT | {"check": check})
    assert node.send(finding("pass", other_test)) == "blocked"
    assert node.send(finding("pass", clearing_test)) == "healthy"
