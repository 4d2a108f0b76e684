"""How the prolog and the epilog act on the agent's reply, whatever else is broken."""

import os
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from preflight.policy import drain_state
from preflight.scheduler.slurm import node as slurm_node
from preflight.scheduler.slurm.node import parse_nodes
from preflight_agent.hook_handler import HookReply
from preflight_agent.hook_listener import serve_hooks
from preflight_agent.hooks import drain
from preflight_agent.hooks.client import ask_agent
from preflight_agent.loop.jobs import Job
from tests.support.hooks import Hook, assert_admitted
from tests.support.messages import mentions
from tests.support.network import require_namespaces
from tests.support.processes import require
from tests.support.site import write_script

FAULT = "pf:rdma.link ionic_3: port 1 is DOWN, expected ACTIVE"
HOLD = "pf:held booting: no first pass yet"
NOBODY = 65534


@pytest.fixture
def hook(tmp_path):
    return Hook(tmp_path / "hook")


@pytest.fixture
def gate(hook, monkeypatch):
    """Serve the agent's real socket, with a fake handler that records and refuses each job."""

    class Gate:
        def __init__(self):
            self.asked, self.announced = [], queue.SimpleQueue()
            self.announce = self.announced.put

        def before_job(self, job):
            self.asked.append(("before", job))
            return HookReply("refuse", FAULT)

        def after_job(self, job, keepalive):
            keepalive()
            self.asked.append(("after", job))
            return HookReply("refuse", HOLD)

    fake_gate = Gate()
    monkeypatch.setattr("preflight_agent.hook_listener.Gate", lambda agent: fake_gate)
    with serve_hooks(hook.state_dir, None):
        yield fake_gate


def drain_for(reason):
    return f"update NodeName=n001 State=DRAIN Reason={reason}"


def test_both_hooks_pass_on_the_job_and_drain_but_only_the_prolog_fails(hook, gate):
    job = {"SLURM_JOB_GPUS": "0,1", "SLURM_JOB_USER": "zoë", "SLURM_JOB_NAME": "a b"}
    assert hook.run(**job).returncode == 1
    assert hook.run(hook.epilog, **job).returncode == 0
    expected = Job("41", "0,1", "zoë", "a b", "")
    assert gate.asked == [("before", expected), ("after", expected)]
    assert (gate.announced.get(timeout=30), gate.announced.empty()) == ("41", True)
    assert hook.updates() == [drain_for(FAULT), drain_for(HOLD)]


def test_only_a_refused_jobs_user_is_told(hook):
    def messages():
        return [call for call in hook.scontrol_calls.read_text().splitlines() if "notify" in call]

    with hook.agent_replying(f"refuse {HOLD}\n"):
        assert_admitted(hook.run(hook.epilog))
        hook.show_node("MIXED", on_update="exit 1")
        assert_admitted(hook.run())
        assert messages() == []
    with hook.agent_replying(f"refuse {FAULT}\n"):
        assert hook.run().returncode == 1
    (message,) = messages()
    assert mentions(message, "notify 41", FAULT[3:], "--exclude=n001")


@pytest.mark.slow
def test_a_message_that_hangs_does_not_undo_the_refusal(hook):
    shown = r"printf 'NodeName=n001\n State=MIXED\n'"
    write_script(hook.scontrol, f'[ "$1" = notify ] && exec /bin/sleep 9; {shown}')
    with hook.agent_replying(f"refuse {FAULT}\n"):
        assert hook.run().returncode == 1


def test_a_users_text_is_only_data(hook, gate, tmp_path):
    text = f"$(touch {tmp_path}/ran) %s%n \"'\n=0\nadmit\x1b[2J".encode() + b"\xff"
    done = hook.run(SLURM_JOB_ID=b"4\n=0", SLURM_JOB_NAME=text, SLURM_JOB_COMMENT=b"\xf0" * 120_000)
    ((_, job),) = gate.asked
    assert job.id == ""
    assert job.name == f"$(touch {tmp_path}/ran) %s%n \"' =0 admit [2J\ufffd"
    assert len(job.comment) == 256
    (line,) = done.stderr.splitlines()
    assert (done.returncode, mentions(line, "job ?", "refused", FAULT[3:])) == (1, True)
    assert hook.updates() == [drain_for(FAULT)]
    assert not (tmp_path / "ran").exists()


