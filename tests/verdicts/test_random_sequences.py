"""The rules hold through random sequences of faults, repairs, reports and operator actions.

The state machine keeps its own model of the faults that were reported and that no passing test has
cleared. The server must list the same faults, even as it reboots nodes for them.
`test_random_repairs` concentrates on those reboots.
"""

import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from sqlalchemy import select

from preflight.analysis.stragglers.baselines import BASELINE_RUNS, History
from preflight_server.features.nodes import node_detail
from preflight_server.store.cohorts.member_encoding import decode_member
from preflight_server.store.tables import members
from tests.support.lifecycle import Site, address, new_gpu
from tests.support.repairing import PAST_EVIDENCE_WAIT

SETTINGS = {"drain_total_pct": 100, "drain_window_pct": 100, "repair": ["reboot"]}
SOFTWARE = {"6.12": 1, "6.14": 0.94, "6.16": 1.06}  # and the speed that each gives
WORN, CRAWLING = 0.955, 0.6
NAMES, SLOTS = ("n001", "n002", "n003"), (address(0), address(1))  # the other nodes stay healthy
names, slots = st.sampled_from(NAMES), st.sampled_from(SLOTS)


class Cluster(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.site = Site(self.folder, size=7, spread=0, gpus=len(SLOTS), **SETTINGS)
        self.down, self.errors, self.slow = set(), set(), Counter()  # by node, or node and slot
        self.error_ids, self.baselines = 0, {}
        self.runs = Counter({gpu.serial: BASELINE_RUNS for gpu in self.gpus()})

    def gpus(self, *names):
        return [gpu for name in names or self.site.names for gpu in self.site[name].gpus.values()]

    # What happens to the hardware. The server sees none of it until a report.

    @rule(name=names, is_up=st.booleans())
    def set_port(self, name, is_up):
        self.site[name].ports["ionic_0"] = is_up

    @rule(name=names, slot=slots, speed=st.sampled_from([1, WORN, CRAWLING]))
    def change_speed(self, name, slot, speed):
        self.site[name].gpus[slot].speed = speed

    @rule(name=names, slot=slots)
    def uncorrectable_error(self, name, slot):
        self.error_ids += 1
        self.site[name].gpus[slot].error = str(self.error_ids)
        self.errors.add((name, slot))
        self.check(name)

    @rule(name=names)
    def reboot(self, name):
        self.site[name].reboot()
        self.check(name)

    @rule(name=names, version=st.sampled_from(sorted(SOFTWARE)))
    def upgrade(self, name, version):
        self.site[name].upgrade(SOFTWARE[version] / self.site[name].factor, amdgpu=version)
        self.check(name)

    @rule(name=names, slot=slots)
    def replace_gpu(self, name, slot):
        self.site[name].gpus[slot] = new_gpu()
        self.reboot(name)

    # Reports

    @rule(name=names)
    def check(self, name):
        self.site.check(name)
        self.down = self.down - {name} if self.site[name].ports["ionic_0"] else self.down | {name}

    @rule(name=names, times=st.integers(1, 2))
    def benchmark(self, name, times):
        self.site.bench(name, times=times)
        for slot, gpu in self.site[name].gpus.items():
            self.errors.discard((name, slot))
            self.slow[name, slot] = (self.slow[name, slot] + times) * (gpu.speed == CRAWLING)
            self.runs[gpu.serial] += times

    @rule()
    def benchmark_peers(self):
        self.site.bench(*self.site.names[len(NAMES) :])

    @rule(name=names)
    def simulated_report(self, name):
        passing = self.site["n007"].benchmark(lambda: 1)
        self.site.post(name, **passing, simulated=True)

    # Operators, and the server

    @rule(name=names)
    def release(self, name):
        self.site.operator(name).release("hoping")

    @rule(name=names)
    def force_release(self, name):
        self.site.operator(name).release("needed", force=True)
        self.down.discard(name)
        for slot in SLOTS:
            self.errors.discard((name, slot))
            self.slow[name, slot] = 0

    @rule(name=names)
    def rebaseline(self, name):
        self.site.operator(name).rebaseline("as it is")
        for serial in self.stored_baselines(name):
            self.baselines.pop(serial, None)

    @rule()
    def restart_server(self):
        self.site.restart(**SETTINGS)

    @rule()
    def reconcile(self):
        for name in self.site.wait(PAST_EVIDENCE_WAIT):
            assert not node_detail(self.site.fleet, name).admit
        self.finish_reboots()

    def finish_reboots(self):
        for name in filter(self.site.slurm.is_rebooting, NAMES):
            self.reboot(name)
            self.site.slurm.register(name)

    # The invariants

    @invariant()
    def faults_match_the_model(self):
        for name in NAMES:
            problems = node_detail(self.site.fleet, name).problems
            faults = {(p.code, p.component) for p in problems if p.drain == "fault"}
            slow = {("slow", slot) for slot in SLOTS if self.slow[name, slot] > 1}
            errors = {("event", slot) for node, slot in self.errors if node == name}
            ports = {("condition", "ionic_0")} if name in self.down else set()
            assert faults >= slow | errors | ports
            # An error that has recurred also waits for a release.
            assert {fault for fault in faults if fault[0] != "event"} == slow | ports

    @invariant()
    def a_blocked_node_says_how_it_returns(self):
        for name in NAMES:
            for problem in node_detail(self.site.fleet, name).problems:
                assert problem.severity != "blocked" or problem.cleared_by or problem.remedy

    @invariant()
    def a_baseline_follows_its_part_and_never_falls(self):
        for serial, baseline in self.stored_baselines(*NAMES).items():
            if serial in self.baselines:
                assert baseline > self.baselines[serial] - 1e-6
            if baseline is None:
                assert self.runs[serial] < BASELINE_RUNS
            else:
                assert self.runs[serial] >= BASELINE_RUNS
                self.baselines[serial] = baseline

    def stored_baselines(self, *names):
        with self.site.database.read() as connection:
            bodies = connection.scalars(select(members.c.body).where(members.c.node.in_(names)))
            histories = [History.from_member(decode_member(body)) for body in bodies]
        return {
            serial: history.series(slot).baseline
            for history in histories
            for slot, serial in history.serials.items()
        }

    def teardown(self):
        """Check that repair, release and a passing test return every node, without `--force`."""
        with self.site as site:
            for name in NAMES:
                for gpu in self.gpus(name):
                    gpu.speed = 1
                self.set_port(name, is_up=True)
                self.reboot(name)
                self.release(name)
                site.bench(name, times=2)
            drained, refused = (
                site.wait(),
                [n for n in NAMES if not node_detail(site.fleet, n).admit],
            )
        shutil.rmtree(self.folder)
        assert (drained, refused) == ({}, [])


TestCluster = pytest.mark.slow(Cluster.TestCase)
TestCluster.settings = settings(max_examples=10, stateful_step_count=40, phases=[Phase.generate])
