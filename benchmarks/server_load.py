"""The server under a simulated fleet's load over TLS: a tenth of the fleet, all of it, and a crash.

python benchmarks/server_load.py [--db URL]     # an empty database; SQLite by default
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from uuid import UUID

import numpy as np
import psutil
from gated_node import PREFLIGHT, Lab
from load_client import Client, on_schedule
from load_fleet import INTERVAL, Reports, Request, SimulatedAgent

from preflight.model.settings import Settings
from preflight.policy.verdict import NodeVerdict
from preflight_server.features.nodes import load_verdicts, node_names
from preflight_server.ingest.reports import ingest_reports
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import reports
from preflight_server.store.database import open_database
from preflight_server.store.tokens import create_token, create_tokens

BENCHMARK_SPACING = 120 / Settings().max_benchmarks  # every slot is in use, for two minutes
ASKED_NODES, ADMISSIONS_PER_SECOND = 1024, 5
JOINS_PER_SECOND = 200
CERTIFICATE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=lab "
    "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
)


class Site:
    """One database, its server, and a fleet that grows."""

    def __init__(self, lab: Lab, url: str) -> None:
        self._lab, self._url, self._reports = lab, url, Reports()
        self.fleet = Fleet(lab.enter_context(open_database(url)), Settings())
        if node_names(self.fleet, limit=1):
            sys.exit(f"{self.fleet.database.name} is in use; name an empty database")
        with self.fleet.database.write() as connection:
            self.reader = create_token(connection, "reader")
        subprocess.run(CERTIFICATE.split(), cwd=lab.folder, check=True, capture_output=True)
        self.client = Client(0, lab.folder / "cert.pem")
        self.tokens, self.sent = dict[SimulatedAgent, str](), Counter[str]()
        self.acknowledged, self.answered_at = list[UUID](), dict[str, float]()

    def grow_to(self, nodes: int, benchmarked: int = 0) -> None:
        """Add nodes that have each sent a check run, and if among the first few, a benchmark."""
        for start in range(len(self.tokens), nodes, 50):
            new = [SimulatedAgent(self._reports, n) for n in range(start, min(start + 50, nodes))]
            with self.fleet.database.write() as connection:
                tokens = create_tokens(connection, "agent", [agent.name for agent in new])
                requests = [agent.benchmark() for agent in new if start < benchmarked]
                requests += [agent.checks() for agent in new]
                ingest_reports(self.fleet, connection, [request.parse() for request in requests])
            self.tokens |= zip(new, tokens, strict=True)

    def start_server(self) -> None:
        command = ["env", f"PREFLIGHT_TLS_CERT={self.client.ca}"]
        command += [f"PREFLIGHT_TLS_KEY={self.client.ca.with_name('key.pem')}", PREFLIGHT, "server"]
        command += ["--port", str(self.client.port), "--db", self._url]
        self.server, port = self._lab.start("server", command, r"on \S+:(\d+),")
        self.client.port = int(port)

    def connect(self) -> None:
        """Start the agents, slowly enough that the server keeps up with their handshakes."""
        on_schedule(
            (n / JOINS_PER_SECOND, partial(self._take_turn, a)) for n, a in enumerate(self.tokens)
        )

    def run(self, seconds: int, with_benchmarks: bool = False) -> list[float]:
        """Let every agent report once an interval, each at its own time within it."""
        agents, starts = list(self.tokens), range(0, seconds, INTERVAL)
        turns = [(at + a.phase, partial(self._take_turn, a)) for a in agents for at in starts]
        for at in np.arange(0, seconds, BENCHMARK_SPACING) if with_benchmarks else ():
            agent = random.choice(agents)
            turns.append((at, partial(self._send, agent, agent.benchmark())))
        return on_schedule(sorted(turns, key=lambda turn: turn[0]))

    async def _take_turn(self, agent: SimulatedAgent) -> bool:
        return False not in [await self._send(agent, request) for request in agent.next_requests()]

    async def _send(self, agent: SimulatedAgent, request: Request) -> bool:
        status = await self.client.post(request.path, self.tokens[agent], request.body)
        self.sent[request.path] += 1
        if status != 201:
            agent.spool(request)
            return False
        self.acknowledged.append(request.id)
        self.answered_at.setdefault(agent.name, time.monotonic())
        return True


def admissions(port: int, ca: Path, token: str, nodes: int, seconds: float) -> list[float]:
    """Ask at random times, and so in bursts. Run it in a process that the reports cannot delay."""
    client, chance = Client(port, ca), random.Random(0)

    async def ask() -> bool:
        first = chance.randint(1, max(nodes - ASKED_NODES, 0) + 1)
        question = {"nodes": f"n[{first:05}-{first + ASKED_NODES - 1:05}]"}
        status = await client.post(
            "admission", token, json.dumps(question).encode(), may_keep=False
        )
        return status == 200

    times = sorted(chance.uniform(0, seconds) for _ in range(int(ADMISSIONS_PER_SECOND * seconds)))
    return on_schedule((at, ask) for at in times)


def cpu_seconds(server: psutil.Process, asker: psutil.Process) -> Counter[str]:
    def used(*processes: psutil.Process) -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in processes))

    return Counter(
        {
            "the server": used(server),
            "its children": used(*server.children()),
            "the load generator": used(psutil.Process(), asker),
            "nothing": psutil.cpu_times().idle + psutil.cpu_times().iowait,
        }
    )


def steady(site: Site, seconds: int, with_benchmarks: bool = False) -> tuple[float, float]:
    """Print the figures of a steady load. Return the server's CPU and memory for each node."""
    nodes, server, client = len(site.tokens), site.server, site.client
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        asker = psutil.Process(pool.submit(os.getpid).result())
        site.sent.clear()
        before = cpu_seconds(server, asker)
        asking = pool.submit(admissions, client.port, client.ca, site.reader, nodes, seconds)
        answers, asked = site.run(seconds, with_benchmarks), asking.result()
        used = cpu_seconds(server, asker) - before
    memory = [p.memory_full_info().pss / 1e6 for p in (server, *server.children())]
    print(f"{nodes:,} nodes for {seconds} s sent {dict(site.sent)}")
    for name, waits in (("reports", answers), (f"admissions of {ASKED_NODES:,}", asked)):
        median, p99 = 1000 * np.quantile(waits, [0.5, 0.99], method="higher")
        print(f"  {name}: median {median:.0f} ms, p99 {p99:.0f} ms, {np.isinf(waits).sum()} failed")
    for name, spent in used.items():
        print(f"  used by {name}: {spent / seconds:.0%} of a core")
    print(f"  {len(client.kept):,} connections were kept open")
    print(f"  memory: {memory[0]:.0f} MB, and {sum(memory[1:]):.0f} MB in its children")
    return (used["the server"] + used["its children"]) / nodes, sum(memory) / nodes


