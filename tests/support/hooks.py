"""Runs the hooks as Slurm would, without Slurm, and fakes the agent's socket."""

import contextlib
import os
import socketserver
import subprocess
import sys
import threading

from tests.support.site import divert_syslog, install_hook, quoted, write_script


class Hook:
    """A copy of the hooks' files, with a `logger` and an `scontrol` that only record calls."""

    def __init__(self, folder):
        self.folder = folder
        self.syslog = divert_syslog(folder / "bin")
        self.prolog = install_hook(folder)
        self.epilog = folder / "preflight-epilog"
        self.slurmctld = folder / "preflight-prolog-slurmctld"
        self.client = folder / "preflight-hook-client"
        self.python = folder / "python3"
        self.python.symlink_to(sys.executable)
        self.state_dir = folder / "state"
        self.config = folder / "etc/preflight.toml"
        self.config.parent.mkdir()
        self.config.touch(0o644)
        self.scontrol_calls = folder / "scontrol-calls"
        self.scontrol_calls.touch()
        self.scontrol = folder / "bin/scontrol"
        self.show_node("MIXED")
        self.environment = {
            "PATH": folder / "bin",
            "PREFLIGHT_CONFIG": self.config,
            "PREFLIGHT_STATE_DIR": self.state_dir,
            "SLURM_JOB_ID": "41",
            "SLURMD_NODENAME": "n001",
        }

    def show_node(self, state, reason="", on_update=":"):
        """Set what `scontrol` shows, and return it."""
        shown = f"NodeName=n001 Arch=x86_64\n   State={state} ThreadsPerCore=1\n"
        shown += f"   Reason={reason} [root@2026-01-05T10:00:00]\n" if reason else ""
        write_script(
            self.scontrol,
            f'printf "%s\\n" "$*" >>{quoted(self.scontrol_calls)}\n'
            f'if [ "$1" = update ]; then {on_update}; else printf %s {quoted(shown)}; fi',
        )
        return shown

    def updates(self):
        calls = self.scontrol_calls.read_text().splitlines()
        return [call for call in calls if call.startswith("update")]

    def run(self, *command, **changes):
        environment = {
            key: os.fsencode(value) for key, value in (self.environment | changes).items()
        }
        return subprocess.run(
            command or [self.prolog],
            env=environment,
            cwd="/",
            capture_output=True,
            text=True,
            timeout=30,
        )

    @contextlib.contextmanager
    def agent_replying(self, answer):
        """Serve the agent's socket. `answer` is a line, or a function that writes to a file."""
        asked = []

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                asked.append(self.rfile.readline())
                with contextlib.suppress(OSError):
                    answer(self.wfile) if callable(answer) else self.wfile.write(answer.encode())

        self.state_dir.mkdir(exist_ok=True)
        (self.state_dir / "agent.sock").unlink(missing_ok=True)
        with contextlib.ExitStack() as stack:
            folder = os.open(self.state_dir, os.O_PATH)
            stack.callback(os.close, folder)
            server = socketserver.UnixStreamServer(f"/proc/self/fd/{folder}/agent.sock", Handler)
            stack.enter_context(server)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            yield asked


def assert_admitted(done, *values):
    assert done.returncode == 0
    assert all(value in done.stderr for value in values), done.stderr
