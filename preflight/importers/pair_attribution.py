"""Finds the nodes and switches at fault in imported pair tests, as `preflight fabric` would.

The tests are presented to the fabric analysis as a run with one rail for each workload. Hosts and
workloads get numbered aliases, since a log's names may not be valid in a run.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from statistics import median, pstdev
from typing import NamedTuple
from uuid import UUID

from preflight.analysis.fabric.attribution import build_verdict
from preflight.analysis.fabric.evidence import RailEvidence, Reference, evaluate_rails
from preflight.analysis.fabric.findings import format_partner_count, percent_below
from preflight.bench.logs.common import BANDWIDTH_UNIT
from preflight.importers.files import format_path
from preflight.importers.pair_workloads import PairOutcome, Workload
from preflight.model import hostlist
from preflight.model.base_record import clip
from preflight.model.comparisons import Alert, Comparison, Slowdown, Straggler, UnexplainedPair
from preflight.model.errors import PreflightError
from preflight.model.fabric import (
    IMPORTED_BACKEND,
    MAX_NODES,
    MAX_RAILS,
    FabricRun,
    FaultyPart,
    PairTest,
    Rail,
)
from preflight.model.report import LARGEST_VALUE, WHOLE_NODE
from preflight.model.units import format_count, format_size
from preflight.scheduler.topology import Switches

MIN_PAIRS = 3  # to measure the spread

_SYMPTOMS = {"ok": "slow", "failed": "failed", "wrong": "wrong values"}

# The parts of the fabric analysis's messages that must be translated back or removed.
_HOST_ALIASES = re.compile(r"host_(?:\d+|\[[\d,-]+\])")
_RAIL_ALIASES = re.compile(r"(?:on )?rails? (workload_\d+(?:, workload_\d+)*)")
_SPEEDS = re.compile(r" \([^()]* GB/s\)")
_OVERSUBSCRIPTION_ADVICE = re.compile(r" [^.]*--oversubscription[^.]*\.")


@dataclass
class PairFindings:
    """What the analysis of the pair tests found."""

    stragglers: list[Straggler] = field(default_factory=list)
    suspects: list[Straggler] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    stray_pairs: list[UnexplainedPair] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def list_hosts(workloads: Sequence[Workload]) -> list[str]:
    """List the hosts that these workloads ran on."""
    return sorted({host for workload in workloads for pair in workload.pairs for host in pair})


def evaluate_pairs(
    workloads: Sequence[Workload], switches: Switches, min_loss_pct: float
) -> PairFindings:
    """Run the fabric analysis on the workloads, and report its findings with their real names."""
    hosts, findings = list_hosts(workloads), PairFindings()
    if len(hosts) > MAX_NODES:
        raise PreflightError(f"pairs of more than {MAX_NODES:,} nodes; pass fewer logs at a time")
    aliases = {host: f"host_{number:05}" for number, host in enumerate(hosts)}
    for start in range(0, len(workloads), MAX_RAILS):
        batch = workloads[start : start + MAX_RAILS]
        run = _as_fabric_run(batch, aliases, switches)
        evidence = evaluate_rails(run, min_loss_pct)
        verdict = build_verdict(run, evidence)
        rails = {e.rail.name: _WorkloadResults(w, e) for w, e in zip(batch, evidence, strict=True)}
        for finding in (*verdict.culprits, *verdict.inconclusive):
            is_proven = finding in verdict.culprits
            if finding.node:
                target = findings.stragglers if is_proven else findings.suspects
                (node,) = _real_names(finding.node, hosts)
                target += [rails[name].straggler(node, is_proven) for name in finding.rails]
            elif is_proven:
                findings.alerts.append(_alert(finding, rails, hosts))
            else:
                findings.notes.append(f"Inconclusive: {_alert(finding, rails, hosts).message}")
        findings.comparisons += [rail.comparison() for rail in rails.values()]
        findings.stray_pairs += [stray for rail in rails.values() for stray in rail.strays()]
    return findings


def _as_fabric_run(
    workloads: Sequence[Workload], aliases: dict[str, str], switches: Switches
) -> FabricRun:
    def convert_tests(workload: Workload) -> Iterator[PairTest]:
        for test in workload.tests:
            first, second = (aliases[host] for host in test.pair)
            yield PairTest(1, first, second, test.outcome, _invert_if_time(workload, test.value))

    return FabricRun(
        schema=1,
        id=UUID(int=0),
        time=datetime.now(timezone.utc),
        backend=IMPORTED_BACKEND,
        bytes=1,  # each workload has its own
        nodes=list(aliases.values()),
        switches={aliases[host]: above for host, above in switches.items()},
        rails=[
            Rail(name=f"workload_{number}", tests=list(convert_tests(workload)))
            for number, workload in enumerate(workloads)
        ],
    )


def _invert_if_time(workload: Workload, value: float) -> float:
    """Convert a time to a speed, or back. A value of which more is better stays as it is."""
    return min(1 / value, LARGEST_VALUE) if value and workload.key.better == "lower" else value


def _real_names(aliases: str, hosts: Sequence[str]) -> list[str]:
    return [hosts[int(alias.removeprefix("host_"))] for alias in hostlist.expand(aliases)]


def _alert(
    finding: FaultyPart, rails: dict[str, "_WorkloadResults"], hosts: Sequence[str]
) -> Alert:
    """Turn a finding about a switch or the fabric into an alert, with real names in its text."""
    keys = [rails[name].workload.key for name in finding.rails]
    text = f"{finding}. {_OVERSUBSCRIPTION_ADVICE.sub('', finding.remedy)}"
    if [key.unit for key in keys] != [BANDWIDTH_UNIT]:
        text = _SPEEDS.sub("", text)
    text = _HOST_ALIASES.sub(lambda match: hostlist.fold(_real_names(match[0], hosts)), text)
    text = _RAIL_ALIASES.sub(
        lambda match: "in " + " and ".join(rails[name].title for name in match[1].split(", ")), text
    )
    return Alert(
        metric=", ".join(dict.fromkeys(key.metric for key in keys)),
        nodes=hostlist.fold(_real_names(finding.nodes, hosts)),
        loss_pct=finding.loss_pct,
        message=text,
    )


class _GradedTest(NamedTuple):
    test: PairOutcome
    speed: float
    expected: float  # may be less across leaves than within one
    is_bad: bool
    is_stray: bool


class _WorkloadResults:
    """One workload's tests, graded by the fabric analysis and reported in their own unit."""

    def __init__(self, workload: Workload, evidence: RailEvidence) -> None:
        self.workload, self._reference = workload, evidence.reference
        columns = (evidence.gbs, evidence.expected_gbs, evidence.is_bad, evidence.is_stray)
        rows = zip(workload.tests, *(column.tolist() for column in columns), strict=True)
        self._tests = [_GradedTest(*row) for row in rows]

    @property
    def title(self) -> str:
        """The workload's name in messages, as in "allreduce.busbw with 16 ranks"."""
        key = self.workload.key
        title = key.metric
        if key.component != WHOLE_NODE:
            title += f" on {key.component}"
        if ranks := dict(key.params).get("ranks"):
            title += f" with {ranks} ranks"
        return title

    def straggler(self, node: str, is_proven: bool) -> Straggler:
        """Describe a node by its bad tests in this workload."""
        key = self.workload.key
        graded = [t for t in self._tests if t.is_bad and node in t.test.pair]
        timed = [t for t in graded if t.speed] or graded
        speed, expected = median(t.speed for t in timed), median(t.expected for t in timed)

        bad_tests = [t.test for t in graded]
        partners = {host for pair in self.workload.pairs if node in pair for host in pair} - {node}
        bad_partners = {host for test in bad_tests for host in test.pair} - {node}
        outcomes = {test.outcome for test in bad_tests}
        symptoms = " or ".join(text for outcome, text in _SYMPTOMS.items() if outcome in outcomes)
        evidence = (
            f"{symptoms} with {format_partner_count(bad_partners, partners)} "
            f"({clip(hostlist.fold(bad_partners))}) in {self.title}"
        )
        if failed := [test.result for test in bad_tests if test.outcome != "ok"]:
            evidence += f"; for example: {failed[0].cause} ({format_path(failed[0].file)})"
        return Straggler(
            node=node,
            component=key.component,
            metric=key.metric,
            loss_pct=percent_below(speed, expected),
            value=_invert_if_time(self.workload, speed),
            expected=_invert_if_time(self.workload, expected),
            unit=key.unit,
            reference="partners",
            peers=len(partners),
            confirmed=is_proven,
            blocks=is_proven,
            evidence=evidence,
        )

    def comparison(self) -> Comparison:
        """Summarise the workload's typical value, spread and margin."""
        workload, key = self.workload, self.workload.key
        good = [test.speed / test.expected for test in self._tests if not test.is_bad]
        typical, slow_below = self._reference or Reference(0, 0)
        has_spread = bool(good) and len(workload.pairs) >= MIN_PAIRS
        details = [
            format_count(len(workload.pairs), "pair"),
            key.component != WHOLE_NODE and key.component,
            key.gpu_model,
            workload.size and format_size(workload.size),
            *(f"{name}={value}" for name, value in key.params),
        ]
        return Comparison(
            metric=key.metric,
            workload=", ".join(str(detail) for detail in details if detail),
            unit=key.unit,
            nodes=len(list_hosts([workload])),
            parts=len(workload.pairs),
            typical=_invert_if_time(workload, typical),
            spread_pct=round(100 * pstdev(good), 2) if has_spread else None,
            margin_pct=percent_below(slow_below, typical) if has_spread else None,
        )

    def strays(self) -> list[UnexplainedPair]:
        """List the bad tests that no suspect explains, the worst first."""
        by_speed = sorted(self._tests, key=lambda graded: graded.speed)
        return [self._describe_stray(graded) for graded in by_speed if graded.is_stray]

    def _describe_stray(self, graded: _GradedTest) -> UnexplainedPair:
        key, test, speeds = self.workload.key, graded.test, (graded.speed, graded.expected)
        value, expected = (_invert_if_time(self.workload, speed) for speed in speeds)
        loss_pct = percent_below(*speeds)
        slowdown = Slowdown.of(key.metric, key.unit, value, expected, loss_pct)
        return UnexplainedPair(
            nodes=test.pair,
            test=self.title,
            outcome="slow" if test.outcome == "ok" else test.outcome,
            loss_pct=loss_pct,
            message=str(slowdown) if test.outcome == "ok" else test.outcome,
            file=format_path(test.result.file),
            cause=None if test.outcome == "ok" else test.result.cause,
        )