def crash(site: Site) -> None:
    """Kill the server under load, start it again, and see what it then knows."""
    load = ThreadPoolExecutor().submit(site.run, 3 * INTERVAL)
    time.sleep(5)
    site.server.kill()
    killed_at = time.monotonic()
    site.server.wait()
    site.start_server()
    site.answered_at.clear()
    print(f"After SIGKILL the server listened again in {time.monotonic() - killed_at:.1f} s")
    failed = np.isinf(load.result()).sum()
    last = max(site.answered_at.values()) - killed_at
    print(
        f"  {failed:,} reports failed; {len(site.answered_at):,} nodes reported within {last:.0f} s"
    )
    verdicts = load_verdicts(site.fleet, [agent.name for agent in site.tokens])
    wrong = sum(_link_status(verdicts[agent.name]) != agent.status for agent in site.tokens)
    with site.fleet.database.read() as connection:
        missing = len(site.acknowledged) - len(reports.find_ids(connection, site.acknowledged))
    print(f"  {wrong} states are wrong; {missing} of {len(site.acknowledged):,} stored are missing")


def _link_status(verdict: NodeVerdict) -> str:
    """Return the status of the one check that changes, or `silent`. A benchmark may add more."""
    statuses = {"condition": "fail", "warning": "warn", "silent": "silent"}
    return max((statuses[p.code] for p in verdict.problems if p.code in statuses), default="pass")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", metavar="URL")
    parser.add_argument("--nodes", type=int, default=25_000)
    parser.add_argument("--minutes", type=int, default=2, help="of steady load")
    parser.add_argument("--benchmarked", type=int, default=25_000, help="fewer start sooner")
    flags = parser.parse_args()
    with Lab() as lab:
        site, costs = Site(lab, flags.db or f"sqlite:///{lab.folder}/server.db"), []
        for nodes in (flags.nodes // 10, flags.nodes):
            if site.tokens:
                site.server.terminate()
                site.server.wait()
            site.grow_to(nodes, flags.benchmarked)
            site.start_server()
            site.connect()
            costs.append(steady(site, flags.minutes * INTERVAL))
        cpu, memory = (large / small for small, large in zip(*costs, strict=True))
        print(f"For each node, with ten times as many: CPU x{cpu:.2f}, memory x{memory:.2f}")
        print("With benchmarks to analyse:")
        steady(site, INTERVAL, with_benchmarks=True)
        crash(site)


if __name__ == "__main__":
    main()
