"""Real Slurm with a queue that is never empty: every node still gets a real benchmark."""

import json
import time

import pytest

from preflight_server.store.database import open_database
from preflight_server.store.tokens import create_token
from tests.support.cluster import ALL
from tests.support.processes import PREFLIGHT, wait_for
from tests.support.site import quoted, write_script

pytestmark = pytest.mark.slow

NO_STRAGGLERS = {"min_loss_pct": 99}  # these nodes share two cores with other tests


class BusyQueue:
    """More jobs than a test can finish. They start to end once `flow` is called."""

    def __init__(self, cluster, log):
        self._cluster, self._slurm, self._log = cluster, cluster.slurm, log
        self._go = log.with_suffix(".go")
        script = (
            f"echo start $SLURM_JOB_ID >>{log}; until [ -e {self._go} ]; do sleep 0.2; done; "
            f"sleep 3; echo end $SLURM_JOB_ID >>{log}"
        )
        self._slurm.submit("--array=1-900", "--output=/dev/null", script=script)
        wait_for(lambda: len(self._jobs("start")) == len(ALL), "a job on every node")

    def flow(self):
        self._go.touch()

    def wait_until_covered(self):
        """Wait for every node's benchmark. Return the most nodes that were drained at once."""
        drained = []

        def is_covered():
            time.sleep(0.5)
            drained.append(self._slurm.drained())
            overdue = [node["benchmark_overdue"] for node in self._cluster.get("nodes")["nodes"]]
            return not any(overdue) and not drained[-1]

        wait_for(is_covered, "a benchmark of every node", timeout=300)
        return max(map(len, drained))

    def assert_undisturbed(self):
        started = self._jobs("start")
        assert len(started) == len(set(started)) > len(ALL)
        wait_for(lambda: set(started) <= set(self._jobs("end")), "every job to reach its end")
        shown = self._slurm.must(
            "squeue", "--noheader", "--states=all", "--Format=state,restartcnt"
        )
        states = {tuple(line.split()) for line in shown.splitlines()}
        usual = "COMPLETED", "COMPLETING", "RUNNING", "PENDING", "CANCELLED"  # by an earlier reset
        assert ("PENDING", "0") in states <= {(state, "0") for state in usual}
        assert "Held" not in self._slurm.must("squeue", "--noheader", "--format=%r")

    def _jobs(self, event):
        lines = self._log.read_text().splitlines() if self._log.exists() else []
        return [line.split()[1] for line in lines if line.startswith(event)]


def test_in_enforce_mode_nodes_are_benchmarked_between_two_jobs(live_cluster, tmp_path):
    cluster, nodes = live_cluster, live_cluster.nodes.values()
    cluster.reset(drain_at_least=4, **NO_STRAGGLERS)  # two at a time
    queue = BusyQueue(cluster, tmp_path / "jobs")
    for node in nodes:
        cluster.configure(node, bench=True, bench_only=["hostmem"], interval=5)
    cluster.start_agents(*nodes)
    queue.flow()

    assert queue.wait_until_covered() == 2
    queue.assert_undisturbed()
    assert {name for name, _ in cluster.audit("benchmark")} == set(ALL)
    assert (cluster.audit("drained"), set(cluster.states().values())) == ([], {"healthy"})
    for node in nodes:
        node.agent.stop()


def test_in_observe_mode_a_sweep_benchmarks_them_through_the_queue(live_cluster, tmp_path):
    cluster = live_cluster
    cluster.reset(mode="observe", **NO_STRAGGLERS)
    queue = BusyQueue(cluster, tmp_path / "jobs")
    with open_database(f"sqlite:///{cluster.database}") as database, database.write() as writing:
        tester, reader = (create_token(writing, role) for role in ("tester", "reader"))
    command = write_script(tmp_path / "preflight", f'exec {quoted(PREFLIGHT)} "$@" --only hostmem')

    def sweep(*arguments, token=tester):
        settings = {"PREFLIGHT_TOKEN": token, "PREFLIGHT_COMMAND": command}
        done = cluster.head.preflight("sweep", "--json", *arguments, env=settings, cwd=tmp_path)
        return json.loads(done.stdout) if done.returncode == 0 else done.returncode

    assert sweep(token=reader) == 2
    assert sweep("n[002-004]", "--max-jobs", 2) == {
        "submitted": "n[002-003]",
        "queued": "",
        "deferred": "n004",
    }
    assert sweep() == {"submitted": "n[001,004]", "queued": "n[002-003]", "deferred": ""}
    queue.flow()

    assert queue.wait_until_covered() == 0
    queue.assert_undisturbed()
    assert (sweep()["submitted"], cluster.updates()) == ("", [])
