"""Real runs of `preflight fabric`: one process for each node, in a namespace or on loopback."""

import contextlib
import json
import subprocess
import sys

import psutil

from tests.support.network import add_rail, private_network
from tests.support.processes import PREFLIGHT, free_port, require, survivors, wait_for

MEGABITS = 60
RAILS = ("rail0", "rail1")
ON_RAILS = ("--rails", ",".join(RAILS), "--size", "512KiB")
# It may read everything, since this Python may be in root's home, and write nothing of ours.
AS_NOBODY = (
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
)

# The command, as if it ran on the simulated node in its first argument.
_ON_SIMULATED_NODE = """
import pathlib, sys
from preflight.fabric import node_session
from preflight.machine import open_root
from preflight_cli.main import main
root = pathlib.Path(sys.argv.pop(1))
node_session.open_machine = lambda *_, **__: open_root(root)
main()
"""


def on_simulated_node(node):
    """Return a `preflight` command that reads this simulated node instead of the machine."""
    return sys.executable, "-c", _ON_SIMULATED_NODE, node.root


@contextlib.contextmanager
def rail_network(count, leaves=1):
    """Yield a head node, and nodes n001 and up with two rate-limited rails besides eth0."""
    require("tc", root=True)
    names = [f"n{number:03}" for number in range(1, count + 1)]
    with private_network(["head", *names]) as (head, *hosts):
        per_leaf = count // leaves
        for number, rail in enumerate(RAILS):
            add_rail(head, [hosts[at : at + per_leaf] for at in range(0, count, per_leaf)], number)
            for host in hosts:
                host.limit(rail, MEGABITS)
        yield head, hosts


class FabricJob:
    """Ranks that are started by hand, with the variables that torchrun would set."""

    def __init__(self, processes, count, leader="127.0.0.1"):
        self._processes, self.ranks = processes, {}
        self._mark = str(processes.log_folder)
        self.variables = {"WORLD_SIZE": count, "MASTER_ADDR": leader, "MASTER_PORT": free_port()}

    @classmethod
    def on_hosts(cls, processes, hosts, *flags, absent=(), command=(PREFLIGHT,), env=None):
        """Start one rank on each host, except on those named in `absent`."""
        job = cls(processes, len(hosts), hosts[0].address)
        for rank, host in enumerate(hosts):
            if host.name not in absent:
                job.start(rank, *flags, command=(*host.launcher, *command), env=env)
        return job

    def start(self, rank, *flags, command=(PREFLIGHT,), env=None):
        """Start one rank. Its standard output goes to its own file, and the rest to its log."""
        env = {**self.variables, "RANK": rank, "STARTED_BY": self._mark, **(env or {})}
        redirected = ("sh", "-c", 'exec "$@" >"$0"', self._output(rank), *command)
        started = self._processes.start(f"rank{rank}", *redirected, "fabric", *flags, env=env)
        self.ranks[rank] = started
        return started

    def wait(self, except_ranks=(), timeout=150):
        """Return the exit code, which all ranks must share, once all their processes have ended."""
        try:
            codes = {
                task.process.wait(timeout)
                for rank, task in self.ranks.items()
                if rank not in except_ranks
            }
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            codes = set()
        print("".join(f"{task.output}{self.printed(rank)}" for rank, task in self.ranks.items()))
        assert len(codes) == 1, f"exit codes {codes}"
        for rank in except_ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.ranks[rank].process.kill()
        wait_for(lambda: not self.processes(), "every worker to end", timeout=10)
        return codes.pop()

    def processes(self):
        """Return the job's processes that are still alive."""
        everyone = psutil.process_iter(["environ"])
        return survivors(
            p for p in everyone if (p.info["environ"] or {}).get("STARTED_BY") == self._mark
        )

    def printed(self, rank=0):
        """Return a rank's standard output."""
        return self._output(rank).read_text()

    def verdict(self, rank=0):
        """Return the JSON verdict, and assert that only this rank printed anything."""
        assert [other for other in self.ranks if self.printed(other)] == [rank]
        return json.loads(self.printed(rank))

    def _output(self, rank):
        return self._processes.log_folder / f"rank{rank}.out"


def culprits(verdict):
    """Return the kind, node and component of each faulty part in a verdict."""
    return [(found["kind"], found["node"], found["component"]) for found in verdict["culprits"]]
