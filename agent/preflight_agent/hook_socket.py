"""The Unix socket on which the agent answers Slurm hooks. Only its own user can connect.

A hook sends one line: `prolog` or `epilog`, then the job's fields in hexadecimal. It gets one back:
`admit` or `refuse`, a space, and a reason if there is anything to say. Blank lines before that say
that the agent is still at work. `yield` stops a running benchmark, and `ping` is answered `pong`.
`who` is answered with an `Introduction`.
"""

import fcntl
import logging
import os
import re
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from preflight.machine.private_files import make_private_folder, open_private
from preflight.model.errors import PreflightError
from preflight.model.report import MAX_TEXT, clip
from preflight.policy.drain_state import OURS
from preflight_agent.agent import STOP_SECONDS, Agent
from preflight_agent.gate import Gate
from preflight_agent.healthcheck import agent_listens
from preflight_agent.hooks.client import FIELD_BYTES, JOB_FIELDS, SOCKET_NAME, peer_of
from preflight_agent.introduction import Introduction
from preflight_agent.jobs import Job, Ruling

MAX_REQUEST_BYTES = 64 + len(JOB_FIELDS) * 2 * FIELD_BYTES

log = logging.getLogger(__name__)


@contextmanager
def answering_hooks(state_dir: Path, agent: Agent) -> Iterator[None]:
    gate = Gate(agent)

    class Handler(socketserver.StreamRequestHandler):
        timeout = 2

        def handle(self) -> None:
            # The socket's mode says the same, until somebody changes it.
            if (user := peer_of(self.connection)) != os.geteuid():
                log.warning("user %d may not use the hooks' socket", user)
                return
            line = b""
            with suppress(OSError):
                line = self.rfile.readline(MAX_REQUEST_BYTES)
            if line == b"ping\n":
                self.say("pong")
            elif line == b"who\n":
                self.say(Introduction.of(agent).model_dump_json())
            elif line == b"yield\n":
                agent.make_way(STOP_SECONDS)
                self.say("done")
            elif request := re.fullmatch(rb"(prolog|epilog)([ 0-9a-f]*)\n", line):
                self.rule(request[1].decode(), request[2].decode())

        def rule(self, hook: str, fields: str) -> None:
            job = Job()
            try:
                job = _job_from(fields)
                is_before = hook == "prolog"
                ruling = gate.before_job(job) if is_before else gate.after_job(job, self.say)
            except Exception as error:
                log.exception("the %s failed", hook)
                ruling = Ruling("admit", f"unchecked, because of a bug in preflight: {error!r}")
            reason = clip(ruling.reason, MAX_TEXT)
            # The answer first, since whatever reads our log may be stuck.
            self.say(f"{ruling.action} {reason}")
            if ruling.action == "refuse":
                outcome = "refused" if hook == "prolog" else "ended; draining"
                log.warning("job %s: %s for %s", job.id, outcome, reason.removeprefix(OURS))
            elif reason:
                log.warning("job %s: %s", job.id, reason)

        def say(self, line: str = "") -> None:
            with suppress(OSError):  # the hook has given up, which must not stop the gate's work
                self.wfile.write(f"{line}\n".encode(errors="replace"))

    with ExitStack() as stack:
        try:
            server = _listen(state_dir, Handler, stack)
        except BlockingIOError as error:
            raise PreflightError(
                f"another agent is using {state_dir}; stop it, or set PREFLIGHT_STATE_DIR"
            ) from error
        except OSError as error:
            raise PreflightError(
                f"cannot listen in {state_dir}: {error.strerror or error}; set PREFLIGHT_STATE_DIR"
            ) from error
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        yield


def _job_from(fields: str) -> Job:
    """Whatever bytes they held, each becomes one short line of text."""
    words = fields.split(" ")[1 : 1 + len(JOB_FIELDS)] or [""]
    number, *others = (clip(bytes.fromhex(word).decode(errors="replace")) for word in words)
    return Job(number if re.fullmatch("[0-9]{1,20}", number) else "", *others)


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN  # an array job starts many prologs at once


def _listen(
    state_dir: Path, handler: type[socketserver.StreamRequestHandler], stack: ExitStack
) -> _Server:
    make_private_folder(state_dir)
    # Not a lock on the folder, which any user can take if the folder is readable.
    lock = open_private(state_dir / "agent.lock")
    stack.callback(os.close, lock)
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    if agent_listens(state_dir):  # one of release 0.1, which does not take that lock
        raise BlockingIOError
    folder = os.open(state_dir, os.O_RDONLY | os.O_DIRECTORY)
    stack.callback(os.close, folder)
    path = state_dir / SOCKET_NAME
    path.unlink(missing_ok=True)  # left by an agent that was killed
    # By way of the descriptor, since a socket's path may be only 107 bytes long.
    address = f"/proc/self/fd/{folder}/{SOCKET_NAME}"
    server = stack.enter_context(_Server(address, handler, bind_and_activate=False))
    server.server_bind()
    stack.callback(path.unlink, missing_ok=True)
    path.chmod(0o600)
    server.server_activate()
    return server
