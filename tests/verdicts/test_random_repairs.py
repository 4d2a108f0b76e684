"""The rules of repair hold through random faults, jobs, administrators, outages and crashes.

`MemorySlurm.reboot` fails the test if the node is busy, or is not under Preflight's own drain.
"""

import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from preflight.model.operator_overrides import Block
from preflight_server.draining.overview import reset_budget
from tests.support.draining import MemorySlurm
from tests.support.repairing import RepairingSite

NAMES, THEIRS = ("n001", "n002", "n003"), "ada is working on it"
MAX_REPAIRS, MAX_REBOOTS, DAY = 1, 2, 86400
names, jobs = st.sampled_from(NAMES), st.sampled_from([None, "running", "suspended"])


class Repairs(RuleBasedStateMachine):
    """Counts each node's reboots until it is healthy a day later, or an operator returns it."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.site = RepairingSite(self.folder, max_repairs=MAX_REPAIRS, drain_at_least=2)
        self.slurm, self.blocked, self.released = self.site.slurm, set(), set()
        self.reboots, self.rebooted_at, self.untested = Counter(), {}, set()
        self._reboot, self._undrain = self.slurm.reboot, self.slurm.undrain
        self.slurm.reboot, self.slurm.undrain = self.on_reboot, self.on_undrain

    def on_reboot(self, name, reason):
        self.reboots[name] += 1
        self.rebooted_at[name] = self.site.now
        self.untested.add(name)
        self.released.discard(name)
        assert self.reboots[name] <= MAX_REBOOTS
        assert name in self.site.lost
        assert name not in self.blocked
        assert not self.site.page.budget.tripped_at
        self._reboot(name, reason)

    def on_undrain(self, names):
        for name in names:
            assert self.slurm.state[name].reason != THEIRS
            assert name not in self.site.lost
            assert name not in self.untested
            if name in self.released:
                self.reboots[name] = 0
        self._undrain(names)

    def forget_old_reboots(self):
        for name, time in self.rebooted_at.items():
            is_out = self.slurm.state[name].reason not in ("", THEIRS)
            if self.site.now - time > DAY and not (is_out or name in self.site.lost):
                self.reboots[name] = 0

    def is_up(self, name):
        return "DOWN" not in self.slurm.state[name].flags

    # The nodes

    @initialize(job=jobs)
    def begin_with_two_drained(self, job):
        self.change_job("n001", job)
        self.site.lose_gpu("n001", "n002")
        self.site.wait()

    @rule(some=st.sets(names, min_size=1))
    def lose_gpus(self, some):
        self.site.lose_gpu(*filter(self.is_up, sorted(some)))

    @rule(is_cured=st.booleans(), rounds=st.integers(1, 3))
    def come_back(self, is_cured, rounds):
        for _ in range(rounds):
            for name in NAMES:
                if not self.is_up(name):
                    self.site.boot(name, is_cured)
            self.time_passes()

    @rule(name=names)
    def miss_resume_timeout(self, name):
        if self.slurm.is_rebooting(name) and self.slurm.state[name].reason != THEIRS:
            self.slurm.time_out(name)

    @rule()
    def pass_tests(self):
        for name in filter(self.is_up, sorted(set(NAMES) - self.site.lost.keys())):
            self.site.pass_tests(name, benchmarks=0)
            self.untested.discard(name)
            self.site.pass_tests(name)

    @rule(name=names, job=jobs)
    def change_job(self, name, job):
        if self.is_up(name):
            self.slurm.occupy(name, job == "running")
            self.slurm.suspended -= {name}
            self.slurm.suspended |= {name} if job == "suspended" else set()

    # People

    @rule(name=names)
    def take_over_or_resume(self, name):
        self.untested.discard(name)  # it is theirs to return
        self.slurm.set(name, "" if self.slurm.state[name].reason == THEIRS else THEIRS)

    @rule()
    def take_over_just_before_a_repair(self):
        def read_after_takeover(names=()):
            for name in list(names)[:1]:  # the reconciler, which names none, has not seen it
                self.take_over_or_resume(name)
            return MemorySlurm.nodes(self.slurm, names)

        self.slurm.nodes = read_after_takeover
        self.time_passes()
        del self.slurm.nodes

    @rule(name=names)
    def block_or_release(self, name):
        if name in self.blocked:
            before = len(self.site.tried(name))
            self.site.operator(name).release("done")
            self.reboots[name] -= before - len(self.site.tried(name))  # an aborted one is forgiven
            self.released.add(name)
        else:
            self.site.operator(name).block(Block(by="ada", reason=""))
        self.blocked ^= {name}

    @rule()
    def reset_budget(self):
        reset_budget(self.site.fleet, "ada")

    # The server

    @rule()
    def time_passes(self):
        self.site.settle(*filter(self.is_up, NAMES))

    @rule()
    def two_days_pass(self):
        self.site.wait(2 * DAY)

    @rule(is_delivered=st.booleans())
    def crash(self, is_delivered):
        self.site.crash_at_reboot(is_delivered)

    @invariant()
    def few_are_in_repair_and_every_reboot_is_on_record(self):
        self.forget_old_reboots()
        listed = {drain.node: drain.repairs for drain in self.site.page.drains}
        assert sum(a.is_active for attempts in listed.values() for a in attempts) <= MAX_REPAIRS
        for name in NAMES:
            if self.reboots[name] and name in self.site.lost:
                assert len(listed[name]) >= self.reboots[name]

    def teardown(self):
        self.site.close()
        shutil.rmtree(self.folder)


TestRepairs = pytest.mark.slow(Repairs.TestCase)
TestRepairs.settings = settings(max_examples=20, stateful_step_count=20, phases=[Phase.generate])
