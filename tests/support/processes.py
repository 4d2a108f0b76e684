"""Runs the real commands, and ends whatever a test started."""

import contextlib
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

REPO = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
PREFLIGHT = str(BIN / "preflight")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")  # .ci/run fills it
# The line in which a server gives its address, once it is ready.
LISTENING = r"Listening on (https?://[^\s,]+)"


def require(*programs, root=False):
    if root and os.geteuid() != 0:
        pytest.skip("needs root")
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}; .ci/run lists the packages")


def wait_for(condition, what, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.05)
    return result


def free_port():
    """Below those that the kernel hands out, so that it stays free while its server restarts."""
    for port in random.SystemRandom().sample(range(10_000, 30_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    pytest.fail("no port is free")


def run(*command, env=None, timeout=120, **options):
    return subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=os.environ | {key: str(value) for key, value in (env or {}).items()},
        **options,
    )


def preflight(*arguments, **options):
    return run(PREFLIGHT, *arguments, **options)


def survivors(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_alive(process)]


def put_first(process):
    """A hook admits its job after a second or two, which other tests' load must not use up."""
    with contextlib.suppress(OSError, psutil.Error):  # only root may
        process.nice(-5)
        Path(f"/proc/{process.pid}/autogroup").write_text("-5")  # among sessions, only this counts


@dataclass
class Started:
    process: psutil.Popen
    log: Path

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for_output(self, pattern, timeout=60):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, f"it ended without printing {pattern!r}:\n{self.output}"
            return match

        return wait_for(found, f"{pattern!r} in {self.log}", timeout)

    def stop(self):
        """Gently first. Then the whole family, so that one failed test cannot spoil the next."""
        if self.process.poll() is not None:
            return
        family = [self.process, *self.process.children(recursive=True)]
        self.process.terminate()
        with contextlib.suppress(psutil.TimeoutExpired):
            self.process.wait(15)
        for member in survivors(family):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait(15)


class Processes(contextlib.ExitStack):
    def __init__(self, log_folder, are_urgent=False):
        super().__init__()
        self.log_folder, self.are_urgent = log_folder, are_urgent
        log_folder.mkdir(parents=True, exist_ok=True)

    def start(self, name, *command, env=None, **options):
        log = self.log_folder / f"{name}.log"
        if log.exists():  # of a daemon that is being restarted
            with log.with_suffix(".earlier.log").open("ab") as earlier:
                earlier.write(log.read_bytes())
        with log.open("w") as output:
            process = psutil.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | {key: str(value) for key, value in (env or {}).items()},
                start_new_session=True,
                **options,
            )
        if self.are_urgent:
            put_first(process)
        started = Started(process, log)
        self.callback(started.stop)
        return started

    def start_server(self, *flags, launcher=(), env=None):
        """The server's process and its address."""
        command = [*launcher, PREFLIGHT, "server", "--port", "0", *flags]
        if launcher:  # in a network namespace of the test's own
            env = {"PREFLIGHT_INSECURE_HTTP": "true"} | (env or {})
        server = self.start("server", *command, env=env)
        return server, server.wait_for_output(LISTENING)[1]
