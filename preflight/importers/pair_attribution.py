"""Puts other people's pair tests to the attribution of `preflight fabric`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from statistics import median, pstdev
from typing import NamedTuple
from uuid import UUID

from preflight.analysis.fabric.attribution import verdict_of
from preflight.analysis.fabric.evidence import RailEvidence, Reference, evidence_of
from preflight.bench.logs.run import BANDWIDTH
from preflight.importers.csv_results import LARGEST_VALUE
from preflight.importers.files import shown
from preflight.importers.pair_workloads import Test, Workload
from preflight.model import hostlist
from preflight.model.comparisons import Alert, Comparison, Straggler, StrayPair
from preflight.model.errors import PreflightError
from preflight.model.fabric import (
    IMPORTED,
    MAX_NODES,
    MAX_RAILS,
    Culprit,
    FabricRun,
    PairTest,
    Rail,
)
from preflight.model.report import WHOLE_NODE, clip
from preflight.model.units import counted, size
from preflight.scheduler.topology import Switches

LEAST_PAIRS = 3  # to say what is typical

# A log's host may be called anything, so the attribution gets numbers for hosts and workloads.
_HOSTS = re.compile(r"host_(?:\d+|\[[\d,-]+\])")
_RAILS = re.compile(r"(?:on )?rails? (workload_\d+(?:, workload_\d+)*)")
_SPEEDS = re.compile(r" \([^()]* GB/s\)")
_OTHER_COMMANDS_ADVICE = re.compile(r" [^.]*--oversubscription[^.]*\.")


@dataclass
class PairFindings:
    stragglers: list[Straggler] = field(default_factory=list)
    suspects: list[Straggler] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    stray_pairs: list[StrayPair] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def hosts_of(workloads: Sequence[Workload]) -> list[str]:
    return sorted({host for each in workloads for pair in each.pairs for host in pair})


def judge_pairs(
    workloads: Sequence[Workload], switches: Switches, min_loss_pct: float
) -> PairFindings:
    hosts, found = hosts_of(workloads), PairFindings()
    if len(hosts) > MAX_NODES:
        raise PreflightError(f"pairs of more than {MAX_NODES:,} nodes; judge a part at a time")
    aliases = {host: f"host_{number:05}" for number, host in enumerate(hosts)}
    for start in range(0, len(workloads), MAX_RAILS):
        batch = workloads[start : start + MAX_RAILS]
        run = _as_run(batch, aliases, switches)
        weighed = evidence_of(run, min_loss_pct)
        verdict = verdict_of(run, weighed)
        rails = {e.rail.name: _Judged(each, e) for each, e in zip(batch, weighed, strict=True)}
        for culprit in (*verdict.culprits, *verdict.inconclusive):
            is_proven = culprit in verdict.culprits
            if culprit.node:
                named = found.stragglers if is_proven else found.suspects
                (node,) = _real_names(culprit.node, hosts)
                named += [rails[name].against(node, is_proven) for name in culprit.rails]
            elif is_proven:
                found.alerts.append(_alert(culprit, rails, hosts))
            else:
                found.notes.append(f"Inconclusive: {_alert(culprit, rails, hosts).message}")
        found.comparisons += [rail.comparison() for rail in rails.values()]
        found.stray_pairs += [stray for rail in rails.values() for stray in rail.strays()]
    return found


def _as_run(
    workloads: Sequence[Workload], aliases: dict[str, str], switches: Switches
) -> FabricRun:
    def tests_of(workload: Workload) -> Iterator[PairTest]:
        for test in workload.tests:
            first, second = (aliases[host] for host in test.pair)
            yield PairTest(1, first, second, test.outcome, _speed(workload, test.value))

    return FabricRun(
        schema=1,
        id=UUID(int=0),
        time=datetime.now(timezone.utc),
        backend=IMPORTED,
        bytes=1,  # each workload has its own
        nodes=list(aliases.values()),
        switches={aliases[host]: above for host, above in switches.items()},
        rails=[
            Rail(name=f"workload_{number}", tests=list(tests_of(workload)))
            for number, workload in enumerate(workloads)
        ],
    )


def _speed(workload: Workload, value: float) -> float:
    """A time's inverse, which also turns a speed back into a time."""
    return min(1 / value, LARGEST_VALUE) if value and workload.work.better == "lower" else value


def _real_names(aliases: str, hosts: Sequence[str]) -> list[str]:
    return [hosts[int(alias.removeprefix("host_"))] for alias in hostlist.expand(aliases)]


