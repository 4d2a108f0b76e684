"""What the agent does with reports while the server is away, and on its return."""

import errno
import os
import threading
from contextlib import closing

import httpx
import pytest

from preflight.model.api import Receipt
from preflight.model.errors import PreflightError
from preflight.model.report import AgentStatus
from preflight_agent import spool as spooling
from preflight_agent.healthcheck import BACKLOG_REPORTS, check_once
from preflight_agent.reporter import MOST_STRIKES, Backlog, Reporter
from preflight_agent.server_client import AnswerError, Client, RefusedError
from preflight_agent.spool import Spool, Worth
from tests.support.messages import mentions
from tests.support.processes import wait_for
from tests.support.reports import busbw, finding, report

AWAY = PreflightError("no answer")
JOB = {"job": "41", "event": "start", "time": "2026-01-05T10:00:00Z"}


def room_for(reports):
    return reports * spooling.BLOCK_BYTES / 2**20


class Line:
    """An agent's reporter, and a stand-in for its server. Reports are known by their `seq`."""

    name = "the server"

    def __init__(self, folder, limit_mib=1):
        self.error, self.errors, self.heard = None, {}, []
        self.spool = Spool(folder, limit_mib)
        self.backlog = Backlog(self.spool, self, interval=60)
        self.reporter = Reporter(self, self.backlog, AgentStatus)

    def send(self, sent, timeout):
        if error := self.error or self.errors.get(sent.seq):
            raise error
        self.heard.append(sent)
        state = "blocked" if sent.backlog else "healthy"
        return Receipt(state=state, admit=True, reasons=[], id=sent.id, mode="observe", retest=0)

    def ask_leave(self, sent, job, timeout):
        raise AWAY

    def miss(self, *numbers, error=AWAY, **fields):
        self.error = error
        reports = [self.reporter.send_checks(report(seq=seq, **fields))[0] for seq in numbers]
        self.error = None
        return reports

    def catch_up(self, may_go_on=lambda: True):
        self.heard = []
        self.reporter.send_checks(report(seq=1000))
        self.backlog.send(may_go_on)
        return [sent.seq for sent in self.heard if sent.backlog]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state" / "spool"


@pytest.fixture
def line(folder):
    return Line(folder)


def fail_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_after_a_restart_the_present_goes_first_and_then_the_past_in_order(line, folder):
    missed = line.miss(*range(12))
    assert {path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())} == {0o700, 0o600}
    restarted = Line(folder)
    restarted.backlog.send(lambda: True)
    assert restarted.heard == []
    restarted.catch_up()
    present, *past = restarted.heard
    assert not present.backlog
    assert past == [each.model_copy(update={"backlog": True}) for each in missed]
    assert restarted.reporter.word_within(3600).state == "healthy"
    assert list(folder.iterdir()) == []


def test_a_full_spool_drops_routine_reports_then_repeats_and_news_last(folder):
    line, down = Line(folder, room_for(5)), [finding("fail")]
    line.miss(1, 2, 3, findings=down)
    line.miss(4, measurements=[busbw(300)])
    line.miss(5, jobs=[JOB])
    line.miss(6, 7)
    line.miss(8, findings=[finding("warn", "kernel.gpu", event="reset-1")])
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 5 * spooling.BLOCK_BYTES
    assert line.catch_up() == [1, 3, 4, 5, 8]


def test_of_routine_reports_the_newest_stay(folder):
    line = Line(folder, room_for(3))
    line.miss(*range(10))
    assert line.catch_up() == [7, 8, 9]


def test_turned_off_it_writes_nothing_and_still_remembers_a_benchmark(folder):
    line = Line(folder, 0)
    line.miss(1)
    line.error = AWAY
    line.reporter.send_test(report(seq=2, measurements=[busbw(300)]))
    line.error = None
    assert not folder.parent.exists()
    assert line.catch_up() == [2]


def test_torn_and_damaged_files_are_dropped_with_a_word(line, folder, caplog):
    line.miss(1, 2, 3, 4, 5)
    torn, flipped, empty, unfinished, _ = sorted(folder.iterdir())
    torn.write_bytes(torn.read_bytes()[:-9])
    flipped.write_bytes(flipped.read_bytes()[:-1] + bytes([flipped.read_bytes()[-1] ^ 1]))
    empty.write_bytes(b"")
    unfinished.rename(f"{unfinished}.new")
    (folder / "notes.txt").write_text("an operator's")
    assert line.catch_up() == [5]
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
    assert sum(mentions(each, folder) for each in caplog.messages) == 4


def test_on_a_full_disk_a_few_reports_wait_in_memory(line, folder, monkeypatch, caplog):
    monkeypatch.setattr(spooling, "MEMORY_BYTES", 2 * spooling.BLOCK_BYTES)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_with(errno.ENOSPC))
        line.miss(1, measurements=[busbw(300)])
        line.miss(2, 3, 4)
    assert (list(folder.iterdir()), caplog.text.count("No space left")) == ([], 1)
    line.miss(5)
    assert Line(folder).catch_up() == [1, 4, 5]


def test_on_a_read_only_disk_each_report_is_sent_once(line, monkeypatch):
    line.miss(1, 2, 3)
    line.errors[2] = RefusedError("no", 422)
    for change in ("unlink", "rename"):
        monkeypatch.setattr(spooling.Path, change, fail_with(errno.EROFS))
    assert line.catch_up() == [1, 3]
    line.errors.clear()
    assert line.catch_up() == []


