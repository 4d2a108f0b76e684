"""Writes a simulated node's kernel log, and runs the kernel checks on a log's text."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from preflight.checks.base import Node
from preflight.checks.catalogue import run_checks
from preflight.checks.facts import gather_facts
from preflight.checks.kernel.probe import MachineWithLog, probe_kernel_log
from preflight.checks.kernel.rules import drivers
from preflight.machine import open_machine
from preflight.model.profile import Profile
from preflight.simulate.node import make_node
from tests.support.checking import assert_actions

RULES = [rule for driver in drivers() for rule in driver.rules]


class KernelRingBuffer:
    """A simulated node's /dev/kmsg."""

    def __init__(self, node):
        self.node, self.records, self.count = node, [], 0
        self.log("Linux version 6.8.0-60-generic", at=0)

    def log(self, *lines, at=100, priority=6):
        """Append lines, stamped `at` seconds after boot."""
        for line in lines:
            self.records.append(f"{priority},{self.count},{int(at * 1e6)},-;{line}")
            self.count += 1
        self.node.write("/dev", {"kmsg": "\n".join(self.records)})

    def wrap(self, unread=0):
        """Overwrite all records, and lose `unread` more that nobody has read."""
        self.records.clear()
        self.count += unread
        self.log("audit: backlog limit exceeded", at=200)


@cache
def _small_node():
    with TemporaryDirectory() as folder:
        machine = open_machine(make_node(Path(folder), gpus=1, nics=1).root)
        return machine, gather_facts(machine)


def findings_in_log(log):
    """Return the findings of a log that are problems, fast enough for a property test."""
    machine, facts = _small_node()
    kernel_log = probe_kernel_log(MachineWithLog(machine, log.encode()), None)
    findings = run_checks(Node(replace(facts, kernel_log=kernel_log), Profile()), ["kernel"])
    assert_actions(findings)
    return [finding for finding in findings if finding.status.is_problem]


def problems_in_log(log):
    """Return {(area, component): status} for a log's problems."""
    return {
        (finding.check.removeprefix("kernel."), finding.component): finding.status.value
        for finding in findings_in_log(log)
    }
