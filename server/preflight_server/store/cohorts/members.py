"""Each node's recent runs, filed under the cohorts that its parts are compared in."""

import math
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, delete, exists, select, text, update

from preflight.analysis.stragglers.baselines import History
from preflight.analysis.stragglers.checksums import checksum_cohort, checksum_row
from preflight.analysis.stragglers.cohorts import (
    Cohort,
    by_cohort,
    digest,
    judged_of,
    summarise,
    versions_of,
)
from preflight.model.comparisons import Straggler
from preflight.model.report import WHOLE_NODE, Checksum, Inventory, Measurement, Report
from preflight.model.serial_numbers import ends_of, serial_of
from preflight.policy.evidence import CHECKSUMS
from preflight_server.store.cohorts import spare_baselines, suspects
from preflight_server.store.cohorts.member_encoding import from_text, gist_text, to_text
from preflight_server.store.cohorts.spare_baselines import Part
from preflight_server.store.sql import among, upsert
from preflight_server.store.tables import cohorts, members

COHORT = TypeAdapter(Cohort)
CHECKSUM = "checksum"
# For one node. Beyond either, what it measured longest ago is forgotten.
MOST_COHORTS = 128
MOST_PARTS = 4096  # a part counts once in each cohort

_NODE, _IDS = bindparam("name", type_=members.c.node.type), among(cohorts.c.id, "ids")
_FILES = select(members.c.cohort, members.c.workload, members.c.purpose, members.c.body).where(
    members.c.node == _NODE
)
_NEW_COHORT = text(
    "INSERT INTO cohorts (id, birth, is_simulated, definition, changes, changes_judged, "
    "last_removal, saves) VALUES (:id, :birth, :is_simulated, :definition, 0, 0, 0, 0) "
    "ON CONFLICT (id) DO NOTHING"
)
_SIMULATED = select(cohorts.c.id).where(_IDS, cohorts.c.is_simulated)
_CHANGE = update(cohorts).where(_IDS).values(changes=cohorts.c.changes + 1)
_CHANGES = select(cohorts.c.id, cohorts.c.changes).where(_IDS)


@dataclass
class File:
    """What is remembered of one node in one cohort."""

    workload: str
    purpose: str
    history: History = field(default_factory=History)
    definition: str | None = None  # of a cohort that may be new


Files = dict[str, File]  # by cohort


def record(
    connection: Connection, report: Report, news: set[str], inventory: Inventory | None, now: float
) -> None:
    """File the measurements and checksums that are in `news`, to be judged later.

    A part leaves its cohort when its hardware changes. A suspect also leaves when it does the
    same test another way, as with a new engine, and takes any block along.
    """
    measurements = [each for each in report.measurements if each.metric in news]
    checksums = report.checksums if CHECKSUMS in news else []
    if not measurements and not checksums:
        return
    node, files = report.node, _load(connection, report.node)
    stored, before = set(files), _parts(files)
    # The uptime clock can stand still, and a run must be later than the last to end a block.
    last = max((row[0] for f in files.values() for row in f.history.rows.values()), default=-1)
    now = max(now, math.nextafter(last, math.inf))
    measured = _add_speeds(connection, files, report, measurements, inventory, now)
    measured |= _add_checksums(files, checksums, inventory, report.simulated, now)
    successors = _successors(files, before, measured, inventory)
    successors = _leaving(connection, node, files, successors) if successors else {}
    suspects.carry_over(connection, node, successors)
    gone, parts = set(successors), _parts(files).difference(successors)
    _keep_baselines(connection, node, files, gone)
    if len(parts) > MOST_PARTS or len(files) > MOST_COHORTS:
        gone |= _overflow(files, parts, suspects.of_node(connection, node).keys())
    for cohort, component in gone:
        files[cohort].history.remove([component])
    changed = {cohort: files[cohort] for cohort, _ in measured | gone}
    new = [
        {"id": cohort, "birth": uuid.uuid4().hex, "definition": file.definition}
        | {"is_simulated": report.simulated}
        for cohort, file in changed.items()
        if cohort not in stored and file.history.rows
    ]
    if new:
        connection.execute(_NEW_COHORT, new)
    _save(connection, node, {c: f for c, f in changed.items() if f.history.rows or c in stored})


