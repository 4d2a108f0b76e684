"""Stores each node's recent runs under the cohorts in which its parts are compared."""

import math
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, delete, exists, select, text, update

from preflight.analysis.stragglers.baselines import History
from preflight.analysis.stragglers.checksums import (
    checksum_cohort_id,
    checksum_purpose,
    checksum_row,
    checksum_software,
)
from preflight.analysis.stragglers.cohorts import (
    Cohort,
    group_by_cohort,
    select_measurements,
    software_versions,
    summarise_samples,
)
from preflight.model.comparisons import Straggler
from preflight.model.hardware import component_serial, endpoint_names
from preflight.model.report import WHOLE_NODE, Checksum, Inventory, Measurement, Report
from preflight.policy.node_evidence import CHECKSUMS
from preflight_server.store.cohorts import removed_part_baselines, suspects
from preflight_server.store.cohorts.member_encoding import (
    decode_member,
    encode_member,
    encode_summary,
)
from preflight_server.store.cohorts.removed_part_baselines import PartKey
from preflight_server.store.sql import execute_each, is_in, upsert
from preflight_server.store.tables import cohorts, members

COHORT = TypeAdapter(Cohort)
CHECKSUM = "checksum"
# Limits for one node. Beyond either, its oldest measurements are forgotten.
MAX_COHORTS = 128
MAX_PARTS = 4096  # a part counts once in each cohort

_IDS, _OF_NODE = is_in(cohorts.c.id, "ids"), members.c.node == bindparam("name")
_SELECT_MEMBERSHIPS = select(*members.c["cohort", "workload", "purpose", "body"]).where(_OF_NODE)
_INSERT_COHORT = text(
    "INSERT INTO cohorts (id, birth, is_simulated, definition, changes, changes_judged, "
    "last_removal, saves) VALUES (:id, :birth, :is_simulated, :definition, 0, 0, 0, 0) "
    "ON CONFLICT (id) DO NOTHING"
)
_SELECT_SIMULATED = select(cohorts.c.id).where(_IDS, cohorts.c.is_simulated)
_COUNT_CHANGE = update(cohorts).where(_IDS).values(changes=cohorts.c.changes + 1)
_SELECT_CHANGES = select(cohorts.c.id, cohorts.c.changes).where(_IDS)


@dataclass
class _Membership:
    """What is stored of one node in one cohort."""

    workload: str
    purpose: str
    definition: str | None = None  # set only if the cohort may not be stored yet
    history: History = field(default_factory=History)


_Memberships = dict[str, _Membership]  # by cohort


def add_report(
    connection: Connection,
    report: Report,
    updated_metrics: set[str],
    inventory: Inventory | None,
    now: float,
) -> None:
    """Store a report's measurements and checksums of `updated_metrics`, for later analysis.

    A part leaves its cohort when its hardware changes. A suspect also leaves when it runs the same
    test in another way, such as with a new engine, and any block moves with it.
    """
    measurements = [item for item in report.measurements if item.metric in updated_metrics]
    checksums = report.checksums if CHECKSUMS in updated_metrics else []
    if not measurements and not checksums:
        return
    node, memberships = report.node, _load(connection, report.node)
    stored_cohorts, known_parts = set(memberships), _all_parts(memberships)
    # The uptime clock can stand still, and a run must be later than the last to end a block.
    rows = [row for member in memberships.values() for row in member.history.rows.values()]
    last_run_at = max((row[0] for row in rows), default=-1)
    now = max(now, math.nextafter(last_run_at, math.inf))
    measured = _add_speeds(connection, memberships, report, measurements, inventory, now)
    measured |= _add_checksums(memberships, checksums, inventory, report.simulated, now)
    successors = _match_successors(memberships, known_parts, measured, inventory)
    if successors:
        successors = _filter_replaced(connection, node, memberships, successors)
    suspects.move_to_successors(connection, node, successors)
    leaving, parts = set(successors), _all_parts(memberships).difference(successors)
    _keep_baselines(connection, node, memberships, leaving)
    if len(parts) > MAX_PARTS or len(memberships) > MAX_COHORTS:
        leaving |= _parts_over_limit(memberships, parts, suspects.load_for_node(connection, node))
    for cohort, component in leaving:
        memberships[cohort].history.remove([component])
    changed = {cohort for cohort, _ in measured | leaving}
    joined = {cohort for cohort in changed - stored_cohorts if memberships[cohort].history.rows}
    new_cohorts = [
        {"id": cohort, "birth": uuid.uuid4().hex, "is_simulated": report.simulated}
        | {"definition": memberships[cohort].definition}
        for cohort in joined
    ]
    execute_each(connection, _INSERT_COHORT, new_cohorts)
    _save(connection, node, {c: memberships[c] for c in joined | (changed & stored_cohorts)})


