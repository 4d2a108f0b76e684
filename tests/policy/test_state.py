import pytest

from preflight.model.settings import Settings
from preflight.policy.drain_state import DrainState
from preflight.policy.evidence import Evidence, absorb, force_release
from preflight.policy.problems import assess
from preflight.policy.verdict import verdict_of
from tests.support.messages import mentions
from tests.support.reports import busbw, finding, report

SILENT_AFTER = 300
EVENT = finding("fail", "gpu.ecc", "0000:05:00.0", event="boot-a:1")
LOAD_TEST = finding("pass", "bench.allreduce", "node")


class Story:
    """One node's reports, a second apart."""

    def __init__(self):
        self.evidence, self.now = Evidence(), 0

    def tell(self, *findings, boot=None, seq=None, **fields):
        self.now += 1
        told = report(findings=findings, boot_id=boot, seq=seq, **fields)
        self.evidence, _ = absorb(self.evidence, told, self.now, SILENT_AFTER)
        return self.condition.state

    @property
    def condition(self):
        settings = Settings(silent_after=SILENT_AFTER)
        assessment = assess(self.evidence, [], None, self.now, settings)
        verdict = verdict_of(assessment, DrainState(), self.now, settings)
        return verdict.at(self.now, self.evidence.heard_at, SILENT_AFTER)


@pytest.fixture
def story():
    return Story()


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
def test_one_finding(story, status, state):
    assert story.tell(finding(status)) == state


def test_no_evidence_is_not_health(story):
    assert story.condition.state == "unknown"
    assert story.tell(verdict="pass") == "unknown"


@pytest.mark.parametrize(("status", "state"), [("pass", "unknown"), ("fail", "blocked")])
def test_silence_ends_health_but_not_a_block(story, status, state):
    story.tell(finding(status))
    story.now += SILENT_AFTER + 1
    assert story.condition.state == state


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
def test_only_seeing_the_part_work_clears_a_failure(story, later):
    story.tell(finding("fail"))
    assert story.tell(*later, measurements=[busbw(300)]) == "blocked"
    assert story.tell(finding("pass")) == "healthy"


def test_a_doubt_goes_when_its_check_is_next_reported(story):
    story.tell(finding("unknown", component="node"))
    assert story.tell(finding("pass", check="host.memory")) == "degraded"
    assert story.tell(finding("pass")) == "healthy"


@pytest.mark.parametrize("event", [EVENT, finding("fail", "kernel.gpu", "node")])
def test_an_event_outlasts_good_checks_and_reboots(story, event):
    story.tell(event, boot="a", seq=1)
    assert story.tell(event | {"status": "pass", "event": None}, boot="b", seq=1) == "blocked"
    assert story.tell(LOAD_TEST | {"status": "unknown"}, boot="b", seq=2) == "blocked"
    assert story.tell(LOAD_TEST, boot="b", seq=3) == "healthy"


def test_a_load_test_does_not_clear_an_event_from_while_it_ran(story):
    story.tell(EVENT, boot="a", seq=20)
    assert story.tell(LOAD_TEST, boot="a", seq=10) == "blocked"


def test_a_released_event_may_be_retold_but_a_new_one_latches(story):
    story.tell(EVENT, finding("pass"))
    story.evidence = force_release(story.evidence)
    assert story.tell(EVENT, finding("pass")) == "healthy"
    assert story.tell(EVENT | {"event": "boot-a:2"}) == "blocked"


def test_a_fault_that_persists_blocks_again_after_release(story):
    story.tell(finding("fail"))
    story.evidence = force_release(story.evidence)
    assert story.condition.state == "unknown"
    assert story.tell(finding("fail")) == "blocked"


def test_order_comes_from_seq_and_not_from_the_clock(story):
    story.tell(finding("fail"), boot="a", seq=5, time="2001-01-01T00:00:00Z")
    assert story.tell(finding("pass"), boot="a", seq=4, time="2099-01-01T00:00:00Z") == "blocked"


def test_an_overtaken_report_still_counts_for_what_it_alone_covers(story):
    story.tell(LOAD_TEST, boot="a", seq=5)
    assert story.tell(finding("fail"), boot="a", seq=4) == "blocked"


def test_a_late_report_from_before_a_reboot_changes_nothing(story):
    story.tell(finding("pass"), boot="a", seq=1)
    story.tell(finding("pass"), boot="b", seq=1)
    assert story.tell(finding("fail"), boot="a", seq=2) == "healthy"
    assert story.tell(finding("fail"), boot="a", seq=3) == "healthy"


def test_a_late_report_does_not_make_a_dead_node_fresh(story):
    story.tell(finding("pass"), boot="a", seq=5)
    story.now += SILENT_AFTER
    assert story.tell(finding("pass"), boot="a", seq=4) == "unknown"


def test_a_second_machine_with_the_same_name_clears_nothing(story):
    story.tell(finding("fail"), boot="a", seq=1, machine_id="one")
    assert story.tell(finding("pass"), boot="b", seq=1, machine_id="two") == "blocked"
    assert mentions(story.condition.reasons[1], "machines", "name")


def test_a_replacement_machine_takes_over_once_the_old_one_is_silent(story):
    story.tell(finding("fail"), boot="a", seq=1, machine_id="one")
    story.now += SILENT_AFTER
    assert story.tell(finding("pass"), boot="b", seq=1, machine_id="two") == "healthy"


def test_two_boots_that_take_turns_are_two_machines(story):
    for seq in range(3):
        story.tell(finding("fail"), boot="a", seq=seq)
        state = story.tell(finding("pass"), boot="b", seq=seq)
    assert state == "blocked"


def test_a_node_recovers_its_name_from_a_stray_report(story):
    story.tell(finding("pass"), boot="a", seq=0)
    story.tell(finding("pass"), boot="stray", seq=0)
    for seq in range(1, 10):
        story.now += 60
        state = story.tell(finding("pass"), boot="a", seq=seq)
    assert state == "healthy"


def test_a_counter_that_was_reset_can_raise_the_same_event_again(story):
    story.tell(EVENT)
    story.evidence = force_release(story.evidence)
    story.tell(EVENT | {"status": "pass", "event": None})
    assert story.tell(EVENT) == "blocked"


def test_a_fault_that_comes_back_after_a_passing_test_needs_an_operator(story):
    story.tell(EVENT)
    assert story.tell(LOAD_TEST) == "healthy"
    story.tell(EVENT | {"event": "boot-a:2"})
    assert story.tell(LOAD_TEST) == "blocked"
    story.evidence = force_release(story.evidence)
    assert story.condition.state == "healthy"


@pytest.mark.parametrize(
    ("check", "no_answer", "answer"),
    [
        ("kernel.nic", "bench.allreduce", "bench.rdma"),
        ("gpu.ecc", "bench.host_memory", "bench.gemm"),
        ("bench.checksum", "bench.gemm", "bench.checksum"),
    ],
)
def test_a_test_answers_only_for_what_it_exercises(story, check, no_answer, answer):
    story.tell(EVENT | {"check": check})
    assert story.tell(finding("pass", no_answer)) == "blocked"
    assert story.tell(finding("pass", answer)) == "healthy"