def rebaseline(connection: Connection, node: str) -> None:
    """Accept the node's present speeds as its parts' baselines.

    What was found against their past goes at once. A block against peers or a floor stands.
    """
    files = {c: file for c, file in _load(connection, node).items() if file.workload != CHECKSUM}
    for file in files.values():
        file.history.rebaseline()
    _save(connection, node, files)
    spare_baselines.discard_dismissed(connection, node)
    found = suspects.of_node(connection, node).items()
    ended = [part for part, it in found if isinstance(it, Straggler) and it.reference == "history"]
    suspects.drop(connection, node, ended)


def dismiss(connection: Connection, node: str) -> None:
    """Drop the node's suspects, and its last runs of the tests that found them. Baselines stay."""
    files, found = _load(connection, node), suspects.of_node(connection, node)
    suspects.drop(connection, node, found)
    files = {cohort: files[cohort] for cohort, _ in found if cohort in files}
    for file in files.values():
        if file.workload != CHECKSUM:
            history = file.history
            history.rows = {part: history.series(part).without_runs() for part in history.rows}
    _keep_baselines(connection, node, files, _parts(files))
    _leave(connection, node, list(files))


def retire(connection: Connection, node: str) -> None:
    """Take a node out of its cohorts. Its blocked parts stay, to be tested if it comes back."""
    files, found = _load(connection, node), suspects.of_node(connection, node)
    blocked = {part for part, suspect in found.items() if suspect.blocks}
    _remove(connection, node, files, _parts(files) - blocked)


def remove_devices(connection: Connection, node: str, names: set[str]) -> None:
    """Take GPUs or NICs that have left for good out of their cohorts, and their links too."""
    if names:
        files = _load(connection, node)
        theirs = [part for part in _parts(files) if any(end & names for end in ends_of(part[1]))]
        _remove(connection, node, files, theirs)


def forget_simulated(connection: Connection, node: str) -> None:
    simulated = set(connection.scalars(_SIMULATED, {"ids": list(_load(connection, node))}))
    found = suspects.of_node(connection, node)
    suspects.drop(connection, node, [part for part in found if part[0] in simulated])
    _leave(connection, node, list(simulated))


def _remove(connection: Connection, node: str, files: Files, parts: Collection[Part]) -> None:
    """Take parts out of their cohorts, with what was found of them. They keep their baselines."""
    suspects.drop(connection, node, parts)
    _keep_baselines(connection, node, files, parts)
    for cohort, component in parts:
        files[cohort].history.remove([component])
    _save(connection, node, {cohort: files[cohort] for cohort, _ in parts})


def _add_speeds(
    connection: Connection,
    files: Files,
    report: Report,
    measurements: Iterable[Measurement],
    inventory: Inventory | None,
    now: float,
) -> set[Part]:
    grouped = by_cohort(judged_of(measurements), inventory, report.simulated)
    measured = {(cohort.id, each.component) for cohort in grouped for each in grouped[cohort]}
    serials = {part: serial_of(part, inventory) for part in {part for _, part in measured}}
    new: dict[Part, str | None] = {}
    for cohort, theirs in grouped.items():
        if cohort.id not in files:
            definition = COHORT.dump_json(cohort).decode()
            files[cohort.id] = File(cohort.workload, cohort.purpose, definition=definition)
        ran = {each.component: serials[each.component] for each in theirs}
        new |= {(cohort.id, part): ran[part] for part in files[cohort.id].history.new_among(ran)}
    histories = {cohort: file.history for cohort, file in files.items()}
    replaced = [(cohort, part) for cohort, part in new if part in histories[cohort].rows]
    _keep_baselines(connection, report.node, files, replaced)
    known = spare_baselines.find(connection, report.node, new, histories) if new else {}
    for cohort, theirs in grouped.items():
        runs = {each.component: summarise(cohort, each.samples, now) for each in theirs}
        histories[cohort.id].add(
            runs,
            versions_of(theirs[0], inventory),
            {part: serials[part] for part in runs},
            {part: known[cohort.id, part] for part in runs if (cohort.id, part) in known},
        )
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
        history = files.setdefault(cohort, File(CHECKSUM, purpose)).history
        serial = serial_of(component, inventory)
        history.remove(history.new_among({component: serial}))
        history.rows[component] = checksum_row(checksum, history.rows.get(component), now)
        history.serials |= {component: serial} if serial else {}
        measured.add((cohort, component))
    return measured