def rebaseline(connection: Connection, node: str) -> None:
    """Accept the node's present speeds as its parts' baselines.

    A part that was only slower than its own history is cleared at once. One that is slower than its
    peers or a floor stays blocked.
    """
    memberships = {c: m for c, m in _load(connection, node).items() if m.workload != CHECKSUM}
    for membership in memberships.values():
        membership.history.rebaseline()
    _save(connection, node, memberships)
    removed_part_baselines.discard_cleared(connection, node)
    ended = [
        part
        for part, suspect in suspects.load_for_node(connection, node).items()
        if isinstance(suspect, Straggler) and suspect.reference == "history"
    ]
    suspects.drop(connection, node, ended)


def clear_suspects(connection: Connection, node: str) -> None:
    """Drop the node's suspects, and its last runs of the tests that found them. Baselines stay."""
    memberships, suspected = _load(connection, node), suspects.load_for_node(connection, node)
    suspects.drop(connection, node, suspected)
    memberships = {cohort: memberships[cohort] for cohort, _ in suspected if cohort in memberships}
    for membership in memberships.values():
        if membership.workload != CHECKSUM:
            history = membership.history
            history.rows = {part: history.series(part).without_runs() for part in history.rows}
    _keep_baselines(connection, node, memberships, _all_parts(memberships))
    _leave_cohorts(connection, node, list(memberships))


def retire(connection: Connection, node: str) -> None:
    """Take a node out of its cohorts. Its blocked parts stay, to be tested if it comes back."""
    memberships, suspected = _load(connection, node), suspects.load_for_node(connection, node)
    blocked = {part for part, suspect in suspected.items() if suspect.blocks}
    _remove_parts(connection, node, memberships, _all_parts(memberships) - blocked)


def remove_devices(connection: Connection, node: str, names: set[str]) -> None:
    """Take GPUs or NICs that have left for good out of their cohorts, and their links too."""
    if names:
        memberships = _load(connection, node)
        parts = [
            part
            for part in _all_parts(memberships)
            if any(end & names for end in endpoint_names(part[1]))
        ]
        _remove_parts(connection, node, memberships, parts)


def remove_simulated(connection: Connection, node: str) -> None:
    """Remove a node's simulated runs, and the suspects that they produced."""
    simulated = set(connection.scalars(_SELECT_SIMULATED, {"ids": list(_load(connection, node))}))
    suspected = suspects.load_for_node(connection, node)
    suspects.drop(connection, node, [part for part in suspected if part[0] in simulated])
    _leave_cohorts(connection, node, list(simulated))


def _remove_parts(
    connection: Connection, node: str, memberships: _Memberships, parts: Collection[PartKey]
) -> None:
    """Take parts out of their cohorts, and drop them as suspects. Their baselines are kept."""
    suspects.drop(connection, node, parts)
    _keep_baselines(connection, node, memberships, parts)
    for cohort, component in parts:
        memberships[cohort].history.remove([component])
    _save(connection, node, {cohort: memberships[cohort] for cohort, _ in parts})


