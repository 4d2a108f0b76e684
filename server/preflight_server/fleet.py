"""The fleet as one server process sees it, and the questions that can be asked of it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from sqlalchemy import Connection

from preflight.analysis.conclusions import Drift, Judgement, Straggler
from preflight.analysis.drift import find_drift
from preflight.api import NodeDetail
from preflight.model import Inventory, Report, benchmark_of
from preflight.policy.recovery import wants_retest
from preflight.policy.sightings import with_passes
from preflight.settings import Settings
from preflight.units import moment
from preflight_server.draining.status import status_of
from preflight_server.priority import AdmissionPriority
from preflight_server.store import (
    fabric_alerts,
    history,
    judgements,
    nodes,
    services,
    uptime,
)
from preflight_server.store.database import Database
from preflight_server.store.paces import Paces
from preflight_server.store.profiles import Directory
from preflight_server.updates.ingest import Context, ReusedIdError, Taken, take_in
from preflight_server.updates.review import review

NODES_AT_ONCE = 200
CLOCK_STEP_SECONDS = 5


class Fleet:
    def __init__(
        self, database: Database, settings: Settings, clock: Callable[[], float] | None = None
    ) -> None:
        self.database, self.settings, self.clock = database, settings, clock or database.clock
        self.profiles, self.priority = Directory(), AdmissionPriority()
        self.paces = Paces(database)
        self._reviewed_at = 0.0

    def start(self) -> None:
        """Derive the verdicts that a migration has left out, before any is asked for."""
        with self.database.write() as connection:
            review(connection, services.without_verdict(connection), self.settings, self.clock())

    def ingest(self, report: Report) -> Taken:
        with self.database.write() as connection:
            return self.take_in_one(connection, report)

    def take_in(
        self, connection: Connection, drafts: Sequence[history.Draft]
    ) -> list[Taken | ReusedIdError]:
        context = Context(self.settings, self.profiles, self.clock(), self.priority.give_way)
        return take_in(connection, drafts, context)

    def take_in_one(self, connection: Connection, report: Report) -> Taken:
        (outcome,) = self.take_in(connection, [history.Draft.of(report)])
        if isinstance(outcome, ReusedIdError):
            raise outcome
        return outcome

    def review_due(self) -> bool:
        """Time alone makes a node unknown, and ends a silence or a boot's grace.

        Says whether more nodes are waiting.
        """
        before, self._reviewed_at = self._reviewed_at, self.clock()
        if self._reviewed_at < before - CLOCK_STEP_SECONDS:  # silences may have ended too soon
            with self.database.write() as connection:
                services.review_all(connection)
        with self.database.read() as connection:
            now = uptime.seconds_up(connection, self.clock())
            due = services.due_for_review(connection, now, NODES_AT_ONCE)
        if due:
            with self.database.write() as connection:
                review(connection, due, self.settings, self.clock())
        return len(due) == NODES_AT_ONCE

    def names(self, after: str = "", limit: int | None = None) -> list[str]:
        with self.database.read() as connection:
            return nodes.names(connection, after, limit)

    def every_name(self) -> set[str]:
        """Return the names that are listed, and those of retired nodes."""
        with self.database.read() as connection:
            return nodes.all_names(connection) | nodes.retired(connection)

    def knows(self, name: str) -> bool:
        with self.database.read() as connection:
            return nodes.exists(connection, name)

    def detail(self, name: str) -> NodeDetail:
        """With its results and every finding, where `details` has only the problems."""
        with self.database.read() as connection:
            (node,) = self._details(connection, [name])
            sightings = nodes.load(connection, [name])[name].evidence.sightings
            reports = history.load(connection, [each.report for each in sightings])
            results = judgements.results_of(connection, [name])[name]
        # A benchmark's `pass` says only that it ran, which misleads beside a slow figure.
        slow = {(benchmark_of(each.metric), each.component) for each in node.stragglers}
        findings = [
            finding
            for finding in with_passes(node.findings, sightings, reports)
            if finding.status.is_problem or (finding.check, finding.component) not in slow
        ]
        return node.model_copy(update={"findings": findings, "results": results})

    def details(self, names: Sequence[str]) -> Iterator[NodeDetail]:
        for batch in _batches(names):
            with self.database.read() as connection:
                found = list(self._details(connection, batch))
            yield from found

    def judgement(self) -> Judgement:
        with self.database.read() as connection:
            judgement = judgements.overall(connection)
            fabric = fabric_alerts.load(connection, self.clock())
        alerts = [*(each.alert for each in fabric), *judgement.alerts]
        simulated = judgement.simulated or any(each.trial.simulated for each in fabric)
        return judgement.model_copy(update={"alerts": alerts, "simulated": simulated})

    def drift(self) -> list[Drift]:
        with self.database.read() as connection:
            return find_drift(nodes.by_configuration(connection))

    def _details(self, connection: Connection, names: Sequence[str]) -> Iterator[NodeDetail]:
        wall_time, settings = self.clock(), self.settings
        now, records = uptime.seconds_up(connection, wall_time), services.load(connection, names)
        suspects_of = judgements.suspects_of(connection, names)
        for name, stored in nodes.load(connection, names).items():
            evidence, suspects, record = stored.evidence, suspects_of[name], records[name]
            verdict = record.verdict(evidence.heard_at, now, wall_time, settings).brief()
            is_asked = evidence.overrides.wants_retest
            yield NodeDetail(
                name=name,
                state=verdict.state,
                admit=verdict.admits(),
                reasons=verdict.reasons,
                problems=list(verdict.problems),
                simulated=verdict.simulated,
                last_report=None
                if stored.last_report_at is None
                else moment(stored.last_report_at),
                hardware=_hardware(evidence.inventory),
                results=[],
                inventory=evidence.inventory,
                findings=evidence.findings,
                stragglers=[each for each in suspects if isinstance(each, Straggler)],
                retest=is_asked or wants_retest(record.drain_state, record.assessment, settings),
                drain=status_of(name, record, wall_time, settings),
                silences=list(evidence.overrides.silences),
                retired=evidence.overrides.is_retired,
            )


def _batches(names: Sequence[str]) -> Iterator[Sequence[str]]:
    return (names[start : start + NODES_AT_ONCE] for start in range(0, len(names), NODES_AT_ONCE))


def _hardware(inventory: Inventory | None) -> str:
    if inventory is None:
        return ""
    models = Counter(gpu.model or "GPU" for gpu in inventory.gpus)
    return ", ".join(f"{count} x {model}" for model, count in models.items()) or "no GPU"
