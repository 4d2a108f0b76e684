"""Each node's recent runs, filed under the cohorts that its parts are compared in."""

import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, delete, exists, select, text, update

from preflight.analysis.checksums import checksum_cohort, checksum_row
from preflight.analysis.columns import Member, Software
from preflight.analysis.runs import row_of, series_of
from preflight.analysis.series import (
    Cohort,
    by_cohort,
    digest,
    extend,
    judged_of,
    summarise,
    versions_of,
)
from preflight.model import Checksum, Inventory, Measurement, Report
from preflight.policy.evidence import CHECKSUMS
from preflight_server.store.member_text import from_text, gist_text, to_text
from preflight_server.store.sql import among, upsert
from preflight_server.store.tables import cohorts, members, suspects

COHORT = TypeAdapter(Cohort)
CHECKSUM = "checksum"
# For one node. Beyond either, what it measured longest ago is forgotten.
MOST_COHORTS = 128
MOST_PARTS = 4096  # a part counts once in each cohort

_NODE, _IDS = bindparam("name", type_=members.c.node.type), among(cohorts.c.id, "ids")
_FILES = select(members.c.cohort, members.c.workload, members.c.purpose, members.c.body).where(
    members.c.node == _NODE
)
_SUSPECTED = select(suspects.c.cohort, suspects.c.component).where(suspects.c.node == _NODE)
_NEW_COHORT = text(
    "INSERT INTO cohorts (id, birth, purpose, is_simulated, definition, changes, changes_judged, "
    "last_removal, saves) VALUES (:id, :birth, :purpose, :is_simulated, :definition, 0, 0, 0, 0) "
    "ON CONFLICT (id) DO NOTHING"
)
_CHANGE = update(cohorts).where(_IDS).values(changes=cohorts.c.changes + 1)
_CHANGES = select(cohorts.c.id, cohorts.c.changes).where(_IDS)


@dataclass
class File:
    """What is remembered of one node in one cohort."""

    workload: str
    purpose: str
    software: Software
    rows: dict[str, Sequence[float]] = field(default_factory=dict)  # by component; time first
    definition: str | None = None  # of a cohort that may be new

    @property
    def work(self) -> tuple[str, str]:
        """A part does it in only one cohort at a time."""
        return self.workload, self.purpose


Files = dict[str, File]  # by cohort
Part = tuple[str, str]  # cohort and component


def record(
    connection: Connection, report: Report, news: set[str], inventory: Inventory | None, now: float
) -> None:
    """Files the measurements and checksums that are in `news`, to be judged later. A part that
    moves to another cohort, as with new hardware, starts afresh there. It leaves the old one at
    once, unless it is a suspect there.
    """
    measurements = [each for each in report.measurements if each.metric in news]
    checksums = report.checksums if CHECKSUMS in news else []
    if not measurements and not checksums:
        return
    files = _load(connection, report.node)
    stored = set(files)
    measured = _add_speeds(files, report.node, measurements, inventory, report.simulated, now)
    measured |= _add_checksums(files, checksums, inventory, report.simulated, now)
    done = {(files[cohort].work, component) for cohort, component in measured}
    parts = [(cohort, component) for cohort, file in files.items() for component in file.rows]
    gone = {part for part in parts if (files[part[0]].work, part[1]) in done} - measured
    if gone or len(parts) > MOST_PARTS or len(files) > MOST_COHORTS:
        suspected = set(connection.execute(_SUSPECTED, {"name": report.node}).tuples())
        gone -= suspected
        gone |= _overflow(files, [part for part in parts if part not in gone], suspected)
    for cohort, component in gone:
        del files[cohort].rows[component]
    changed = {cohort: files[cohort] for cohort, _ in measured | gone}
    new = [
        {"id": cohort, "birth": uuid.uuid4().hex, "purpose": f.purpose, "definition": f.definition}
        | {"is_simulated": report.simulated}
        for cohort, f in changed.items()
        if cohort not in stored and f.rows
    ]
    if new:
        connection.execute(_NEW_COHORT, new)
    _save(connection, report.node, {c: f for c, f in changed.items() if f.rows or c in stored})


def forget(connection: Connection, node: str, only_simulated: bool = False) -> None:
    query = select(members.c.cohort).where(members.c.node == node)
    if only_simulated:
        query = query.join(cohorts, members.c.cohort == cohorts.c.id).where(cohorts.c.is_simulated)
    theirs = connection.scalars(query).all()
    connection.execute(
        delete(suspects).where(suspects.c.node == node, suspects.c.cohort.in_(theirs))
    )
    _leave(connection, node, theirs)