def _add_speeds(
    connection: Connection,
    memberships: _Memberships,
    report: Report,
    measurements: Iterable[Measurement],
    inventory: Inventory | None,
    now: float,
) -> set[PartKey]:
    """Add measurements to the node's histories, and return the parts that were measured."""
    grouped = group_by_cohort(select_measurements(measurements), inventory, report.simulated)
    measured = {(cohort.id, item.component) for cohort in grouped for item in grouped[cohort]}
    components = {component for _, component in measured}
    serials = {component: component_serial(component, inventory) for component in components}

    # A part that is new to its cohort may have a baseline from another node or slot.
    new_parts: dict[PartKey, str | None] = {}
    for cohort, group in grouped.items():
        if cohort.id not in memberships:
            definition = COHORT.dump_json(cohort).decode()
            memberships[cohort.id] = _Membership(cohort.workload, cohort.purpose, definition)
        group_serials = {item.component: serials[item.component] for item in group}
        for component in memberships[cohort.id].history.new_components(group_serials):
            new_parts[cohort.id, component] = serials[component]
    histories = {cohort: membership.history for cohort, membership in memberships.items()}
    replaced = [(cohort, part) for cohort, part in new_parts if part in histories[cohort].rows]
    _keep_baselines(connection, report.node, memberships, replaced)
    baselines = removed_part_baselines.take(connection, report.node, new_parts, histories)

    for cohort, group in grouped.items():
        runs = {item.component: summarise_samples(cohort, item.samples, now) for item in group}
        histories[cohort.id].add(
            runs,
            software_versions(group[0], inventory),
            {part: serials[part] for part in runs},
            {part: baselines[cohort.id, part] for part in runs if (cohort.id, part) in baselines},
        )
    return measured


def _add_checksums(
    memberships: _Memberships,
    checksums: Iterable[Checksum],
    inventory: Inventory | None,
    simulated: bool,
    now: float,
) -> set[PartKey]:
    """Add checksums to the node's histories, and return the parts that were checked."""
    # Keyed, so that no report can confirm its own mismatch by repeating it.
    measured = {(checksum_cohort_id(c, inventory, simulated), c.component): c for c in checksums}
    for (cohort, component), checksum in measured.items():
        history = memberships[cohort].history if cohort in memberships else History()
        history.software = checksum_software(checksum)
        purpose = checksum_purpose(checksum, simulated)
        memberships[cohort] = _Membership(CHECKSUM, purpose, history=history)
        serial = component_serial(component, inventory)
        history.remove(history.new_components({component: serial}))
        history.rows[component] = checksum_row(checksum, history.rows.get(component), now)
        if serial:
            history.serials[component] = serial
    return set(measured)


def _match_successors(
    memberships: _Memberships,
    before: set[PartKey],
    measured: set[PartKey],
    inventory: Inventory | None,
) -> dict[PartKey, PartKey]:
    """Match each part that did not run this time with the part that ran its test instead.

    That is the same component in another cohort, or a new device in place of one that has gone.
    """
    gpus, nics = (inventory.gpus, inventory.nics) if inventory else ([], [])
    devices = {gpu.pci for gpu in gpus} | {nic.name for nic in nics}

    def is_installed(component: str) -> bool:
        return all(end & devices for end in endpoint_names(component))

    # A test is a purpose and a component.
    tests_run = {(memberships[part[0]].purpose, part[1]): part for part in sorted(measured)}
    tests_known = {(memberships[cohort].purpose, component) for cohort, component in before}
    new_tests = [test for test in sorted(tests_run.keys() - tests_known) if is_installed(test[1])]
    successors = {}
    for part in sorted(before - measured):
        cohort, component = part
        purpose = memberships[cohort].purpose
        if (purpose, component) in tests_run:
            successors[part] = tests_run[purpose, component]
        elif component != WHOLE_NODE and not is_installed(component):
            replacements = [test for test in new_tests if test[0] == purpose]
            if replacements:
                new_tests.remove(replacements[0])
                successors[part] = tests_run[replacements[0]]
    return successors


