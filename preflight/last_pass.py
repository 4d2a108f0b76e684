"""A pass that found no fault, kept so that a prolog need only see that nothing has changed."""

import threading
from dataclasses import replace
from uuid import uuid4

from preflight.checks.base import Node
from preflight.checks.catalogue import run_checks
from preflight.facts import Facts
from preflight.leeway import CONSTANT, Rules
from preflight.machine import Machine
from preflight.machine.constants import Constants, Tripwire
from preflight.machine.trail import Trail
from preflight.machine.watch import Step, by_device
from preflight.model import Report, Status
from preflight.readings import Gap, known

LONG_AFTER_SECONDS = 1e7


class LastPass:
    def __init__(
        self,
        machine: Machine,
        facts: Facts,
        report: Report,
        full_pass: Facts | None,
        steps: list[list[Step]],
    ) -> None:
        self.full_pass = full_pass  # whose commands' answers it rests on
        self._machine, self._facts, self._report, self._steps = machine, facts, report, steps
        # A record of the kernel log is news only once, so no change may be forgotten or overtaken.
        self._lock, self._stands = threading.Lock(), True

    def renewed(self) -> tuple[Facts, Report] | None:
        """The same facts and findings as of now, or None if the node must be looked at afresh."""
        with self._lock:
            time, sequence = self._machine.now(), self._machine.sequence()
            self._stands = self._stands and self._machine.memory.watch.all_hold(self._steps)
            if not self._stands:
                return None
        uptime, passed = self._report.uptime, max(sequence - self._facts.sequence, 0) / 1e6
        news = {"id": uuid4(), "time": time, "seq": sequence, "uptime": uptime and uptime + passed}
        return replace(self._facts, time=time, sequence=sequence), self._report.model_copy(
            update=news
        )


def remember(
    machine: Machine, node: Node, report: Report, full_pass: Facts | None
) -> LastPass | None:
    """None if a check fails, or would in time: a leak, a reset or a link may only be settling."""
    trail, machine.trail = machine.trail, None
    if trail is None or report.verdict is Status.FAIL:
        return None
    if any(finding.status is Status.FAIL for finding in run_checks(_long_after(node))):
        return None
    steps, constants = _steps(trail, Rules(node, report.findings))
    if not machine.memory.watch.all_hold(by_device(constants)):
        return None
    return LastPass(machine, node.facts, report, full_pass, by_device([*steps, *constants]))


def _steps(trail: Trail, rules: Rules) -> tuple[list[Step], list[Step]]:
    """One for each thing that may change, and one for each device's constants."""
    steps: list[Step] = []
    constants: dict[str, tuple[str, Constants]] = {}
    tripwire = Tripwire()
    for sight, holds in trail.tests(rules.matters, rules.leeway_of):
        found = CONSTANT.fullmatch(sight.path)
        if found and sight.verb != "link" and not isinstance(sight.seen, Gap):
            owner = found[found.lastindex or 0]
            if owner not in constants:
                constants[owner] = sight.path, Constants(tripwire)
            constants[owner][1].add(sight.verb, sight.location, holds)
        else:
            steps.append((sight.path, holds))
    return steps, list(constants.values())


def _long_after(node: Node) -> Node:
    """The node, if only its clocks were to move."""
    facts = replace(node.facts, sequence=node.facts.sequence + int(LONG_AFTER_SECONDS * 1e6))
    if (host := known(facts.host)) and (uptime := known(host.uptime)) is not None:
        facts = replace(facts, host=replace(host, uptime=uptime + LONG_AFTER_SECONDS))
    if (log := known(facts.kernel_log)) and log.clock is not None:
        facts = replace(facts, kernel_log=replace(log, clock=log.clock + LONG_AFTER_SECONDS))
    return Node(facts, node.profile, [node.facts])
