"""What the agent does with reports while the server is down, and once it is back."""

import errno
import os
import threading
from contextlib import closing

import httpx
import pytest

from preflight.model.api import Receipt
from preflight.model.errors import PreflightError
from preflight.model.report import AgentStatus
from preflight_agent.reporting import spool as spooling
from preflight_agent.reporting.client import Client, RejectedError, ResponseError
from preflight_agent.reporting.reporter import MAX_ATTEMPTS, Backlog, Reporter
from preflight_agent.reporting.spool import Priority, Spool
from preflight_cli.commands.healthcheck import BACKLOG_REPORTS, check_once
from tests.support.messages import mentions
from tests.support.processes import wait_for
from tests.support.reports import busbw, finding, report

NO_ANSWER = PreflightError("no answer")
JOB = {"job": "41", "event": "start", "time": "2026-01-05T10:00:00Z"}


def room_for(reports):
    return reports * spooling.BLOCK_BYTES / 2**20


class Sender:
    """An agent's reporter and spool, and a fake server. Reports are identified by `seq`."""

    name = "the server"

    def __init__(self, folder, limit_mib=1):
        self.error, self.errors, self.received = None, {}, []
        self.spool = Spool(folder, limit_mib)
        self.backlog = Backlog(self.spool, self, interval=60)
        self.reporter = Reporter(self, self.backlog, AgentStatus)

    def send(self, sent, timeout):
        if error := self.error or self.errors.get(sent.seq):
            raise error
        self.received.append(sent)
        state = "blocked" if sent.backlog else "healthy"
        return Receipt(state=state, admit=True, reasons=[], id=sent.id, mode="observe", retest=0)

    def request_drain(self, sent, job, timeout):
        raise NO_ANSWER

    def fail_to_send(self, *numbers, error=NO_ANSWER, **fields):
        self.error = error
        reports = [self.reporter.send_checks(report(seq=seq, **fields))[0] for seq in numbers]
        self.error = None
        return reports

    def catch_up(self, should_continue=lambda: True):
        self.received = []
        self.reporter.send_checks(report(seq=1000))
        self.backlog.send(should_continue)
        return [sent.seq for sent in self.received if sent.backlog]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state" / "spool"


@pytest.fixture
def sender(folder):
    return Sender(folder)


def fail_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_after_a_restart_a_new_report_precedes_the_backlog_in_order(sender, folder):
    missed = sender.fail_to_send(*range(12))
    assert {path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())} == {0o700, 0o600}
    restarted = Sender(folder)
    restarted.backlog.send(lambda: True)
    assert restarted.received == []
    restarted.catch_up()
    present, *past = restarted.received
    assert not present.backlog
    assert past == [each.model_copy(update={"backlog": True}) for each in missed]
    assert restarted.reporter.latest_receipt(3600).state == "healthy"
    assert list(folder.iterdir()) == []


def test_a_full_spool_drops_routine_reports_then_repeats_and_news_last(folder):
    sender, down = Sender(folder, room_for(5)), [finding("fail")]
    sender.fail_to_send(1, 2, 3, findings=down)
    sender.fail_to_send(4, measurements=[busbw(300)])
    sender.fail_to_send(5, jobs=[JOB])
    sender.fail_to_send(6, 7)
    sender.fail_to_send(8, findings=[finding("warn", "kernel.gpu", event="reset-1")])
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 5 * spooling.BLOCK_BYTES
    assert sender.catch_up() == [1, 3, 4, 5, 8]


def test_of_routine_reports_the_newest_stay(folder):
    sender = Sender(folder, room_for(3))
    sender.fail_to_send(*range(10))
    assert sender.catch_up() == [7, 8, 9]


def test_turned_off_it_writes_nothing_and_still_remembers_a_benchmark(folder):
    sender = Sender(folder, 0)
    sender.fail_to_send(1)
    sender.error = NO_ANSWER
    sender.reporter.send_test(report(seq=2, measurements=[busbw(300)]))
    sender.error = None
    assert not folder.parent.exists()
    assert sender.catch_up() == [2]


def test_damaged_files_are_dropped_with_a_warning(sender, folder, caplog):
    sender.fail_to_send(1, 2, 3, 4, 5)
    torn, flipped, empty, unfinished, _ = sorted(folder.iterdir())
    torn.write_bytes(torn.read_bytes()[:-9])
    flipped.write_bytes(flipped.read_bytes()[:-1] + bytes([flipped.read_bytes()[-1] ^ 1]))
    empty.write_bytes(b"")
    unfinished.rename(f"{unfinished}.new")
    (folder / "notes.txt").write_text("an operator's")
    assert sender.catch_up() == [5]
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
    assert sum(mentions(each, folder) for each in caplog.messages) == 4


def test_on_a_full_disk_a_few_reports_wait_in_memory(sender, folder, monkeypatch, caplog):
    monkeypatch.setattr(spooling, "MAX_MEMORY_BYTES", 2 * spooling.BLOCK_BYTES)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_with(errno.ENOSPC))
        sender.fail_to_send(1, measurements=[busbw(300)])
        sender.fail_to_send(2, 3, 4)
    assert (list(folder.iterdir()), caplog.text.count("No space left")) == ([], 1)
    sender.fail_to_send(5)
    assert Sender(folder).catch_up() == [1, 4, 5]


def test_on_a_read_only_disk_each_report_is_sent_once(sender, monkeypatch):
    sender.fail_to_send(1, 2, 3)
    sender.errors[2] = RejectedError("no", 422)
    for change in ("unlink", "rename"):
        monkeypatch.setattr(spooling.Path, change, fail_with(errno.EROFS))
    assert sender.catch_up() == [1, 3]
    sender.errors.clear()
    assert sender.catch_up() == []