def retire_outdated_suspects(connection: Connection, node: str, cohort: str) -> bool:
    """A suspect whose workload or hardware has changed can never pass its old test again. Once
    its new `cohort` has judged it, that judgement stands alone. Says whether there were any.
    """
    files, changed = _load(connection, node), {}
    newer = files[cohort]
    for old, component in connection.execute(_SUSPECTED, {"name": node}).all():
        file, run = files[old], newer.rows.get(component)
        if file.purpose == newer.purpose and run and run[0] > file.rows[component][0]:
            del file.rows[component]
            changed[old] = file
            connection.execute(
                delete(suspects).filter_by(cohort=old, node=node, component=component)
            )
    _save(connection, node, changed)
    return bool(changed)


def _add_speeds(
    files: Files,
    node: str,
    measurements: Iterable[Measurement],
    inventory: Inventory | None,
    simulated: bool,
    now: float,
) -> set[Part]:
    measured = set()
    for cohort, theirs in by_cohort(judged_of(measurements), inventory, simulated).items():
        versions = versions_of(theirs[0], inventory)
        if cohort.id not in files:
            # A quick run cannot answer for a sustained one, nor a made-up run for a real one.
            purpose = digest([cohort.metric, cohort.params.get("level") == "sustained", simulated])
            software, definition = Software(versions, versions), COHORT.dump_json(cohort).decode()
            files[cohort.id] = File(cohort.workload, purpose, software, definition=definition)
        file = files[cohort.id]
        for each in theirs:
            row, run = file.rows.get(each.component), summarise(cohort, each.samples, now)
            before = series_of(node, each.component, row, file.software) if row else None
            file.rows[each.component] = row_of(extend(before, node, each.component, run, versions))
            measured.add((cohort.id, each.component))
        file.software = Software(versions, file.software.at_first)
    return measured


def _add_checksums(
    files: Files,
    checksums: Iterable[Checksum],
    inventory: Inventory | None,
    simulated: bool,
    now: float,
) -> set[Part]:
    measured, purpose = set(), digest([CHECKSUM, simulated])
    for component, checksum in {each.component: each for each in checksums}.items():
        cohort = checksum_cohort(checksum, inventory, simulated)
        rows = files.setdefault(cohort, File(CHECKSUM, purpose, Software({}, {}))).rows
        rows[component] = checksum_row(checksum, rows.get(component), now)
        measured.add((cohort, component))
    return measured


def _overflow(files: Files, parts: Iterable[Part], suspected: Collection[Part]) -> set[Part]:
    """Suspects stay, so that no node is cleared by measuring other things."""
    kept, room, over = set[str](), MOST_PARTS, set()
    for part in sorted(parts, key=lambda p: (p not in suspected, -files[p[0]].rows[p[1]][0])):
        if room and (part[0] in kept or len(kept) < MOST_COHORTS):
            kept.add(part[0])
            room -= 1
        else:
            over.add(part)
    return over


def _load(connection: Connection, node: str) -> Files:
    files = {}
    for cohort, workload, purpose, body in connection.execute(_FILES, {"name": node}).all():
        member = from_text(body)
        rows = dict(zip(member.components, member.numbers.tolist(), strict=True))
        files[cohort] = File(workload, purpose, member.software, rows)
    return files


def _save(connection: Connection, node: str, files: Mapping[str, File]) -> None:
    _leave(connection, node, [cohort for cohort, file in files.items() if not file.rows])
    ids = [cohort for cohort, file in files.items() if file.rows]
    if not ids:
        return
    connection.execute(_CHANGE, {"ids": ids})
    rows = []
    for cohort, changes in connection.execute(_CHANGES, {"ids": ids}).all():
        file = files[cohort]
        times = [row[0] for row in file.rows.values()]
        numbers = np.array(list(file.rows.values()))
        rows.append(
            {
                "node": node,
                "cohort": cohort,
                "workload": file.workload,
                "purpose": file.purpose,
                "last_change": changes,
                "oldest_at": min(times),
                "newest_at": max(times),
                "gist": None if file.workload == CHECKSUM else gist_text(node, file.rows.values()),
                "body": to_text(Member(node, tuple(file.rows), file.software, numbers)),
            }
        )
    upsert(connection, members, rows)


def _leave(connection: Connection, node: str, ids: Sequence[str]) -> None:
    if not ids:
        return
    is_its = (members.c.node == node) & among(members.c.cohort, "ids")
    is_empty = ~exists().where(members.c.cohort == cohorts.c.id)
    for statement in (
        delete(members).where(is_its),
        delete(cohorts).where(_IDS, is_empty),
        _CHANGE.values(last_removal=cohorts.c.changes + 1),
    ):
        connection.execute(statement, {"ids": ids})


dismiss = rebaseline = forget