def test_a_bug_in_the_handler_admits(hook, gate):
    gate.before_job = lambda job: 1 / 0
    assert_admitted(hook.run(), "ZeroDivisionError")


@pytest.mark.parametrize("answer", ["", "refuse", "refuse for no reason\n", "refuse pf:cu", "?\n"])
def test_an_answer_that_is_cut_short_or_makes_no_sense_admits(hook, answer):
    with hook.agent_replying(answer):
        assert_admitted(hook.run(), "unchecked")


def test_a_reason_reaches_slurm_as_one_short_line(hook):
    with hook.agent_replying(f'refuse pf:"é"\r\t{"x" * 500}\n'):
        assert hook.run().returncode == 1
    assert hook.updates() == [drain_for(f"pf:'é'  {'x' * 192}")]
    assert drain.MAX_REASON == drain_state.MAX_REASON
    assert (slurm_node.REASON_PREFIX, slurm_node.TEMPORARY_PREFIX) == (
        drain_state.REASON_PREFIX,
        drain_state.TEMPORARY_PREFIX,
    )


@pytest.mark.parametrize(
    ("state", "before", "records", "refuses"),
    [
        ("ALLOCATED", "", {FAULT, HOLD}, {FAULT, HOLD}),
        ("IDLE", "fan swap, since resumed", {FAULT, HOLD}, {FAULT, HOLD}),
        ("IDLE+POWERED_DOWN", "", {FAULT, HOLD}, {FAULT, HOLD}),
        ("MIXED+DYNAMIC_FUTURE", "", {FAULT, HOLD}, {FAULT, HOLD}),
        ("DOWN+DRAIN", "pf:gpu.ecc : Not responding", set(), {FAULT, HOLD}),
        ("MIXED+DRAIN", "pf:held after a job: reset", {FAULT, HOLD}, {FAULT, HOLD}),
        ("MIXED+DRAIN", "pf:gpu.ecc", {FAULT}, {FAULT, HOLD}),
        ("MIXED+DRAIN", FAULT, set(), {FAULT, HOLD}),
        ("MIXED+DRAIN", "fan swap; not pf:", set(), {FAULT, HOLD}),
        ("MIXED+DRAIN", "", set(), {FAULT, HOLD}),
        ("MIXED+DRAIN+REBOOT_REQUESTED", "pf:gpu.ecc", set(), {FAULT, HOLD}),
        ("MIXED+REBOOT_REQUESTED", "", set(), {FAULT}),
        ("MIXED@", "", set(), {FAULT}),
        ("MIXED+FAIL", "worn out", set(), {FAULT}),
        ("DOWN", "", set(), {FAULT}),
        ("MIXED+POWER_DOWN", "", set(), {FAULT}),
        ("MIXED+INVALID_REG", "", set(), {FAULT}),
        ("MIXED+DRAIN+INVALID_REG", "pf:gpu.ecc", set(), {FAULT, HOLD}),
    ],
)
def test_only_our_own_reason_is_replaced(hook, state, before, records, refuses):
    shown = hook.show_node(state, before)
    for reason in (FAULT, HOLD):
        with hook.agent_replying(f"refuse {reason}\n"):
            assert hook.run().returncode == (reason in refuses)
    assert set(hook.updates()) == set(map(drain_for, records))
    assert not (records and parse_nodes(shown)["n001"].is_someone_elses)  # as the server sees it


@pytest.mark.parametrize("failure", ["missing", "fails", "says nothing", "cannot update", "ALL"])
def test_with_no_reason_recorded_a_fault_is_refused_but_a_hold_is_not(hook, failure):
    changes = {
        "missing": {"PREFLIGHT_SCONTROL": hook.folder / "removed"},
        "ALL": {"SLURMD_NODENAME": "ALL"},
    }.get(failure, {})
    hook.show_node("MIXED", on_update="exit 1")
    if script := {"fails": "exit 1", "says nothing": ":"}.get(failure):
        write_script(hook.scontrol, script)
    with hook.agent_replying(f"refuse {FAULT}\n"):
        done = hook.run(**changes)
        assert_admitted(hook.run(hook.epilog, **changes), FAULT[3:], "not drained")
    assert done.returncode == 1
    assert mentions(done.stderr, FAULT[3:], "undrain")
    with hook.agent_replying(f"refuse {HOLD}\n"):
        assert_admitted(hook.run(**changes), HOLD[3:], "admitted")