def test_on_a_read_only_disk_a_report_that_the_server_fails_on_holds_up_no_other(
    sender, monkeypatch
):
    sender.fail_to_send(1, 2)
    sender.errors[1] = ResponseError("a bug", 500)
    monkeypatch.setattr(spooling.Path, "rename", fail_with(errno.EROFS))
    assert sender.catch_up() + sender.catch_up() == [2]


def test_two_processes_may_share_the_folder(sender, folder):
    other = Sender(folder)
    sender.fail_to_send(1), other.fail_to_send(2), sender.fail_to_send(3)
    assert sender.catch_up() == [1, 2, 3]
    sender.fail_to_send(4), other.fail_to_send(5)
    overtaken = []
    assert sender.catch_up(lambda: overtaken.extend(other.catch_up()) or True) == []
    assert overtaken == [4, 5]


def test_a_rejected_report_is_set_aside_and_the_rest_go_on(sender, folder, caplog):
    rejected = sender.fail_to_send(1, 2, 3)[1]
    sender.errors[2] = RejectedError("findings: too long", 422)
    assert sender.catch_up() == [1, 3]
    sender.errors.clear()
    assert sender.catch_up() == []
    assert [rejected.id.hex in path.name for path in folder.iterdir()] == [True]
    assert "findings: too long" in caplog.text


def test_only_a_few_rejected_reports_are_kept(sender, folder):
    sender.fail_to_send(*range(spooling.MAX_REJECTED + 3), error=RejectedError("no", 400))
    assert (len(list(folder.iterdir())), sender.catch_up()) == (spooling.MAX_REJECTED, [])


@pytest.mark.parametrize(("status", "in_the_end"), [(500, [2]), (403, [2]), (503, []), (429, [])])
def test_only_a_report_that_fails_while_others_pass_is_given_up(sender, folder, status, in_the_end):
    sender.fail_to_send(1, 2)
    rounds = []
    for _ in range(MAX_ATTEMPTS):
        restarted = Sender(folder)
        restarted.errors[1] = ResponseError("no", status)
        rounds.append(restarted.catch_up())
    assert rounds == [[]] * (MAX_ATTEMPTS - 1) + [in_the_end]


def test_the_backlog_starts_slowly_speeds_up_and_backs_off(sender, monkeypatch):
    monkeypatch.setattr("preflight_agent.reporting.reporter.random.uniform", lambda low, high: 1)
    monkeypatch.setattr("preflight_agent.reporting.reporter.MIN_GAP_RESPONSE_TIMES", 0)
    sender.fail_to_send(*range(31))
    sender.errors[30], delays = ResponseError("busy", 503), []
    for _ in range(4):
        sender.catch_up(lambda: delays.append(sender.backlog.next_delay()) or True)
    assert delays[:2] == [60, 42]
    assert delays[-4:] == pytest.approx([0.2, 60, 240, 600])
    sender.errors[30] = ResponseError("busy", 503, retry_after=3000)
    sender.catch_up()
    assert sender.backlog.next_delay() > 3000


@pytest.mark.parametrize(("header", "seconds"), [("7", 7), ("9" * 400, 3600), ("Fri, 1 Jan", 0)])
def test_the_client_reads_how_long_to_wait(header, seconds):
    with closing(Client("http://127.0.0.1:1", None)) as client:
        error = client._response_error(httpx.Response(503, headers={"Retry-After": header}))
    assert (error.status, error.retry_after) == (503, seconds)


def test_failed_drain_requests_are_spooled_once_without_waiting_for_the_disk(sender):
    with sender.spool._lock:  # as a write to a hung disk holds it
        for seq in range(20):
            with pytest.raises(PreflightError):
                sender.reporter.request_drain(report(seq=seq, findings=[finding("fail")]), "41", 1)
    wait_for(sender.spool.waiting, "the hook's report")
    assert sender.catch_up() == [0]


def test_the_thread_catches_up_by_itself_while_reports_go_on(sender):
    sender.backlog = Backlog(sender.spool, sender, interval=0.01)
    sender.reporter, stop = Reporter(sender, sender.backlog, AgentStatus), threading.Event()
    thread = threading.Thread(target=sender.backlog.run, args=(stop,), daemon=True)
    thread.start()
    sender.fail_to_send(1, 2, 3)

    def has_caught_up():
        sender.reporter.send_checks(report(seq=1000))
        return not sender.spool.waiting()

    wait_for(has_caught_up, "the backlog")
    stop.set()
    thread.join(30)
    assert [sent.seq for sent in sender.received if sent.backlog] == [1, 2, 3]


@pytest.mark.slow
def test_a_real_server_gets_each_report_and_job_once_from_health_checks(rig, monkeypatch):
    def answer_is_lost(sent, timeout):
        send(sent, timeout)
        raise NO_ANSWER

    agent = rig.with_server().agent
    send, spool = agent._backend.send, agent.backlog._spool
    rig.prolog()
    with monkeypatch.context() as patch:
        patch.setattr(agent._backend, "send", answer_is_lost)
        rig.check(2)
    assert [len(spool.read(entry).jobs or ()) for entry in spool.waiting()] == [1, 0]
    for _ in range(BACKLOG_REPORTS):
        spool.put(report(), Priority.ROUTINE)
    monkeypatch.setattr("preflight_cli.commands.healthcheck.BACKLOG_SECONDS", 30)
    assert (check_once(agent).state, len(spool.waiting())) == ("healthy", 2)
    assert len(rig.server.get("jobs")["jobs"]) == 1
