"""Serves the Unix socket on which the agent answers the hooks. Only its own user may connect.

A client sends one line and gets one line back:

    prolog FIELDS, epilog FIELDS    `admit` or `refuse`, a space, and the reason if there is one
    yield                           `done`, once any running benchmark has stopped
    ping                            `pong`
    who                             an `AgentInfo`, as JSON

FIELDS are the job's, each in hexadecimal. Blank lines before a reply are keepalives.

A shell cannot use a socket, so the prolog's wrapper announces its job's id on a named pipe beside
it. That only saves time: the recheck then runs while the client starts.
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

from preflight.machine.files import make_private_folder, open_private
from preflight.model.base_record import MAX_TEXT, Record, clip
from preflight.model.errors import PreflightError
from preflight.model.settings import Mode
from preflight.policy.drain_state import REASON_PREFIX
from preflight.version import __version__
from preflight_agent.hook_handler import Gate, HookReply
from preflight_agent.hooks.client import FIELD_BYTES, JOB_FIELDS, SOCKET_NAME, peer_uid
from preflight_agent.loop.agent import STOP_SECONDS, Agent
from preflight_agent.loop.jobs import Job

PIPE_NAME = "prolog.pipe"
MAX_REQUEST_BYTES = 64 + len(JOB_FIELDS) * 2 * FIELD_BYTES

log = logging.getLogger(__name__)


class AgentInfo(Record):
    """How a running agent is set up. Its flags can make that differ from the settings file."""

    version: str
    node: str | None  # None until its first check run has ended
    server: str | None  # None in local mode
    mode: Mode
    bench: bool


@contextmanager
def serve_hooks(state_dir: Path, agent: Agent) -> Iterator[None]:
    """Answer the hooks in background threads while the block runs."""
    with ExitStack() as stack:
        try:
            lock_private_file(state_dir / "agent.lock", stack)
            if is_agent_listening(state_dir):  # an agent of release 0.1 does not take that lock
                raise BlockingIOError
            path = state_dir / SOCKET_NAME
            path.unlink(missing_ok=True)  # left by an agent that was killed
            server = stack.enter_context(_Server(_socket_address(state_dir, stack), agent))
            server.server_bind()
            stack.callback(path.unlink, missing_ok=True)
            path.chmod(0o600)
            server.server_activate()
            _read_announcements(state_dir / PIPE_NAME, server.gate, stack)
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


def is_agent_listening(state_dir: Path) -> bool:
    """Return whether an agent is listening on the socket in `state_dir`."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection, ExitStack() as stack:
        connection.setblocking(False)
        with suppress(BlockingIOError):  # it is listening, but its queue is full
            connection.connect(_socket_address(state_dir, stack))
        return True
    return False


def lock_private_file(path: Path, stack: ExitStack, access: int = os.O_RDWR) -> None:
    """Lock a file until `stack` closes. Raise BlockingIOError if another process has the lock."""
    make_private_folder(path.parent)
    # Not the folder itself, which any user who can read it could lock.
    lock = open_private(path, access | os.O_CREAT)
    stack.callback(os.close, lock)
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN  # an array job starts many prologs at once

    def __init__(self, address: str, agent: Agent) -> None:
        super().__init__(address, _Handler, bind_and_activate=False)
        self.agent = agent
        self.gate = Gate(agent)


class _Handler(socketserver.StreamRequestHandler):
    server: _Server
    timeout = 2

    def handle(self) -> None:
        # The socket's mode already ensures this, unless somebody has changed the mode.
        if (uid := peer_uid(self.connection)) != os.geteuid():
            log.warning("user %d may not use the hooks' socket", uid)
            return
        agent, line = self.server.agent, b""
        with suppress(OSError):
            line = self.rfile.readline(MAX_REQUEST_BYTES)
        if line == b"ping\n":
            self._send("pong")
        elif line == b"who\n":
            self._send(_describe_agent(agent).model_dump_json())
        elif line == b"yield\n":
            agent.stop_tests(STOP_SECONDS)
            agent.schedule.check_now()  # so that the server learns of a pause or `preflight off`
            self._send("done")
        elif request := re.fullmatch(rb"(prolog|epilog)([ 0-9a-f]*)\n", line):
            self._answer_hook(request[1].decode(), request[2].decode())

    def _answer_hook(self, hook: str, fields: str) -> None:
        gate, job = self.server.gate, Job()
        try:
            job = _parse_job(fields)
            reply = gate.before_job(job) if hook == "prolog" else gate.after_job(job, self._send)
        except Exception as error:
            log.exception("the %s failed", hook)
            reply = HookReply("admit", f"unchecked, because of a bug in Preflight: {error!r}")
        reason = clip(reply.reason, MAX_TEXT)
        # Reply before logging, since whatever reads our log may be stuck.
        self._send(f"{reply.action} {reason}")
        if reply.action == "refuse":
            outcome = "refused" if hook == "prolog" else "ended; draining"
            log.warning("job %s: %s for %s", job.id, outcome, reason.removeprefix(REASON_PREFIX))
        elif reason:
            log.warning("job %s: %s", job.id, reason)

    def _send(self, line: str = "") -> None:
        with suppress(OSError):  # the hook has given up, which must not stop the gate's work
            self.wfile.write(f"{line}\n".encode(errors="replace"))


def _read_announcements(path: Path, gate: Gate, stack: ExitStack) -> None:
    """Create the named pipe, and pass each line to the gate until `stack` closes."""

    def read() -> None:
        with pipe:
            for line in pipe:
                gate.announce(line.strip())

    path.unlink(missing_ok=True)
    os.mkfifo(path, 0o600)
    stack.callback(os.close, os.open(path, os.O_RDWR))  # the pipe ends when its last writer closes
    stack.callback(path.unlink, missing_ok=True)
    pipe = path.open(errors="replace")
    threading.Thread(target=read, daemon=True).start()


def _socket_address(state_dir: Path, stack: ExitStack) -> str:
    """Return the socket's path through a folder's descriptor, to fit the limit of 107 bytes."""
    folder = os.open(state_dir, os.O_RDONLY | os.O_DIRECTORY)
    stack.callback(os.close, folder)
    return f"/proc/self/fd/{folder}/{SOCKET_NAME}"


def _describe_agent(agent: Agent) -> AgentInfo:
    settings, last_run = agent.settings, agent.checks.last_full_run
    node = last_run.report.node if last_run else None
    return AgentInfo(
        version=__version__,
        node=node,
        server=None if settings.local else settings.server,
        mode=settings.mode_of(node) if node else settings.mode,
        bench=settings.bench,
    )


def _parse_job(fields: str) -> Job:
    """Decode a request's fields. Whatever bytes they hold, each becomes one short line of text."""
    encoded = fields.split(" ")[1 : 1 + len(JOB_FIELDS)] or [""]
    job_id, *others = (clip(bytes.fromhex(field).decode(errors="replace")) for field in encoded)
    return Job(job_id if re.fullmatch("[0-9]{1,20}", job_id) else "", *others)