def test_on_a_read_only_disk_a_report_that_the_server_fails_on_holds_up_no_other(line, monkeypatch):
    line.miss(1, 2)
    line.errors[1] = AnswerError("a bug", 500)
    monkeypatch.setattr(spooling.Path, "rename", fail_with(errno.EROFS))
    assert line.catch_up() + line.catch_up() == [2]


def test_two_processes_may_share_the_folder(line, folder):
    other = Line(folder)
    line.miss(1), other.miss(2), line.miss(3)
    assert line.catch_up() == [1, 2, 3]
    line.miss(4), other.miss(5)
    overtaken = []
    assert line.catch_up(lambda: overtaken.extend(other.catch_up()) or True) == []
    assert overtaken == [4, 5]


def test_a_rejected_report_is_set_aside_and_the_rest_go_on(line, folder, caplog):
    rejected = line.miss(1, 2, 3)[1]
    line.errors[2] = RefusedError("findings: too long", 422)
    assert line.catch_up() == [1, 3]
    line.errors.clear()
    assert line.catch_up() == []
    assert [rejected.id.hex in path.name for path in folder.iterdir()] == [True]
    assert "findings: too long" in caplog.text


def test_only_a_few_rejected_reports_are_kept(line, folder):
    line.miss(*range(spooling.KEPT_REJECTED + 3), error=RefusedError("no", 400))
    assert (len(list(folder.iterdir())), line.catch_up()) == (spooling.KEPT_REJECTED, [])


@pytest.mark.parametrize(("status", "in_the_end"), [(500, [2]), (403, [2]), (503, []), (429, [])])
def test_only_a_report_that_fails_while_others_pass_is_given_up(line, folder, status, in_the_end):
    line.miss(1, 2)
    rounds = []
    for _ in range(MOST_STRIKES):
        restarted = Line(folder)
        restarted.errors[1] = AnswerError("no", status)
        rounds.append(restarted.catch_up())
    assert rounds == [[]] * (MOST_STRIKES - 1) + [in_the_end]


def test_the_backlog_starts_slowly_speeds_up_and_backs_off(line, monkeypatch):
    monkeypatch.setattr("preflight_agent.reporter.random.uniform", lambda low, high: 1)
    monkeypatch.setattr("preflight_agent.reporter.GAP_PER_ANSWER_TIME", 0)
    line.miss(*range(31))
    line.errors[30], pauses = AnswerError("busy", 503), []
    for _ in range(4):
        line.catch_up(lambda: pauses.append(line.backlog.pause()) or True)
    assert pauses[:2] == [60, 42]
    assert pauses[-4:] == pytest.approx([0.2, 60, 240, 600])
    line.errors[30] = AnswerError("busy", 503, retry_after=3000)
    line.catch_up()
    assert line.backlog.pause() > 3000


@pytest.mark.parametrize(("header", "seconds"), [("7", 7), ("9" * 400, 3600), ("Fri, 1 Jan", 0)])
def test_the_client_reads_how_long_to_wait(header, seconds):
    with closing(Client("http://127.0.0.1:1", None)) as client:
        error = client._error(httpx.Response(503, headers={"Retry-After": header}))
    assert (error.status, error.retry_after) == (503, seconds)


def test_hooks_that_get_no_leave_keep_their_fault_once_and_do_not_wait_for_the_disk(line):
    with line.spool._lock:  # as a write to a hung disk holds it
        for seq in range(20):
            with pytest.raises(PreflightError):
                line.reporter.ask_leave(report(seq=seq, findings=[finding("fail")]), "41", 1)
    wait_for(line.spool.waiting, "the hook's report")
    assert line.catch_up() == [0]


def test_the_thread_catches_up_by_itself_while_reports_go_on(line):
    line.backlog = Backlog(line.spool, line, interval=0.01)
    line.reporter, stop = Reporter(line, line.backlog, AgentStatus), threading.Event()
    thread = threading.Thread(target=line.backlog.run, args=(stop,), daemon=True)
    thread.start()
    line.miss(1, 2, 3)

    def has_caught_up():
        line.reporter.send_checks(report(seq=1000))
        return not line.spool.waiting()

    wait_for(has_caught_up, "the backlog")
    stop.set()
    thread.join(30)
    assert [sent.seq for sent in line.heard if sent.backlog] == [1, 2, 3]


@pytest.mark.slow
def test_a_real_server_gets_each_report_and_job_once_from_health_checks(rig, monkeypatch):
    def answer_is_lost(sent, timeout):
        send(sent, timeout)
        raise AWAY

    agent = rig.with_server().agent
    send, spool = agent._decider.send, agent.backlog._spool
    rig.prolog()
    with monkeypatch.context() as patch:
        patch.setattr(agent._decider, "send", answer_is_lost)
        rig.look(2)
    assert [len(spool.read(entry).jobs or ()) for entry in spool.waiting()] == [1, 0]
    for _ in range(BACKLOG_REPORTS):
        spool.put(report(), Worth.ROUTINE)
    monkeypatch.setattr("preflight_agent.healthcheck.BACKLOG_SECONDS", 30)
    assert (check_once(agent).state, len(spool.waiting())) == ("healthy", 2)
    assert len(rig.server.get("jobs")["jobs"]) == 1