def _alert(culprit: Culprit, rails: dict[str, "_Judged"], hosts: Sequence[str]) -> Alert:
    works = [rails[name].workload.work for name in culprit.rails]
    text = f"{culprit}. {_OTHER_COMMANDS_ADVICE.sub('', culprit.remedy)}"
    if [work.unit for work in works] != [BANDWIDTH]:
        text = _SPEEDS.sub("", text)
    text = _HOSTS.sub(lambda found: hostlist.fold(_real_names(found[0], hosts)), text)
    text = _RAILS.sub(
        lambda found: "in " + " and ".join(rails[name].title for name in found[1].split(", ")), text
    )
    return Alert(
        metric=", ".join(dict.fromkeys(work.metric for work in works)),
        nodes=hostlist.fold(_real_names(culprit.nodes, hosts)),
        loss_pct=culprit.loss_pct,
        message=text,
    )


class _Weighed(NamedTuple):
    test: Test
    speed: float
    expected: float  # may be less across leaves than within one
    is_bad: bool
    is_stray: bool


def _loss_pct(speed: float, expected: float) -> float:
    return round(100 * (1 - speed / expected), 1) if expected else 100


class _Judged:
    """One workload, in its own unit, beside what the attribution made of it."""

    def __init__(self, workload: Workload, evidence: RailEvidence) -> None:
        self.workload, self._reference = workload, evidence.reference
        columns = (evidence.gbs, evidence.expected_gbs, evidence.is_bad, evidence.is_stray)
        rows = zip(workload.tests, *(column.tolist() for column in columns), strict=True)
        self._tests = [_Weighed(*row) for row in rows]

    @property
    def title(self) -> str:
        work = self.workload.work
        device = f" on {work.component}" * (work.component != WHOLE_NODE)
        ranks = dict(work.params).get("ranks")
        return f"{work.metric}{device}{f' with {ranks} ranks' if ranks else ''}"

    def against(self, node: str, is_proven: bool) -> Straggler:
        theirs = [each for each in self._tests if each.is_bad and node in each.test.pair]
        work, bad = self.workload.work, [each.test for each in theirs]
        met = {host for pair in self.workload.pairs if node in pair for host in pair} - {node}
        timed = [each for each in theirs if each.speed] or theirs
        speed, expected = median(t.speed for t in timed), median(t.expected for t in timed)
        how = {"ok": "slow", "failed": "failed", "wrong": "wrong values"}
        seen = " or ".join(how[each] for each in how if any(t.outcome == each for t in bad))
        partners = {host for test in bad for host in test.pair} - {node}
        share = "each" if partners == met else len(partners)
        whom = f"{share} of {len(met)} partners" if len(met) > 1 else "its only partner"
        failures = [f"{t.result.cause} ({shown(t.result.file)})" for t in bad if t.outcome != "ok"]
        return Straggler(
            node=node,
            component=work.component,
            metric=work.metric,
            loss_pct=_loss_pct(speed, expected),
            value=_speed(self.workload, speed),
            expected=_speed(self.workload, expected),
            unit=work.unit,
            reference="partners",
            peers=len(met),
            confirmed=is_proven,
            blocks=is_proven,
            evidence=f"{seen} with {whom} ({clip(hostlist.fold(partners))}) in {self.title}"
            + "".join(f"; for one: {failure}" for failure in failures[:1]),
        )

    def comparison(self) -> Comparison:
        workload, work = self.workload, self.workload.work
        good = [each.speed / each.expected for each in self._tests if not each.is_bad]
        reference = self._reference or Reference(0, 0)
        typical, margin = (
            reference.typical_gbs,
            _loss_pct(reference.slow_below_gbs, reference.typical_gbs),
        )
        can_tell = bool(good) and len(workload.pairs) >= LEAST_PAIRS
        details = [
            counted(len(workload.pairs), "pair"),
            work.component != WHOLE_NODE and work.component,
            work.gpu_model,
            workload.size and size(workload.size),
            *(f"{name}={value}" for name, value in work.params),
        ]
        return Comparison(
            metric=work.metric,
            workload=", ".join(str(detail) for detail in details if detail),
            unit=work.unit,
            nodes=len(hosts_of([workload])),
            parts=len(workload.pairs),
            typical=_speed(workload, typical),
            spread_pct=round(100 * pstdev(good), 2) if can_tell else None,
            margin_pct=margin if can_tell else None,
        )

    def strays(self) -> list[StrayPair]:
        """The worst first."""
        return [
            StrayPair(
                nodes=test.pair,
                test=self.title,
                outcome="slow" if test.outcome == "ok" else test.outcome,
                loss_pct=_loss_pct(speed, expected),
                file=shown(test.result.file),
                cause=None if test.outcome == "ok" else test.result.cause,
            )
            for test, speed, expected, _, is_stray in sorted(self._tests, key=lambda t: t.speed)
            if is_stray
        ]