def _successors(
    files: Files, before: set[Part], measured: set[Part], inventory: Inventory | None
) -> dict[Part, Part]:
    """Match the parts that did not run this time with those that did their test instead.

    That is the same component in another cohort, or a new device where the old one has gone.
    """
    gpus, nics = (inventory.gpus, inventory.nics) if inventory else ([], [])
    devices = {gpu.pci for gpu in gpus} | {nic.name for nic in nics}

    def is_fitted(component: str) -> bool:
        return all(end & devices for end in ends_of(component))

    done = {(files[part[0]].purpose, part[1]): part for part in sorted(measured)}
    had = {(files[cohort].purpose, component) for cohort, component in before}
    new = [test for test in sorted(done.keys() - had) if is_fitted(test[1])]
    successors = {}
    for part in sorted(before - measured):
        purpose, component = files[part[0]].purpose, part[1]
        if (purpose, component) in done:
            successors[part] = done[purpose, component]
        elif component != WHOLE_NODE and not is_fitted(component):
            replacements = [test for test in new if test[0] == purpose]
            if replacements:
                new.remove(replacements[0])
                successors[part] = done[replacements[0]]
    return successors


def _leaving(
    connection: Connection, node: str, files: Files, successors: Mapping[Part, Part]
) -> dict[Part, Part]:
    """Keep the pairs in which the old part gives way. An easier test never takes over a block."""
    suspected = suspects.of_node(connection, node)

    def cohort_of(part: Part) -> Cohort:
        stored = select(cohorts.c.definition).filter_by(id=part[0])
        return COHORT.validate_json(files[part[0]].definition or connection.scalars(stored).one())

    def gives_way(old: Part, new: Part) -> bool:
        suspect = suspected.get(old)
        if files[old[0]].workload == files[new[0]].workload:
            return True
        if isinstance(suspect, Straggler) and suspect.blocks:
            return suspect.reference != "floor" and cohort_of(new).is_as_hard_as(cohort_of(old))
        return suspect is not None or old[1] != new[1]

    return {old: new for old, new in successors.items() if gives_way(old, new)}


def _parts(files: Files) -> set[Part]:
    return {
        (cohort, component) for cohort, file in files.items() for component in file.history.rows
    }


def _keep_baselines(connection: Connection, node: str, files: Files, parts: Iterable[Part]) -> None:
    speeds = (part for part in parts if files[part[0]].workload != CHECKSUM)
    spare_baselines.keep(connection, node, ((c, files[c].history.only(part)) for c, part in speeds))


def _overflow(files: Files, parts: Iterable[Part], suspected: Collection[Part]) -> set[Part]:
    """Suspects stay, so that no node is cleared by measuring other things."""
    kept, room, over = set[str](), MOST_PARTS, set()
    for part in sorted(
        parts, key=lambda p: (p not in suspected, -files[p[0]].history.rows[p[1]][0], p)
    ):
        if room and (part[0] in kept or len(kept) < MOST_COHORTS):
            kept.add(part[0])
            room -= 1
        else:
            over.add(part)
    return over


def _load(connection: Connection, node: str) -> Files:
    files = {}
    for cohort, workload, purpose, body in connection.execute(_FILES, {"name": node}).all():
        files[cohort] = File(workload, purpose, History.of(from_text(body)))
    return files


def _save(connection: Connection, node: str, files: Mapping[str, File]) -> None:
    _leave(connection, node, [cohort for cohort, file in files.items() if not file.history.rows])
    ids = [cohort for cohort, file in files.items() if file.history.rows]
    if not ids:
        return
    connection.execute(_CHANGE, {"ids": ids})
    rows = []
    for cohort, changes in connection.execute(_CHANGES, {"ids": ids}).all():
        file = files[cohort]
        runs = file.history.rows.values()
        rows.append(
            {
                "node": node,
                "cohort": cohort,
                "workload": file.workload,
                "purpose": file.purpose,
                "last_change": changes,
                "newest_at": max(run[0] for run in runs),
                "gist": None if file.workload == CHECKSUM else gist_text(node, runs),
                "body": to_text(file.history.as_member(node)),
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