def _filter_replaced(
    connection: Connection,
    node: str,
    memberships: _Memberships,
    successors: Mapping[PartKey, PartKey],
) -> dict[PartKey, PartKey]:
    """Keep the pairs in which the new part replaces the old. No block moves to an easier test."""
    suspected = suspects.load_for_node(connection, node)

    def load_cohort(cohort: str) -> Cohort:
        query = select(cohorts.c.definition).filter_by(id=cohort)
        definition = memberships[cohort].definition or connection.scalars(query).one()
        return COHORT.validate_json(definition)

    def is_replaced(old: PartKey, new: PartKey) -> bool:
        (old_cohort, old_component), (new_cohort, new_component) = old, new
        suspect = suspected.get(old)
        if memberships[old_cohort].workload == memberships[new_cohort].workload:
            return True
        if isinstance(suspect, Straggler) and suspect.blocks:
            if suspect.reference == "floor":
                return False
            return load_cohort(new_cohort).is_as_hard_as(load_cohort(old_cohort))
        return suspect is not None or old_component != new_component

    return {old: new for old, new in successors.items() if is_replaced(old, new)}


def _all_parts(memberships: _Memberships) -> set[PartKey]:
    return {(cohort, part) for cohort in memberships for part in memberships[cohort].history.rows}


def _keep_baselines(
    connection: Connection, node: str, memberships: _Memberships, parts: Iterable[PartKey]
) -> None:
    histories = (
        (cohort, memberships[cohort].history.only(component))
        for cohort, component in parts
        if memberships[cohort].workload != CHECKSUM
    )
    removed_part_baselines.save(connection, node, histories)


def _parts_over_limit(
    memberships: _Memberships, parts: Iterable[PartKey], suspected: Collection[PartKey]
) -> set[PartKey]:
    """Choose the parts to forget, least recently measured first.

    Suspects are kept ahead of all others, so that no node is cleared by measuring other things.
    """
    kept_cohorts, room, excess = set[str](), MAX_PARTS, set()

    def keep_order(part: PartKey) -> tuple[bool, float, PartKey]:
        cohort, component = part
        run_at = memberships[cohort].history.rows[component][0]
        return part not in suspected, -run_at, part

    for part in sorted(parts, key=keep_order):
        cohort, _ = part
        if room and (cohort in kept_cohorts or len(kept_cohorts) < MAX_COHORTS):
            kept_cohorts.add(cohort)
            room -= 1
        else:
            excess.add(part)
    return excess


def _load(connection: Connection, node: str) -> _Memberships:
    rows = connection.execute(_SELECT_MEMBERSHIPS, {"name": node}).all()
    return {
        cohort: _Membership(workload, purpose, None, History.from_member(decode_member(body)))
        for cohort, workload, purpose, body in rows
    }


def _save(connection: Connection, node: str, memberships: Mapping[str, _Membership]) -> None:
    """Store the node's memberships, and leave the cohorts in which it has no part left."""
    ids = [cohort for cohort, membership in memberships.items() if membership.history.rows]
    _leave_cohorts(connection, node, [cohort for cohort in memberships if cohort not in ids])
    if not ids:
        return
    connection.execute(_COUNT_CHANGE, {"ids": ids})
    rows = []
    for cohort, changes in connection.execute(_SELECT_CHANGES, {"ids": ids}).all():
        membership = memberships[cohort]
        runs = membership.history.rows.values()
        row = {
            "node": node,
            "cohort": cohort,
            "workload": membership.workload,
            "purpose": membership.purpose,
            "last_change": changes,
            "newest_at": max(run[0] for run in runs),
            "gist": None if membership.workload == CHECKSUM else encode_summary(node, runs),
            "body": encode_member(membership.history.as_member(node)),
        }
        rows.append(row)
    upsert(connection, members, rows)


def _leave_cohorts(connection: Connection, node: str, ids: Sequence[str]) -> None:
    """Remove the node from these cohorts, and delete those that are then empty."""
    if not ids:
        return
    is_member = (members.c.node == node) & is_in(members.c.cohort, "ids")
    is_empty = ~exists().where(members.c.cohort == cohorts.c.id)
    connection.execute(delete(members).where(is_member), {"ids": ids})
    connection.execute(delete(cohorts).where(_IDS, is_empty), {"ids": ids})
    connection.execute(_COUNT_CHANGE.values(last_removal=cohorts.c.changes + 1), {"ids": ids})
