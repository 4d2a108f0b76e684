"""A real server, and real agents over simulated nodes with 8 GPUs and 8 NICs, all on loopback."""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import psutil

from preflight.simulate.node import make_node
from preflight.simulate.node_files import SimulatedNode

REPO = Path(__file__).parents[1]
PREFLIGHT = str(Path(sys.executable).with_name("preflight"))
# No real installation is consulted, and installed programs start from compiled bytecode.
ENVIRONMENT = {
    key: value
    for key, value in os.environ.items()
    if not key.startswith(("PREFLIGHT_", "SLURM", "PYTHONDONTWRITEBYTECODE"))
} | {"PREFLIGHT_CONFIG": os.devnull}


@dataclass(frozen=True)
class GatedNode:
    hardware: SimulatedNode
    agent: psutil.Process
    hooks_environment: dict[str, str]


class Lab(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._settings = ENVIRONMENT

    def start_server(self) -> None:
        self._database = self.folder / "server.db"
        self._settings = ENVIRONMENT | {"PREFLIGHT_DB": f"sqlite:///{self._database}"}
        # The real one would look for a controller, and might find a real node of the same name.
        scontrol = self.folder / "scontrol"
        scontrol.write_text('#!/bin/sh\nprintf "NodeName=%s\\n   State=IDLE\\n" "$4"\n')
        scontrol.chmod(0o755)
        self._settings["PREFLIGHT_SCONTROL"] = str(scontrol)
        _, address = self.start("server", [PREFLIGHT, "server", "--port", "0"], r"on (\S+),")
        create = [PREFLIGHT, "token", "create", "--role", "agent", "--nodes", "n[001-009]"]
        token = subprocess.check_output(create, env=self._settings, text=True).strip()
        self._settings |= {"PREFLIGHT_SERVER": address, "PREFLIGHT_TOKEN": token}

    def start_node(self, name: str, *flags: str, gpus: int = 8) -> GatedNode:
        hardware = make_node(self.folder / name, name, gpus=gpus, nics=gpus)
        state = {"PREFLIGHT_STATE_DIR": str(self.folder / f"{name}.state")}
        self._settings |= state
        command = [PREFLIGHT, "agent", "--root", str(hardware.root), *flags]
        agent, _ = self.start(name, command, r"has this node as (healthy)")
        for_hooks = {k: self._settings[k] for k in ("PREFLIGHT_CONFIG", "PREFLIGHT_SCONTROL")}
        return GatedNode(hardware, agent, state | for_hooks)

    def start(self, name: str, command: list[str], ready: str) -> tuple[psutil.Process, str]:
        log, deadline = self.folder / f"{name}.log", time.monotonic() + 300
        with log.open("w") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, env=self._settings)
        self.callback(process.wait)
        self.callback(process.kill)
        while not (found := re.search(ready, log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{name} did not start:\n{log.read_text()}")
            time.sleep(0.1)
        return psutil.Process(process.pid), found[1]

    def reports_from(self, name: str) -> int:
        with closing(sqlite3.connect(self._database, timeout=60)) as database:
            rows = database.execute("SELECT count(*) FROM reports WHERE node = ?", [name])
            return int(rows.fetchone()[0])

    def install_prolog(self, name: str, python: str | None = None) -> Path:
        """As the install guide says. With no `python` beside it, it runs the machine's own."""
        folder = self.folder / name
        folder.mkdir()
        for part in ("client", "drain"):
            source = REPO / f"agent/preflight_agent/hooks/{part}.py"
            shutil.copy(source, folder / f"preflight-hook-{part}")
        shutil.copy(REPO / "preflight/scheduler/slurm/node.py", folder / "preflight-hook-node")
        if python:
            (folder / "python3").symlink_to(python)
        return Path(shutil.copy(REPO / "deploy/bin/preflight-prolog", folder))
