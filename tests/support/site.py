"""A real server and its agents, set up as an administrator would."""

import json
import shlex
import shutil
from pathlib import Path

from tests.support.processes import PREFLIGHT, REPO, run

# What an agent logs once its first report is answered, or has failed.
FIRST_RECEIPT = r"INFO .*? (healthy|degraded|blocked|unknown)[;\n]"
FIRST_RECEIPT_OR_ERROR = rf"{FIRST_RECEIPT}|ERROR .*\breport\b"


def quoted(*words):
    return shlex.join(str(word) for word in words)


def write_script(path: Path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def install_hook(folder: Path):
    """Copy the hooks' files as docs/guides/install-on-slurm.md says, and return the prolog.

    They come from the checkout, since even an editable install's copies can be out of date.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("admission", "client", "drain"):
        source = REPO / f"agent/preflight_agent/hooks/{part}.py"
        shutil.copy(source, folder / f"preflight-hook-{part}")
    shutil.copy(REPO / "preflight/scheduler/slurm/node.py", folder / "preflight-hook-node")
    for hook in (REPO / "deploy/bin").iterdir():
        shutil.copy(hook, folder)
    return folder / "preflight-prolog"


def divert_syslog(folder: Path):
    """Put a fake `logger` in `folder`, for PATH, and return the file that it writes to."""
    syslog = folder / "syslog"
    write_script(folder / "logger", f'printf "%s\\n" "$*" >>{quoted(syslog)}')
    syslog.touch()
    return syslog


def idle_slurm(folder: Path):
    """Return settings under which an agent benchmarks even if this machine runs a slurmd."""
    return {
        "PREFLIGHT_SCONTROL": write_script(
            folder / "scontrol", 'echo "NodeName=$4"; echo "  State=IDLE"'
        )
    }


class Site:
    """A server with tokens. `launcher` prefixes its commands, to enter a namespace."""

    def __init__(self, processes, mode, host="127.0.0.1", launcher=()):
        self._processes, self._launcher = processes, launcher
        folder = processes.log_folder
        self._settings = {"PREFLIGHT_DB": f"sqlite:///{folder / 'server.db'}"}
        self.server, address = processes.start_server(
            "--mode", mode, "--host", host, launcher=launcher, env=self._settings
        )
        self._settings["PREFLIGHT_SERVER"] = address
        self._settings["PREFLIGHT_TOKEN"] = self._token("--role", "operator")
        self._agent_token = self._token("--role", "agent", "--nodes", "n[001-064]")

    def preflight(self, *arguments):
        """Run a command as the operator."""
        return run(*self._launcher, PREFLIGHT, *arguments, env=self._settings)

    def ask(self, *arguments):
        done = self.preflight(*arguments, "--json")
        assert done.returncode in (0, 1), done.stderr
        return json.loads(done.stdout)

    def states(self):
        return {node["name"]: node["state"] for node in self.ask("status")["nodes"]}

    def start_agent(self, name, state_dir, *flags, launcher=(), env=None):
        settings = {
            "PREFLIGHT_SERVER": self._settings["PREFLIGHT_SERVER"],
            "PREFLIGHT_TOKEN": self._agent_token,
            "PREFLIGHT_STATE_DIR": state_dir,
        }
        if "SLURM_CONF" not in (env or {}):  # the real scontrol would look for a controller
            settings |= idle_slurm(self._processes.log_folder / f"no-slurm-{name}")
        command = [*launcher, PREFLIGHT, "agent", *flags]
        return self._processes.start(f"agent-{name}", *command, env=settings | (env or {}))

    def _token(self, *flags):
        done = self.preflight("token", "create", *flags)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()


def wait_for_first_receipt(agent):
    """Wait for an agent's first receipt, and return the node's state in it."""
    return agent.wait_for_output(FIRST_RECEIPT)[1]
