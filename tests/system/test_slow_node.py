"""Real agents run real gloo all-reduces, and one node has two fifths of its peers' CPU time."""

import sys

import pytest

from tests.support.cgroup import cpu_quota
from tests.support.messages import mentions
from tests.support.processes import wait_for
from tests.support.site import Site, idle_slurm, quoted, wait_for_first_receipt, write_script

PEERS = ["n001", "n002", "n004"]
SLOW = "n003"


class BenchedNode:
    """An agent that benchmarks only when told, since two runs at once would slow each other."""

    def __init__(self, site, name, folder, cgroup):
        self._site, self._name = site, name
        self._pause = folder / "pause"
        python = write_script(
            folder / "python",
            f'echo $$ >{quoted(cgroup)}\nexec {quoted(sys.executable)} "$@"',
        )
        self._pause.touch()
        settings = {"PREFLIGHT_BENCH_PYTHON": quoted(python), "PREFLIGHT_BENCH_INTERVAL": 1}
        self.agent = site.start_agent(
            name, folder, "--node", name, "--interval", 1, env=settings | idle_slurm(folder)
        )

    def benchmark(self):
        """Lets one run happen, and waits until the server has its figure."""
        before, runs = self._results(), self._runs()
        self._pause.unlink()
        wait_for(lambda: self._runs() > runs, f"a benchmark on {self._name}", timeout=200)
        self._pause.touch()  # not sooner: a pause also stops the run that is under way
        assert self.agent.output.count("correct") == runs + 1, self.agent.output
        wait_for(lambda: self._results() != before, "the server to have it")
        (result,) = self._results()
        assert result["backend"] == "gloo"
        print(f"{self._name}: {result['value']:.3f} {result['unit']}")

    def _runs(self):
        return self.agent.output.count("INFO bench.allreduce")

    def _results(self):
        results = self._site.ask("node", self._name)["results"]
        return [{key: result[key] for key in ("value", "unit", "backend")} for result in results]


@pytest.mark.slow
@pytest.mark.alone
def test_a_slowed_node_is_degraded_after_one_run_and_refused_after_a_second(processes, tmp_path):
    usual, starved = (processes.enter_context(cpu_quota(cores)) for cores in (1.0, 0.4))
    site = Site(processes, "enforce")
    nodes = {
        name: BenchedNode(site, name, tmp_path / name, starved if name == SLOW else usual)
        for name in [*PEERS, SLOW]
    }
    for node in nodes.values():
        wait_for_first_receipt(node.agent)

    for node in nodes.values():
        node.benchmark()
    first = site.ask("admit", "n[001-004]")
    assert first["admit"]
    assert first["nodes"][SLOW]["state"] == "degraded"
    assert first["nodes"][SLOW]["reasons"][0].startswith("allreduce.busbw")

    for node in nodes.values():  # the peers too, or nothing could have refused them
        node.benchmark()
    second = site.ask("admit", "n[001-004]")
    assert second["exclude"] == SLOW
    assert second["nodes"][SLOW]["state"] == "blocked"
    assert mentions(second["nodes"][SLOW]["reasons"][0], "allreduce.busbw", "3 peers")
    assert site.preflight("admit", "n[001-004]").returncode == 1
    assert site.preflight("admit", *PEERS).returncode == 0
    print(first["nodes"][SLOW]["reasons"][0], second["nodes"][SLOW]["reasons"][0], sep="\n")