@pytest.mark.parametrize("name", ["all", "n[001-064]", "n001,n002", "-a", "n001\n", ""])
def test_scontrol_is_not_called_unless_one_node_is_named(hook, name):
    with hook.agent_replying(f"refuse {FAULT}\n"):
        assert hook.run(SLURMD_NODENAME=name).returncode == 1
    assert hook.scontrol_calls.read_text() == ""


def test_scontrol_is_named_only_by_a_file_that_others_cannot_change(hook, tmp_path):
    other = write_script(tmp_path / "other", "echo the other one ran >&2; exit 1")
    for text, mode, runs in [
        (f'scontrol = "{other}"', 0o644, True),
        (f'scontrol = "{other}"', 0o666, False),
        (f'[scripts]\nscontrol = "{other}"', 0o644, False),
    ]:
        hook.config.write_text(text)
        hook.config.chmod(mode)
        with hook.agent_replying(f"refuse {FAULT}\n"):
            assert ("the other one ran" in hook.run().stderr) == runs


def test_a_broken_config_does_not_stop_the_hook(hook):
    hook.config.write_bytes(b'\xff\0 = = "\nstate_dir = \n[[[' * 100_000)
    with hook.agent_replying(f"refuse {FAULT}\n"):
        assert hook.run().returncode == 1
        assert hook.run(PREFLIGHT_CONFIG=hook.folder).returncode == 1


@pytest.mark.parametrize("folder", ["state", "etc"])
def test_the_kill_switch_admits_without_asking(hook, folder):
    with hook.agent_replying(f"refuse {FAULT}\n") as asked:
        (hook.folder / folder / "off").touch()
        for each in (hook.prolog, hook.epilog):
            assert_admitted(hook.run(each), f"{hook.folder / folder}/off")
    assert asked == []


@pytest.mark.parametrize("streams", [">&- 2>&- <&-", "2>&-", ">&-", ">/dev/full 2>&1"])
def test_closed_or_full_output_changes_nothing(hook, streams):
    for answer, code in ((f"refuse {FAULT}\n", 1), ("admit with a remark\n", 0)):
        with hook.agent_replying(answer):
            assert hook.run("/bin/sh", "-c", f'exec "$0" {streams}', hook.prolog).returncode == code
    assert len(hook.syslog.read_text().splitlines()) == 2


def test_it_writes_to_no_disk(hook):
    """In a mount namespace where nothing can be written, as when every disk is full."""
    require_namespaces("--mount")
    write_script(hook.scontrol, r"printf 'NodeName=n001\n State=MIXED\n'")
    script = """
        for place in /tmp /var/tmp /dev/shm "$1"; do
            mount --rbind "$place" "$place" && mount -o remount,bind,ro "$place" || exit 9
        done
        PATH=$1/bin exec "$0"
    """
    with hook.agent_replying(f"refuse {FAULT}\n"):
        command = ("unshare", "--mount", "sh", "-c", script, hook.prolog, hook.folder)
        done = hook.run(*command, PATH=os.defpath)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, mentions(line, "job 41", "refused", FAULT[3:])) == (1, True)


def as_nobody(state_dir, source):
    """The folder is entered first, since other users cannot reach a test's own."""
    start = f"import os, socket; os.setuid({NOBODY}); s = socket.socket(socket.AF_UNIX)\n"
    command = [sys.executable, "-c", start + source]
    return subprocess.Popen(command, cwd=state_dir, stdout=subprocess.PIPE, text=True)


def test_another_users_socket_gets_no_request_and_is_not_trusted(hook):
    require(root=True)
    hook.state_dir.mkdir()
    hook.state_dir.chmod(0o777)
    source = (
        "s.settimeout(20); s.bind('agent.sock'); s.listen(); print(flush=True); c = s.accept()[0]\n"
        "print(data := c.recv(99)); data and c.send(b'refuse pf:no\\n')"
    )
    with as_nobody(hook.state_dir, source) as other:
        other.stdout.readline()
        assert_admitted(hook.run(), f"user {NOBODY}")
        assert other.stdout.read() == "b''\n"


def test_the_agent_answers_no_other_user_whatever_the_sockets_mode(hook, gate, caplog):
    require(root=True)
    path = hook.state_dir / "agent.sock"
    assert path.stat().st_mode & 0o777 == 0o600
    for each in (path, hook.state_dir):
        each.chmod(0o777)
    with as_nobody(hook.state_dir, "s.connect('agent.sock'); print(s.recv(99))") as other:
        assert other.stdout.read() == "b''\n"
    assert any(mentions(each, NOBODY, "socket") for each in caplog.messages)
    assert ask_agent(str(hook.state_dir), "ping\n", 10) == "pong"


def keepalives_for(seconds, then=b""):
    def answer(file):
        for _ in range(int(seconds * 2)):
            file.write(b"\n")
            time.sleep(0.5)
        file.write(then) if then else time.sleep(5)

    return answer


def timed(hook, *command, answer=f"refuse {FAULT}\n"):
    with hook.agent_replying(answer):
        began = time.monotonic()
        done = hook.run(*command)
        return done.returncode, done.stderr, time.monotonic() - began


def scontrol_hangs(hook):
    write_script(hook.scontrol, "exec sleep 30")
    return timed(hook), 1, "answer", 5


def the_answer_is_late_and_everything_else_hangs(hook):
    for program in (hook.scontrol, hook.folder / "bin/logger"):
        write_script(program, "exec sleep 30")
    return timed(hook, answer=keepalives_for(2.5, f"refuse {FAULT}\n".encode())), 1, "refused", 5


def the_agent_never_finishes(hook):
    return timed(hook, answer=keepalives_for(6)), 0, "timed out", 5


def a_file_never_opens(hook):
    hook.config.unlink()
    os.mkfifo(hook.config)
    return timed(hook), 0, "137", 5


def the_client_outlives_its_killing(hook):
    """As one does that sleeps on a dead mount: it still holds all that it was given."""
    hook.client.write_text("import os, time\nos.fork() or os.setsid()\ntime.sleep(7)")
    return timed(hook), 0, "137", 5


def nobody_reads_its_output(hook):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, b"x" * 4096)
    command = ("/bin/sh", "-c", f'exec "$0" >/proc/{os.getpid()}/fd/{writer} 2>&1', hook.prolog)
    result = timed(hook, *command)
    os.close(reader)
    os.close(writer)
    return result, 1, "", 5


def the_epilog_waits_while_the_agent_works(hook):
    answer = keepalives_for(6, f"refuse {HOLD}\n".encode())
    return timed(hook, hook.epilog, answer=answer), 0, HOLD[3:], 20


def the_epilog_hears_nothing_more(hook):
    return timed(hook, hook.epilog, answer=keepalives_for(1)), 0, "timed out", 5


def the_epilog_hears_no_end(hook):
    return timed(hook, hook.epilog, answer=keepalives_for(30)), 0, "timed out", 20


def the_epilogs_client_hangs(hook):
    hook.client.write_text("import time; time.sleep(30)")
    return timed(hook, hook.epilog), 0, "137", 20


@pytest.mark.slow
@pytest.mark.alone
def test_every_wait_has_its_deadline(tmp_path):
    """The cases run in parallel, since they only wait."""
    cases = [
        the_epilogs_client_hangs,
        the_epilog_hears_no_end,
        the_epilog_hears_nothing_more,
        the_epilog_waits_while_the_agent_works,
        scontrol_hangs,
        the_answer_is_late_and_everything_else_hangs,
        the_agent_never_finishes,
        a_file_never_opens,
        the_client_outlives_its_killing,
        nobody_reads_its_output,
    ]
    running = {}
    with ThreadPoolExecutor(len(cases)) as pool:
        for case in cases:
            running[case.__name__] = pool.submit(case, Hook(tmp_path / case.__name__))
            time.sleep(0.2)  # a script cannot be run while a forked child has it open for writing
    for name, future in running.items():
        (code, said, seconds), expected, expected_text, limit = future.result()
        assert (code, expected_text in said, seconds < limit) == (expected, True, True), (
            name,
            said,
        )
